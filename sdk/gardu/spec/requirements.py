"""A job's `requirements`: the lines of a requirements file, where a file's name stands for it."""

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from gardu.errors import InputError
from gardu.files.text import with_newlines
from gardu.messages import Message

NAME = r"[A-Za-z0-9][A-Za-z0-9._-]*"
_PIP_SUFFIXES = (".txt", ".in", ".pip", ".lock")
_OTHER_SUFFIXES = (".toml", ".yml", ".yaml", ".cfg", ".ini", ".json", ".conf", ".sh")
_PROJECT_FILES = ("setup.py", "setup.cfg")
UV_LOCK = "uv.lock"
_LOCK_FILES = ("poetry.lock", "pdm.lock", "pixi.lock", "pipfile.lock", "pipfile")
_NAMED_LIKE_FILES = ("ruamel.yaml",)
_PATH = re.compile(r"(?P<path>[^-\s:@;<>=#\[][^:@;<>=#\[]*+)(?P<extras>\[[\w\s,.-]*\])?")
_WORD = re.compile(rf"[\w./\\-]+(\[[\w,.-]*\])?([<>=!~]=?=?[\w.*+!,<>=~-]+)?|{NAME}://\S+")
_NO_NAME = re.compile(r"^-|^\d+(\.|$)|=$")  # An option, a version, or what comes before one.
# Up to a comma between two requirements, and not one inside `a[b,c]` or `a>=1,<2`.
_UP_TO_A_COMMA = re.compile(r"(?:\[[^\[\]]*\]|,(?!\s*(?:[\w.]|$))|[^,])++")
_MOST_BYTES = 100_000


def entries(given: object) -> object:
    """One requirement an item, however they were listed."""
    items = [given] if isinstance(given, str) else given
    if not isinstance(items, list | tuple):
        return given
    if sum(len(item) for item in items if isinstance(item, str)) > _MOST_BYTES:
        raise InputError(Message("spec.too_many_bytes", most=_MOST_BYTES))
    found: list[object] = []
    for item in items:
        if not isinstance(item, str) or not item.strip():
            found.append(item)
        elif found and item.lstrip().startswith(("<", ">", "=", "!=", "~=")):
            found[-1] = f"{found[-1]},{item.strip()}"  # YAML cuts `[a>=1,<2]` at the comma.
        else:
            found += [part for _, line in logical_lines(item) for part in _apart(line)]
    return found


def _apart(line: str) -> list[str]:
    if line.startswith("-") or re.search("[;@:]", line):
        return [line]
    parts = [part.strip() for part in _UP_TO_A_COMMA.findall(line) if part.strip()]
    if len(parts) != 1 or file_of(line) or re.match(r"[./]|pip3? |conda |python3? ", line):
        return parts
    words = line.split()
    are_names = all(_WORD.fullmatch(word) and not _NO_NAME.search(word) for word in words)
    return words if are_names else parts


def logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """As pip takes them: joined where they end in a backslash, with no comments or blank ones."""
    pending, first = "", 0
    for number, line in enumerate([*with_newlines(text).splitlines(), ""], 1):
        first = first if pending else number
        if line.lstrip().startswith("#"):
            line = ""
        pending += line.removesuffix("\\")
        if not line.endswith("\\"):
            if whole := re.sub(r"(^|\s)#.*", "", pending).strip():
                yield first, whole
            pending = ""


def checked(line: str) -> str:
    """A file gets `./` before it, so that no agent's pip can take it for a package."""
    if not line:
        raise ValueError(Message("spec.requirement_empty"))
    if named := file_of(line):
        path, extras = named
        return f"{path}{extras}" if path.startswith("/") else f"./{path}{extras}"
    if local := re.fullmatch(r"(-e +)?\.\.?\\.*", line):
        return local[0].replace("\\", "/")
    return line


def file_of(line: str) -> tuple[str, str] | None:
    """The path and the extras, if it names a file that lists packages."""
    match = _PATH.fullmatch(line.strip())
    if match is None or line.strip().lower().partition("[")[0] in _NAMED_LIKE_FILES:
        return None
    path = PurePosixPath(match["path"].rstrip().replace("\\", "/"))
    name = path.name.lower()
    is_known = name in _PROJECT_FILES + _LOCK_FILES or name.partition(".")[0] == "requirements"
    if is_known or name.endswith(_PIP_SUFFIXES + _OTHER_SUFFIXES):
        return str(path), match["extras"] or ""
    return None


def is_pyproject(path: str) -> bool:
    return PurePosixPath(path).name.lower() == "pyproject.toml"


def as_option(line: str) -> str:
    """The line that means the same inside a requirements file."""
    named = file_of(line)
    return f"-r {shlex.quote(named[0])}" if named else line


def require_readable(lines: Sequence[str], *, has_code: bool = True) -> None:
    """Refuse what neither pip nor uv reads, before pip could ask an index for that name."""
    for line in lines:
        if re.match(r"(python3? +-m +)?(pip3?|conda) +install\b", line):
            raise InputError(Message("spec.requirement_is_command", line=line[:60]))
        named = file_of(line)
        if named is None:
            continue
        path = named[0]
        name = PurePosixPath(path).name.lower()
        if name in _PROJECT_FILES:
            folder = str(PurePosixPath(path).parent)
            project = folder if folder.startswith((".", "/")) else f"./{folder}"
            raise InputError(Message("spec.requirement_is_project", path=path, project=project))
        if name in _LOCK_FILES or (name.endswith(_OTHER_SUFFIXES) and not is_pyproject(path)):
            raise InputError(Message("spec.requirement_not_for_pip", path=path))
        if not (has_code or path.startswith("/")):
            raise InputError(Message("spec.requirement_needs_code", path=path))
