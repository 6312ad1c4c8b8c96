"""Reads YAML or JSON into plain containers, keeping each scalar as typed and each key's line.

YAML's own typing would turn `3.10` into 3.1 and `500.000` into 500, so the schema decides types.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from gardu.errors import InputError
from gardu.messages import Message, verbatim

MAX_DEPTH = 16
MAX_ALIASES = 100
MAX_VALUES = 5_000
MAX_EXPANDED_CHARACTERS = 2**20

# A line's indentation, its dashes and its key.
_LAYOUT = re.compile(r"""[ \t\xa0]*(?:-[ \xa0]+)*(?P<key>(["']?)[\w.-]+\2:[ \xa0]+)?""")
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^']|'')*+')"""
# The rest of the line, and of any quoted value that starts on it.
_REST = re.compile(rf"{_QUOTED}?(?:[\[{{,:] *+{_QUOTED}|[^\n])*+\n?", re.DOTALL)
_BLOCK_HEADER = re.compile(r"(?:[&!]\S+ +)*[|>][+\-1-9]{0,2}[ \t]*(?:#.*)?\n")
# To YAML, `*` starts an alias and `@` is reserved.
_BARE_CRON_LINE = re.compile(r"\A(?:\*[/ \t]|@)(?:[ \t]*+[\w*/,-][\w*/,#-]*+)++")
_LINE = re.compile(r"(?P<indent>[ \t\xa0]*)(?P<text>.*)\n?")

_RUAMEL_PHRASES = {
    "quoted": "while scanning a quoted scalar",
    "double_quoted": "while scanning a double-quoted scalar",
    "key": "while scanning a simple key",
    "flow_sequence": "while parsing a flow sequence",
    "block_collection": "while parsing a block collection",
    "flow_mapping": "while parsing a flow mapping",
    "block_mapping": "while parsing a block mapping",
    "early_end": "found unexpected end of stream",
    "no_comma": "expected ',' or (?P<end>.+), but got (?P<found>.+)",
    "no_block_end": "expected <block end>, but found (?P<found>.+)",
    "no_colon": "could not find expected ':'",
    "bad_character": "found character (?P<character>.+) that cannot start any token",
    "bad_escape": "found unknown escape character (?P<character>.+)",
    "stray_item": "sequence entries are not allowed here",
}

Path = tuple[str, ...]


class Null(str):
    """A bare `null`, `~` or nothing: no value, except where the schema wants text as typed."""


class Folded(str):
    """A value whose lines YAML has joined with spaces."""

    typed_lines: list[str]


@dataclass
class Tree:
    root: object = None
    lines: dict[Path, int] = field(default_factory=dict)

    def line_of(self, path: Path) -> int | None:
        """The line of the path, or of the nearest key above it."""
        while path and path not in self.lines:
            path = path[:-1]
        return self.lines.get(path)


def read_tree(text: str) -> Tree:
    try:
        return _Reader(_mended(text)).read()
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = Message("files.on_line", line=mark.line + 1, problem=_describe(error))
        raise InputError(problem) from None
    except (YAMLError, ValueError, AssertionError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(Message("spec.not_yaml", detail=str(error).splitlines()[0])) from None


def _describe(error: MarkedYAMLError) -> Message:
    problem = str(error.problem)
    if "'\\t'" in problem:
        return Message("spec.yaml_tab")
    if "mapping values are not allowed" in problem:
        return Message("spec.yaml_colon")
    if error.context and error.context_mark:
        return Message(
            "spec.yaml_in_context",
            problem=_from_ruamel(problem),
            context=_from_ruamel(error.context),
            line=error.context_mark.line + 1,
        )
    return _from_ruamel(problem)


def _from_ruamel(text: str) -> Message:
    """Its errors have no codes, so the usual ones are known by their words."""
    for name, pattern in _RUAMEL_PHRASES.items():
        if match := re.fullmatch(pattern, text):
            return Message(f"spec.ruamel_{name}", **match.groupdict())
    return verbatim(text)


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._events: Iterator[Any] = YAML(typ="safe", pure=True).parse(text)
        self._tree = Tree()
        self._anchors: dict[str, tuple[object, int, int]] = {}
        self._aliases = self._values = self._characters = 0

    def read(self) -> Tree:
        for event in self._events:
            if not isinstance(event, events.NodeEvent):
                continue
            document = self._node(event, ())
            if isinstance(document, Null):
                continue
            if self._tree.root is not None:
                raise _refusal(event, Message("spec.yaml_second_document"))
            self._tree.root = document
        return self._tree

    def _node(self, event: Any, path: Path) -> object:
        if len(path) > MAX_DEPTH:
            raise _refusal(event, Message("spec.too_deep", most=MAX_DEPTH))
        if isinstance(event, events.AliasEvent):
            return self._alias(event)
        if event.tag and not str(event.tag).endswith((":str", ":int", ":float", ":map", ":seq")):
            raise _refusal(event, Message("spec.yaml_tag", tag=event.tag))
        values, characters = self._values, self._characters
        value: object
        if isinstance(event, events.ScalarEvent):
            value = self._scalar(event)
        elif isinstance(event, events.SequenceStartEvent):
            value = self._sequence(path)
        else:
            value = self._mapping(path)
        if event.anchor:
            size = self._values - values, self._characters - characters
            self._anchors[event.anchor] = (value, *size)
        self._count(event, 1, len(value) if isinstance(value, str) else 0)
        return value

    def _scalar(self, event: Any) -> str:
        text: str = event.value
        if not event.style and not event.tag and text in ("", "~", "null", "Null", "NULL"):
            return Null(text)
        # JSON writes an emoji as two escapes, which YAML leaves as two halves.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        if event.style not in (None, "", ">") or event.start_mark.line == event.end_mark.line:
            return text
        folded = Folded(text.replace("\a", ""))  # ruamel marks each fold with a bell.
        lines = self._text[event.start_mark.index : event.end_mark.index].split("\n")
        folded.typed_lines = lines[1:] if event.style else lines
        return folded

    def _sequence(self, path: Path) -> list[object]:
        items: list[object] = []
        while not isinstance(event := next(self._events), events.SequenceEndEvent):
            item_path = (*path, str(len(items)))
            self._tree.lines[item_path] = event.start_mark.line + 1
            items.append(self._node(event, item_path))
        return items

    def _mapping(self, path: Path) -> dict[str, object]:
        merged: dict[str, object] = {}
        own: dict[str, object] = {}
        while not isinstance(event := next(self._events), events.MappingEndEvent):
            key = self._node(event, (*path, "?"))
            if not isinstance(key, str):
                raise _refusal(event, Message("spec.yaml_key"))
            key_path = (*path, str(key))
            if key in own:
                first = self._tree.lines[key_path]
                problem = Message("spec.yaml_key_twice", key=".".join(key_path), line=first)
                raise _refusal(event, problem)
            self._tree.lines[key_path] = event.start_mark.line + 1
            value = self._node(next(self._events), key_path)
            if key != "<<":
                own[str(key)] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise _refusal(event, Message("spec.yaml_merge"))
                merged = source | merged
        return merged | own

    def _alias(self, event: Any) -> object:
        self._aliases += 1
        if self._aliases > MAX_ALIASES:
            raise _refusal(event, Message("spec.yaml_too_many_aliases", most=MAX_ALIASES))
        if event.anchor not in self._anchors:
            raise _refusal(event, Message("spec.yaml_unknown_alias", anchor=event.anchor))
        value, values, characters = self._anchors[event.anchor]
        self._count(event, values + 1, len(value) if isinstance(value, str) else characters)
        return value

    def _count(self, event: Any, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_VALUES or self._characters > MAX_EXPANDED_CHARACTERS:
            raise _refusal(event, Message("spec.yaml_too_large", most=MAX_VALUES))


def _refusal(event: Any, problem: Message) -> InputError:
    return InputError(Message("files.on_line", line=event.start_mark.line + 1, problem=problem))


def _mended(text: str) -> str:
    """Undo what pasting and editors do to a file's layout. Its values stay as typed."""
    text = re.sub(r"\A(\s*)```\w*(\n.*\n)```\s*\Z", r"\1\2", text, flags=re.DOTALL)
    if re.match(r"(?:\s|//.*\n)*+[{\[]", text):
        text = re.sub(r"(?m)^[ \t]*//.*", "", text)
    # Beside spaces, a tab has no one width.
    tab = "\t" if re.search(r"(?m)^ +[^\s#]", text) else "  "
    pieces, position = [], 0
    while position < len(text):
        layout = _match(_LAYOUT, text, position)
        rest = _match(_REST, text, layout.end())
        is_schedule = (layout["key"] or "").startswith("schedule:")
        value = _BARE_CRON_LINE.sub(r'"\g<0>"', rest[0]) if is_schedule else rest[0]
        pieces += [_spaced(layout[0], tab), value]
        position = rest.end()
        if _BLOCK_HEADER.fullmatch(rest[0]):
            parent = layout[0].removesuffix(layout["key"]) if layout["key"] else layout[0]
            parent_width = len(parent) if layout["key"] else parent.rfind("-")
            lines, position = _block(text, position, max(parent_width, 0), tab)
            pieces += lines
    return "".join(pieces)


def _block(text: str, position: int, parent_width: int, tab: str) -> tuple[list[str], int]:
    """The lines of a `|` or `>` value, with only its own indentation mended, and where it ends."""
    lines, width = [], 0
    while position < len(text):
        line = _match(_LINE, text, position)
        if line["text"] and len(line["indent"]) <= parent_width:
            break
        if line["text"] and not width:
            spaces = len(line["indent"]) - len(line["indent"].lstrip(" "))
            width = spaces if spaces > parent_width else len(line["indent"])
        own = min(width, len(line["indent"]))
        lines.append(_spaced(line[0][:own], tab) + line[0][own:])
        position = line.end()
    return lines, position


def _spaced(layout: str, tab: str) -> str:
    return layout.replace("\xa0", " ").replace("\t", tab)


def _match(pattern: re.Pattern[str], text: str, position: int) -> re.Match[str]:
    found = pattern.match(text, position)
    if found is None:
        raise AssertionError("each of these patterns also matches no text")
    return found
