"""The Jinja environment. Every value is escaped, and an unknown name is an error."""

import hashlib
import secrets
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined, pass_context
from werkzeug.local import LocalProxy

from gardu.messages import Message
from gardu_server.core.translation import translate
from gardu_server.web import formats, labels
from gardu_server.web.context import current
from gardu_server.web.i18n import translations

STATIC = Path(__file__).with_name("static")


class _NumericHeading(NamedTuple):
    text: str


@cache
def environment() -> Environment:
    jinja = Environment(
        loader=PackageLoader("gardu_server.web"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        extensions=["jinja2.ext.i18n"],
        finalize=lambda value: translate(value) if isinstance(value, Message) else value,
    )
    jinja.install_gettext_callables(  # type: ignore[attr-defined]
        gettext=lambda text: translations().gettext(text),
        ngettext=lambda one, many, count: translations().ngettext(one, many, count),
        pgettext=lambda context, text: translations().pgettext(context, text),
        newstyle=True,
    )
    jinja.filters |= {f.__name__: _per_request(f) for f in (*formats.FILTERS, labels.label)}
    jinja.globals |= {
        "ctx": LocalProxy(current),  # A global, so that macros compiled once can see it.
        "choices": labels.choices,
        "nonce": lambda: secrets.token_hex(16),
        "numeric": _NumericHeading,
        "static": _static_url,
        "tone_of": labels.tone_of,
    }
    jinja.globals["form"] = jinja.get_template("form_parts.html").module
    jinja.globals["ui"] = jinja.get_template("parts.html").module
    return jinja


def _per_request(function: Callable[..., Any]) -> Callable[..., Any]:
    """Or Jinja would run a filter on a constant once, in the language of the first viewer."""
    return pass_context(lambda _, *values, **options: function(*values, **options))


@cache
def _static_url(name: str) -> str:
    """It changes with the file, so that no browser keeps an old one after an upgrade."""
    return f"/static/{name}?v={hashlib.sha256((STATIC / name).read_bytes()).hexdigest()[:8]}"
