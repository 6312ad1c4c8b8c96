"""The Jinja environment. Every value is escaped, and an unknown name is an error."""

import hashlib
import secrets
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, pass_context

from gardu_server.web import formats, labels
from gardu_server.web.context import current

STATIC = Path(__file__).with_name("static")


class _Visit:
    """Stands for the current one, so that macros can be compiled once and still see it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_", "jinja_")):
            raise AttributeError(name)
        return getattr(current.get(), name)


@cache
def environment() -> Environment:
    jinja = Environment(
        loader=PackageLoader("gardu_server.web"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    filters = formats.FILTERS | {"word": labels.word}
    jinja.filters |= {name: _never_folded(each) for name, each in filters.items()}
    jinja.globals |= {"v": _Visit(), "say": formats.say, "static": _static_url}
    jinja.globals |= {"nonce": lambda: secrets.token_hex(16), "choices": labels.choices}
    jinja.globals["tone_of"] = labels.tone_of
    jinja.globals["form"] = jinja.get_template("form_parts.html").module
    jinja.globals["ui"] = jinja.get_template("parts.html").module
    return jinja


def _never_folded(each: Callable[..., Any]) -> Callable[..., Any]:
    """Jinja would run a filter on a constant once, in the language of the first visitor."""
    return pass_context(lambda _, *values, **options: each(*values, **options))


@cache
def _static_url(name: str) -> str:
    """It changes with the file, so that no browser keeps an old one after an upgrade."""
    return f"/static/{name}?v={hashlib.sha256((STATIC / name).read_bytes()).hexdigest()[:8]}"
