"""Follows `requirements` through the files that they name, to learn what pip will read."""

import argparse
import os
import re
import shlex
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gardu.errors import FieldError, InputError
from gardu.files.text import NotText, decode_text
from gardu.messages import Message, message_of
from gardu.spec import requirements

_MOST_BYTES = 2 * 2**20
_MOST_FILES, _MOST_LINES, _LONGEST_LINE = 100, 10_000, 100_000
_ARCHIVE = r"\.(whl|zip|tar|t?gz|t?bz2?|t?xz|t?lz|lzma)"
_ON_AN_INDEX = re.compile(
    rf"(?![^;]*{_ARCHIVE}(?![\w.-])){requirements.NAME}\s*+(\[[\w\s,.-]*\])?"
    r"""(\s*+\(?[<>=!~][\w\s.*+!,<>=~)-]*+)?\s*+(;[\w\s'"<>=!~().,*+-]+)?""",
    re.IGNORECASE | re.ASCII,
)
_REMOTE = re.compile(r"(?i)(?![\w+]*file:)([\w.\[\], -]+@\s*)?[a-z][\w+.-]*://")
_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")


class Line(NamedTuple):
    """Of a requirements file, other than one that includes another."""

    text: str
    requirement: str  # Empty on a line of options.
    options: argparse.Namespace
    is_constraint: bool

    @property
    def is_on_an_index(self) -> bool:
        return bool(_ON_AN_INDEX.fullmatch(self.requirement))

    @property
    def name(self) -> str:
        return _name_of(self.requirement)

    @property
    def has_options(self) -> bool:
        """Besides its hashes."""
        return any(value for name, value in vars(self.options).items() if name != "hash")

    @property
    def reads_local_files(self) -> bool:
        places = [*self.options.source, *self.options.editable]
        places += [self.requirement] if self.requirement and not self.is_on_an_index else []
        return not all(map(is_remote, places))


@dataclass
class Reading:
    lines: list[Line] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # Files that only pip will reach.
    files_read: int = 0
    characters: int = 0  # Comments apart.

    @property
    def variables(self) -> set[str]:
        """Those that pip is to put in place of `${NAME}`."""
        texts = [*self.unread, *(line.text for line in self.lines)]
        return {name for text in texts for name in _VARIABLE.findall(text)}

    @property
    def has_hashes(self) -> bool:
        return any(line.options.hash or line.options.require_hashes for line in self.lines)


def is_remote(place: str) -> bool:
    return bool(_REMOTE.match(place))


def uses_code(entries: Sequence[str]) -> bool:
    """Whether any of a job's `requirements` names a file or a folder."""
    for entry in entries:
        line = _parsed(requirements.as_option(entry), is_constraint=False)
        included = [*line.options.requirement, *line.options.constraint]
        if line.reads_local_files or not all(map(is_remote, included)):
            return True
    return False


def lines_for_pip(entry: str, folder: Path, *, is_confined: bool) -> list[str]:
    """What one of a job's `requirements` stands for. Its path is relative to the folder."""
    requirements.require_readable([entry])
    named = requirements.file_of(entry)
    if named and requirements.is_pyproject(named[0]):
        top = folder.resolve() if is_confined else None
        return _dependencies(folder, named[0], re.findall(r"[\w.-]+", named[1]), top)
    if named and named[1]:
        raise InputError(Message("spec.no_extras", path=named[0]))
    is_bare_name = re.fullmatch(requirements.NAME, entry) and _ON_AN_INDEX.fullmatch(entry)
    if is_bare_name and not named and os.path.isfile(folder / entry):
        raise InputError(Message("spec.requirement_is_file", line=entry[:60]))
    return [requirements.as_option(entry)]


def read(lines: Sequence[str], folder: Path, *, is_confined: bool) -> Reading:
    """If it is confined, no file outside the folder is opened."""
    reading = Reading()
    top = folder.resolve() if is_confined else None
    for text in lines:
        _follow(_parsed(text, is_constraint=False), folder, Path(), top, reading)
    return reading


def require_small(readings: Sequence[Reading]) -> None:
    """They are all in the agent's memory at once."""
    lines = sum(len(reading.lines) + len(reading.unread) for reading in readings)
    if lines > _MOST_LINES or sum(reading.characters for reading in readings) > _MOST_BYTES:
        raise InputError(Message("spec.too_many_packages"))


def anchored(text: str, folder: Path) -> str:
    """The line for a file elsewhere, since pip looks for an included file beside the includer."""
    options = _parsed(text, is_constraint=False).options
    for flag, names in ("-r", options.requirement), ("-c", options.constraint):
        if names and ":" not in names[0]:
            return f"{flag} {shlex.quote(str(folder / names[0]))}"
    return text


def _follow(line: Line, folder: Path, beside: Path, top: Path | None, reading: Reading) -> None:
    included = [(name, False) for name in line.options.requirement]
    included += [(name, True) for name in line.options.constraint]
    reading.characters += len(line.text)
    require_small([reading])
    if not included:
        reading.lines.append(line)
    for name, is_constraint in included:
        if ":" in name or "${" in name or (top and name.startswith("/")):
            reading.unread.append(name)
            continue
        reading.files_read += 1
        if reading.files_read > _MOST_FILES:
            raise InputError(Message("spec.requirements_loop", path=name))
        path = beside / name
        for inner in _lines_of(folder, path, top, is_constraint):
            _follow(inner, folder, path.parent, top, reading)


def _lines_of(folder: Path, path: Path, top: Path | None, is_constraint: bool) -> Iterator[Line]:
    for number, text in requirements.logical_lines(_text_of(folder, path, top)):
        try:
            line = _parsed(text, is_constraint)
            if requirements.file_of(line.requirement):
                raise InputError(Message("spec.requirement_is_file", line=line.requirement[:60]))
        except InputError as error:
            problem = Message("files.on_line", line=number, problem=message_of(error))
            raise FieldError(str(path), problem) from None
        yield line


def _text_of(folder: Path, path: Path, top: Path | None) -> str:
    if "\0" in str(path):
        raise InputError(Message("spec.not_a_pip_line", line=str(path)[:60]))
    if top and not Path(os.path.realpath(folder / path)).is_relative_to(top):
        raise InputError(Message("spec.outside_code", path=str(path)))
    try:
        with (folder / path).open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise InputError(Message("spec.requirements_too_large", path=path))
        return decode_text(data)
    except OSError as error:
        raise InputError(Message("spec.file_unreadable", path=path, error=error.strerror)) from None
    except NotText as error:
        raise FieldError(str(path), message_of(error)) from None


def _parsed(text: str, is_constraint: bool) -> Line:
    if len(text) > _LONGEST_LINE:
        raise InputError(Message("spec.length_string_too_long", count=_LONGEST_LINE))
    requirement, *options = re.split(r"(?:^|\s)(?=-)", text, maxsplit=1)
    try:
        known, others = _OPTIONS.parse_known_args(shlex.split("".join(options)))
    except (ValueError, argparse.ArgumentError):
        raise InputError(Message("spec.not_a_pip_line", line=text[:60])) from None
    known.others = others
    return Line(text, requirement.strip(), known, is_constraint)


class _Options(argparse.ArgumentParser):
    """Those of pip's that name a file or a place. pip itself judges the others."""

    def __init__(self) -> None:
        super().__init__(add_help=False, exit_on_error=False)
        lists: dict[str, Any] = {"action": "append", "default": []}
        self.add_argument("-r", "--requirement", **lists)
        self.add_argument("-c", "--constraint", **lists)
        self.add_argument("-e", "--editable", **lists)
        self.add_argument("--hash", **lists)
        self.add_argument("--require-hashes", action="store_true")
        self.add_argument("--pre", action="store_true")
        sources = "-f", "--find-links", "-i", "--index-url", "--pypi-url", "--extra-index-url"
        self.add_argument(*sources, dest="source", **lists)

    def error(self, message: str) -> Any:
        raise argparse.ArgumentError(None, message)


_OPTIONS = _Options()


def _dependencies(folder: Path, path: str, extras: list[str], top: Path | None) -> list[str]:
    """Those that a pyproject.toml declares, with its own extras in place of its own name."""
    try:
        file = tomllib.loads(_text_of(folder, Path(path), top))
        project, tools = file.get("project", {}), file.get("tool", {})
        needed = {"dependencies", *(["optional-dependencies"] if extras else [])}
        is_built = "poetry" in tools or (folder / path).with_name("setup.py").exists()
        if needed & set(project.get("dynamic", ())) or (not project and is_built):
            # Only its build backend knows them, so the project itself is installed.
            return [f"./{Path(path).parent}/" + (f"[{','.join(extras)}]" if extras else "")]
        if not project:
            raise InputError(Message("spec.no_project_table", path=path))
        found = _with_extras(project, extras, path)
        elsewhere = set(map(_canonical, tools.get("uv", {}).get("sources", ())))
    except (tomllib.TOMLDecodeError, TypeError, AttributeError, RecursionError) as error:
        problem = Message("spec.file_unreadable", path=path, error=message_of(error))
        raise InputError(problem) from None
    for name in sorted(elsewhere & {_name_of(line) for line in found}):
        raise InputError(Message("spec.uv_source", path=path, name=name))
    return found


def _with_extras(project: Any, extras: list[str], path: str) -> list[str]:
    optional = {_canonical(k): v for k, v in project.get("optional-dependencies", {}).items()}
    own_name = _canonical(project.get("name", "project"))
    declared = project.get("dependencies", [])
    if not all(isinstance(lines, list) for lines in (declared, *optional.values())):
        raise TypeError("dependencies must be a list")
    pending = [*declared, f"{own_name}[{','.join(extras)}]"]
    found, seen = [], set[tuple[str, str]]()
    while pending:
        line = " ".join(pending.pop(0).split())
        if _name_of(line) != own_name:
            found.append(line)
            continue
        head, _, marker = line.partition(";")
        for extra in map(_canonical, re.findall(r"[\w.-]+", head.partition("[")[2])):
            if extra not in optional:
                raise InputError(Message("spec.no_such_extra", path=path, extra=extra))
            if (extra, marker) not in seen and len(seen) < _MOST_FILES:
                seen.add((extra, marker))
                pending += [_only_where(item, marker) for item in optional[extra]]
    return found


def _only_where(line: str, marker: str) -> str:
    if not marker:
        return line
    head, _, own = line.partition(";")
    return f"{head} ; ({own}) and ({marker})" if own else f"{head} ; {marker}"


def _name_of(line: str) -> str:
    return _canonical(re.split(r"[^\w.-]", line, maxsplit=1)[0])


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
