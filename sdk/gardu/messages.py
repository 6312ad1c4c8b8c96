"""Text for people, as a code and parameters. The words are in the gettext catalogues in `locale/`.

`Message("jobs.node_lost", node=name)` is the entry `node_lost` of `jobs.po`. Messages are stored,
and agents send them, so a released code keeps its entry and gains no parameter.
"""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from functools import cache
from gettext import GNUTranslations
from pathlib import Path
from string import Formatter
from typing import Any, Literal, Self

from gardu import money, units

Language = Literal["id", "en"]
LOCALE_DIR = Path(__file__).with_name("locale")
INDONESIAN_MARKS = str.maketrans(",.", ".,")
_MAX_NESTED_LENGTH = 100_000


@dataclass(frozen=True, init=False)
class Message:
    """A parameter is text, a number, a date, another message, or a list of those.

    An entry with plural forms chooses by the parameter `count`.
    """

    code: str
    params: dict[str, Any]

    def __init__(self, code: str, /, **params: object) -> None:
        object.__setattr__(self, "code", code)
        object.__setattr__(self, "params", {name: _json(value) for name, value in params.items()})

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["code"], **stored["params"])

    def to_json(self) -> dict[str, Any]:
        return {"code": self.code, "params": self.params}

    def render(self, language: Language) -> str:
        domain, _, name = self.code.partition(".")
        try:
            template = _template(language, domain, name, self.params.get("count", 1))
            return _Formatter(language).vformat(template, (), self.params)
        except (LookupError, TypeError, ValueError, OverflowError):
            # A newer agent may know a message that this version does not.
            return f"{self.code} {self.params}"

    def __hash__(self) -> int:
        return hash(self.code)

    def __str__(self) -> str:
        return self.render("en")


def verbatim(text: str) -> Message:
    """Text that has no translation: a person's note, a library's error, a line of a log."""
    return Message("common.verbatim", text=text)


def sentences(*parts: Message | None) -> Message:
    """One after the other, without those that are None."""
    return Message("common.sentences", parts=[part for part in parts if part])


def lines(*parts: Message | None) -> Message:
    """Each on a line of its own, without those that are None."""
    return Message("common.lines", parts=[part for part in parts if part])


def message_of(error: BaseException) -> Message:
    """Gardu's own errors carry a message, and any other keeps its text."""
    if error.args and isinstance(error.args[0], Message):
        return error.args[0]
    return verbatim(str(error))


def _json(value: object) -> object:
    if isinstance(value, Message):
        return value.to_json()
    if isinstance(value, list | tuple):
        return [_json(item) for item in value]
    if isinstance(value, date):
        return value.isoformat()
    if value is None or isinstance(value, str | int | float | dict):
        return value
    return str(value)


@cache
def _domains() -> set[str]:
    return {path.stem for path in LOCALE_DIR.glob("en/LC_MESSAGES/*.po")}


@cache
def catalogue(language: Language, domain: str) -> GNUTranslations:
    """Compiled at first use, so that an edited catalogue needs no build step."""
    from babel.messages import mofile, pofile  # Most commands never show a message.

    compiled = io.BytesIO()
    with (LOCALE_DIR / language / "LC_MESSAGES" / f"{domain}.po").open("rb") as source:
        mofile.write_mo(compiled, pofile.read_po(source, abort_invalid=True))
    return GNUTranslations(io.BytesIO(compiled.getvalue()))


def _template(language: Language, domain: str, name: str, count: object) -> str:
    if domain not in _domains():
        raise KeyError(domain)
    entries = catalogue(language, domain)
    template = entries.ngettext(name, name, count if isinstance(count, int) else 2)
    if template == name:  # The entry has no plural forms.
        template = entries.gettext(name)
    if template == name:
        raise KeyError(name)
    return template


class _Formatter(Formatter):
    """`str.format`, with the language's number marks and these formats of its own.

    `{x:idr}` is Rp1.500, `{x:bytes}` is 1.5 GiB and `{x:duration}` is 1h30m, from seconds.
    A list is joined by commas, or as `{x:spaces}` or `{x:lines}`.
    """

    def __init__(self, language: Language) -> None:
        self._language = language
        self._nested: dict[tuple[int, str], str] = {}

    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, dict | list):
            # An entry may name a parameter twice, so the time and the length could double with
            # each level of a message that a node or a job has sent.
            key = id(value), format_spec
            if key not in self._nested:
                self._nested[key] = self._format_nested(value, format_spec)[:_MAX_NESTED_LENGTH]
            return self._nested[key]
        if format_spec == "idr":
            return money.format_idr(value)
        if format_spec == "duration":
            return self._duration(units.format_seconds(value))
        text = units.format_bytes(value) if format_spec == "bytes" else format(value, format_spec)
        if self._language == "id" and isinstance(value, int | float):
            return text.translate(INDONESIAN_MARKS)
        return text

    def _format_nested(self, value: dict[str, Any] | list[Any], format_spec: str) -> str:
        if isinstance(value, dict):
            return Message.from_json(value).render(self._language)
        separator = {"": ", ", "spaces": " ", "lines": "\n"}[format_spec]
        return separator.join(self.format_field(item, "") for item in value)

    def _duration(self, short: str) -> str:
        """In words for an Indonesian, who may well read `2h` as two hari."""
        if self._language == "en":
            return short
        words = {"d": "hari", "h": "jam", "m": "menit", "s": "detik"}
        return " ".join(f"{count} {words[unit]}" for count, unit in re.findall(r"(\d+)(\D)", short))
