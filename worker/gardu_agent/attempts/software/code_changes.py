"""Learns which files of a job's folder a command opens and changes, and repeats the changes."""

import hashlib
import os
import stat
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from inotify_simple import INotify, flags

from gardu_agent.storage import file_tree

_PATHS_A_COPY = 200


class _Entry(NamedTuple):
    mode: int
    link: str  # Its target.
    changed_ns: int  # 0 for a folder, whose time changes with its files.
    size_bytes: int  # Likewise.


Listing = dict[str, _Entry]


def listing(root: Path) -> Listing:
    """A folder comes before what it holds."""
    found = {}
    for entry in file_tree.walk(root):
        with suppress(OSError):  # Its path is too long. A copy of its folder still has it.
            status = entry.stat(follow_symlinks=False)
            link = os.readlink(entry) if entry.is_symlink() else ""
            marks = (0, 0) if stat.S_ISDIR(status.st_mode) else (status.st_ctime_ns, status.st_size)
            found[entry.path.removeprefix(f"{root}/")] = _Entry(status.st_mode, link, *marks)
    return found


def names_of(files: Listing) -> object:
    """All that a command can learn of them without opening one, apart from sizes and times."""
    return sorted((path, entry.mode, entry.link) for path, entry in files.items())


def digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def digests(root: Path, files: Listing) -> dict[str, str]:
    return {path: digest(root / path) for path, entry in files.items() if stat.S_ISREG(entry.mode)}


class Changes(NamedTuple):
    read: list[str]  # Files that were there before, and that the command opened, moved or changed.
    removed: list[str]  # Also if something else is there now.
    added: list[str]  # A folder stands for all that it holds.


class Watch:
    def __init__(self, root: Path, before: Listing) -> None:
        self._root, self._before = root, before
        self._files = {path for path, entry in before.items() if stat.S_ISREG(entry.mode)}
        self._folders: dict[int, str] = {}
        self._inotify: INotify | None = None
        try:
            self._inotify = INotify()
            for path in ["", *(p for p, entry in before.items() if stat.S_ISDIR(entry.mode))]:
                self._folders[self._inotify.add_watch(root / path, flags.OPEN)] = path
        except OSError:  # The node has no watches left, so every file counts as opened.
            self.close()

    def changes(self) -> Changes:
        opened, before, after = self._opened(), self._before, listing(self._root)
        removed = _topmost(path for path in before if before[path] != after.get(path))
        added = _topmost(path for path in after if after[path] != before.get(path))
        gone = set(removed)
        opened |= {path for path in self._files if gone.intersection(_with_parents(path))}
        return Changes(sorted(opened & self._files), removed, added)

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()
        self._inotify = None

    def _opened(self) -> set[str]:
        if self._inotify is None:
            return set(self._files)
        opened = set()
        while events := self._inotify.read(timeout=0):
            for event in events:
                if event.mask & flags.Q_OVERFLOW:
                    return set(self._files)
                opened.add(os.path.join(self._folders[event.wd], event.name))
        return opened


def _with_parents(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _topmost(paths: Iterable[str]) -> list[str]:
    found = set(paths)
    return sorted(path for path in found if found.isdisjoint(_with_parents(path)[:-1]))


def remove(root: Path, paths: Iterable[str]) -> None:
    for path in paths:
        with suppress(IsADirectoryError):
            (root / path).unlink()
        file_tree.remove(root / path)


def copy(source: Path, target: Path, paths: list[str]) -> None:
    """No link is followed, so long as their parents are real folders on both sides."""
    for first in range(0, len(paths), _PATHS_A_COPY):
        command = ["cp", "--archive", "--parents", f"--target-directory={target}", "--"]
        command += paths[first : first + _PATHS_A_COPY]
        done = subprocess.run(command, cwd=source, env={"PATH": os.defpath}, capture_output=True)
        if done.returncode:
            raise OSError(done.stderr.decode(errors="replace")[-300:].strip())
