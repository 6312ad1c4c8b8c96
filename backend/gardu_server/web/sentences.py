"""The services' English sentences in Indonesian, found by matching them against templates.

The services store and send finished text, so there is no template left to look up. The head of
sentences.id.po says how to write an entry.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from babel.messages.pofile import read_po

_CATALOGUE = Path(__file__).with_name("sentences.id.po")
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(\w+))?\}")
_MESSAGES = "message"  # The entries with no msgctxt.
_KEY_LENGTH = 4
# A usual message takes some tens of steps. An odd one is given up, and stays in English.
_MOST_STEPS, _MOST_DEPTH = 3000, 24
_LONGEST_CACHED, _LONGEST_FIELD = 2000, 300
_SENTENCE_END = re.compile(r"[.?] ")
_FIELD = re.compile(r"([^\s'\"]*): ")
_SEPARATORS = str.maketrans(",.", ".,")
_UNITS = {"d": "hari", "h": "jam", "m": "menit", "s": "detik"}


def _duration(text: str) -> str:
    """In words, since an Indonesian may well read `2h` as two hari."""
    return " ".join(f"{count} {_UNITS[unit]}" for count, unit in re.findall(r"(\d+)(\D)", text))


_FORMS: dict[str, tuple[re.Pattern[str], Callable[[str], str]]] = {
    "": (re.compile(r".*", re.DOTALL), str),
    "word": (re.compile(r"\S+"), str),
    "list": (re.compile(r"[^\s,]+(?:, [^\s,]+)*"), str),
    "formula": (re.compile(r"\w+(?: [×=] \w+)*"), str),
    "quoted": (re.compile(r"'.*'|\".*\"", re.DOTALL), str),
    "number": (
        re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[+-]?\d+)?"),
        lambda text: text.translate(_SEPARATORS),
    ),
    "duration": (re.compile(r"(?:\d+[dhms]){1,4}"), _duration),
}


class _Slot(NamedTuple):
    name: str
    kind: str
    then: str  # The words up to the next slot.


class _Entry(NamedTuple):
    context: str
    english: str
    indonesian: str
    start: str
    slots: tuple[_Slot, ...]
    end: str
    mark: str  # Its longest run of words, which rules out most texts at once.


def _entries() -> Iterator[_Entry]:
    with _CATALOGUE.open("rb") as file:
        catalogue = read_po(file, abort_invalid=True)
    for message in catalogue:
        if message.id and message.string:
            english = str(message.id)
            start, *rest = _PLACEHOLDER.split(english)
            kinds = (kind or "" for kind in rest[1::3])
            slots = tuple(map(_Slot, rest[::3], kinds, rest[2::3]))
            words, context = [start, *rest[2::3]], message.context or _MESSAGES
            mark = max(words, key=len)
            yield _Entry(context, english, str(message.string), start, slots, words[-1], mark)


@cache
def _index() -> dict[tuple[str, str], list[_Entry]]:
    """By context and first letters, the wordiest first. Under "" are those that start otherwise."""
    found: dict[tuple[str, str], list[_Entry]] = defaultdict(list)
    for entry in _entries():
        key = entry.start[:_KEY_LENGTH] if len(entry.start) >= _KEY_LENGTH else ""
        found[entry.context, key].append(entry)
    return {
        (context, key): sorted(
            entries + (found.get((context, ""), []) if key else []),
            key=lambda entry: -len(entry.start) - sum(len(slot.then) for slot in entry.slots),
        )
        for (context, key), entries in found.items()
    }


class _TooOdd(Exception):
    pass


class _Reading:
    """One text's translation, with a bound on the work."""

    def __init__(self) -> None:
        self._known: dict[str, str | None] = {}
        self._steps = 0

    def lines(self, text: str) -> str | None:
        first, *others = text.split("\n")
        if (head := self._line(first)) is None:
            return self._line(text) if others else None  # A name may hold a line break.
        # A log's excerpt is indented, or else matches nothing.
        rest = (line if line[:1].isspace() else self._line(line) or line for line in others)
        return "\n".join([head, *rest])

    def _line(self, text: str) -> str | None:
        try:
            return self._message(text, 0)
        except _TooOdd:
            return None

    def _step(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise _TooOdd

    def _message(self, text: str, depth: int) -> str | None:
        if text not in self._known:
            # Apart first, or a placeholder at one sentence's end would swallow the next.
            self._known[text] = self._sentences(text, depth + 1) or self._one(text, depth + 1)
        return self._known[text]

    def _sentences(self, text: str, depth: int) -> str | None:
        ends = [found.end() for found in _SENTENCE_END.finditer(text)]
        for end in ends[:5] + ends[5:][-4:]:  # Those between are in someone's long text.
            head = self._one(text[: end - 1], depth)
            if head and (tail := self._message(text[end:], depth)):
                return f"{head} {tail}"
        return None

    def _one(self, text: str, depth: int) -> str | None:
        self._step()
        if depth > _MOST_DEPTH:
            return None
        if (field := _FIELD.match(text)) and (rest := self._one(text[field.end() :], depth + 1)):
            return field[0] + rest
        if found := self._phrase(_MESSAGES, text, depth):
            return found
        if text.endswith(".") and (found := self._phrase(_MESSAGES, text[:-1], depth)):
            return f"{found}."
        # A key that someone mistyped, or a file's name, may hold spaces.
        name, colon, problem = text.partition(": ")
        is_field = colon and not field and len(name) <= _LONGEST_FIELD and ". " not in name
        if is_field and (found := self._one(problem, depth + 1)):
            return f"{name}: {found}"
        return None

    def _phrase(self, context: str, text: str, depth: int) -> str | None:
        index = _index()
        for entry in index.get((context, text[:_KEY_LENGTH])) or index.get((context, "")) or ():
            if text.endswith(entry.end) and text.startswith(entry.start) and entry.mark in text:
                values = self._values(entry.slots, text, len(entry.start), depth + 1)
                if values is not None:
                    return self._filled(entry, values)
        return None

    def _filled(self, entry: _Entry, values: dict[str, str]) -> str:
        return entry.indonesian.format_map(values)

    def _values(
        self, slots: tuple[_Slot, ...], text: str, start: int, depth: int
    ) -> dict[str, str] | None:
        if not slots:
            return {} if start == len(text) else None
        for end in _ends(slots, text, start):
            self._step()
            name, kind, then = slots[0]
            rest = self._values(slots[1:], text, end + len(then), depth)
            if (
                rest is not None
                and (value := self._value(kind, text[start:end], depth)) is not None
            ):
                return {name: value, **rest}
        return None

    def _value(self, kind: str, text: str, depth: int) -> str | None:
        if kind in _FORMS:
            pattern, reword = _FORMS[kind]
            return reword(text) if pattern.fullmatch(text) else None
        if kind == _MESSAGES:
            return self._message(text, depth)
        if kind == "foreign":
            return self._message(text, depth) or text
        return self._phrase(kind, text, depth)


def _ends(slots: tuple[_Slot, ...], text: str, start: int) -> Iterator[int]:
    """Where the first slot may end, nearest first."""
    _, kind, then = slots[0]
    if len(slots) == 1:
        if (end := len(text) - len(then)) >= start:
            yield end
        return
    limit = len(text)
    if kind in _FORMS:
        if not (longest := _FORMS[kind][0].match(text, start)):
            return
        limit = longest.end() + len(then)
    end = start - 1
    while (end := text.find(then, end + 1, limit)) >= 0:
        yield end


@lru_cache(maxsize=4096)
def _cached(text: str) -> str | None:
    return _Reading().lines(text)


def in_indonesian(text: str) -> str | None:
    """None if the catalogue lacks the first line. A later line that it lacks stays as it is."""
    return _cached(text) if len(text) <= _LONGEST_CACHED else _Reading().lines(text)
