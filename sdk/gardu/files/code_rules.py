"""Chooses the files that go with a job, as git would: for the CLI, and for a browser."""

import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Protocol

from pathspec import GitIgnoreSpec

from gardu.errors import InputError
from gardu.files.git_repository import Repository
from gardu.files.stray_files import is_clutter
from gardu.files.text import decode_text
from gardu.messages import Message

OWN_IGNORE_FILE = ".garduignore"
_NEVER_SENT = ("__pycache__", ".gardu")  # The second is `gardu up`'s data, with its keys.
_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}  # It cannot be moved.


class Files(Protocol):
    def children(self, folder: Path) -> dict[str, bool]:
        """Each name, and whether it is a folder. A link is not."""

    def exists(self, path: Path) -> bool: ...

    def read(self, file: Path) -> bytes | None: ...

    def users_ignore_file(self, repository: Repository) -> Path | None: ...


@dataclass
class Choice:
    chosen: list[Path] = field(default_factory=list)  # Files, links and empty folders.
    left_out: list[str] = field(default_factory=list)  # A folder's name ends in a slash.


class _Rules(NamedTuple):
    base: Path
    patterns: GitIgnoreSpec
    ignores_case: bool


@dataclass(frozen=True)
class _Scope:
    """What applies in a folder."""

    repository: Repository | None = None
    of_git: tuple[_Rules, ...] = ()
    own: tuple[_Rules, ...] = ()
    is_ignored: bool = False  # So only what is tracked goes.

    def tracks(self, path: Path) -> bool:
        return self.repository is not None and self.repository.tracks(path)

    def is_submodule(self, path: Path) -> bool:
        return self.repository is not None and self.repository.is_submodule(path)


def choose(files: Files, top: Path) -> Choice:
    """In a stable order."""
    choice = Choice()
    pending = [(top, True, _inherited(files, top))]
    while pending:
        path, is_folder, scope = pending.pop()
        name = path.relative_to(top).as_posix()
        is_ignored = path != top and (scope.is_ignored or _matches(scope.of_git, path, is_folder))
        is_unwanted = path != top and (
            is_clutter(path.name)
            or path.name in _NEVER_SENT
            or _matches(scope.own, path, is_folder)
        )
        if is_unwanted or (is_ignored and not scope.tracks(path)):
            choice.left_out.append(f"{name}/" if is_folder else name)
            continue
        children = files.children(path) if is_folder else {}
        if path != top and _OF_AN_ENVIRONMENT & children.keys():
            choice.left_out.append(f"{name}/")
        elif children:
            inner = _entered(files, path, replace(scope, is_ignored=is_ignored))
            names = sorted(children.keys() - {".git"}, reverse=True)
            pending += [(path / child, children[child], inner) for child in names]
        elif path != top:
            _require_checked_out(scope, path, name, is_folder)
            choice.chosen.append(path)
    return choice


def _require_checked_out(scope: _Scope, path: Path, name: str, is_folder: bool) -> None:
    if is_folder and scope.is_submodule(path):
        raise InputError(Message("files.empty_submodule", name=name))
    if scope.repository and scope.repository.has_link_as_text(path) and not path.is_symlink():
        raise InputError(Message("files.link_as_text", name=name))


def _inherited(files: Files, folder: Path) -> _Scope:
    """From the repository that the folder is in."""
    lineage = [folder, *folder.parents]
    top = next((path for path in lineage if files.exists(path / ".git")), folder)
    scope = _Scope()
    for path in reversed(lineage[: lineage.index(top)]):
        scope = _entered(files, path.parent, scope)
        # The user chose to run a folder that is ignored.
        if _matches(scope.of_git, path, True):
            scope = replace(scope, of_git=())
        if _matches(scope.own, path, True):
            scope = replace(scope, own=())
    return scope


def _entered(files: Files, folder: Path, scope: _Scope) -> _Scope:
    ignore_files: list[Path | None] = [folder / ".gitignore"]
    if files.exists(folder / ".git"):
        if scope.of_git and scope.is_submodule(folder):
            scope = replace(scope, of_git=(), is_ignored=False)
        repository = Repository(folder, files.read)
        scope = replace(scope, repository=repository)
        ignore_files[:0] = [files.users_ignore_file(repository), repository.exclude_file]
    ignores_case = scope.repository is not None and scope.repository.ignores_case

    def rules(*paths: Path | None) -> tuple[_Rules, ...]:
        contents = [files.read(path) for path in paths if path]
        return tuple(_parsed(folder, content, ignores_case) for content in contents if content)

    own = scope.own + rules(folder / OWN_IGNORE_FILE)
    return replace(scope, of_git=scope.of_git + rules(*ignore_files), own=own)


def _parsed(base: Path, content: bytes, ignores_case: bool) -> _Rules:
    # git compares bytes, so one that is not UTF-8 is no error. File names are escaped alike.
    text = _folded(decode_text(content, errors="surrogateescape"), ignores_case)
    lines = []
    for line in text.split("\n"):
        with suppress(ValueError):  # git passes over a malformed pattern too.
            GitIgnoreSpec.from_lines([line])
            lines.append(line)
    return _Rules(base, GitIgnoreSpec.from_lines(lines), ignores_case)


def _matches(rules: tuple[_Rules, ...], path: Path, is_folder: bool) -> bool:
    for base, patterns, ignores_case in reversed(rules):
        name = _folded(path.relative_to(base).as_posix(), ignores_case)
        verdict = patterns.check_file(f"{name}/" if is_folder else name).include
        if verdict is not None:
            return verdict
    return False


def _folded(text: str, ignores_case: bool) -> str:
    text = unicodedata.normalize("NFC", text)
    return text.lower() if ignores_case else text
