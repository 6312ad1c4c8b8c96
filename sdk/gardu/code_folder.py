"""Chooses the files of a folder that go with a job, as git would."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec

from gardu.errors import InputError
from gardu.text_files import decode_text

_Rules = list[tuple[Path, GitIgnoreSpec]]


def files_to_upload(folder: Path) -> list[Path]:
    """Files, links and empty folders that no `.gitignore` excludes, in a stable order."""
    folder = folder.resolve()
    if not folder.is_dir():
        raise InputError(f"code: {folder} is not a folder")
    return list(_walk(folder, _inherited_rules(folder)))


def _walk(folder: Path, rules: _Rules) -> Iterator[Path]:
    rules = rules + _read_rules(folder, folder / ".gitignore")
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir() and not path.is_symlink()
        if path.name == ".git" or _is_ignored(path, is_folder, rules):
            continue
        if not is_folder:
            if path.is_symlink() or path.is_file():
                yield path
        elif not os.listdir(path):
            yield path
        elif not (path / "pyvenv.cfg").exists():  # A virtual environment cannot be moved.
            yield from _walk(path, rules)


def _inherited_rules(folder: Path) -> _Rules:
    """The rules of the repository that the folder is in."""
    lineage = [folder, *folder.parents]
    top = next((path for path in lineage if (path / ".git").exists()), None)
    if top is None:
        return []
    rules = _read_rules(top, top / ".git/info/exclude")
    for path in reversed(lineage[: lineage.index(top)]):
        rules += _read_rules(path.parent, path.parent / ".gitignore")
        if _is_ignored(path, True, rules):
            rules = []  # The user chose to run a folder that its repository ignores.
    return rules


def _read_rules(base: Path, file: Path) -> _Rules:
    if not file.is_file():
        return []
    lines = []
    for line in decode_text(file.read_bytes()).split("\n"):
        with suppress(ValueError):  # git passes over a malformed pattern too.
            GitIgnoreSpec.from_lines([line])
            lines.append(line)
    return [(base, GitIgnoreSpec.from_lines(lines))]


def _is_ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    for base, spec in reversed(rules):
        name = path.relative_to(base).as_posix() + ("/" if is_folder else "")
        if (verdict := spec.check_file(name).include) is not None:
            return verdict
    return False
