"""Paths in a volume, and what stands at them."""

import hashlib
import os
import posixpath
import stat
from typing import Protocol

from gardu.models import Entry, EntryKind

FOLDER = "folder"
MOST_LINKS = 40  # In one path, as Linux has it.
PERMISSION_BITS = 0o777  # No set-user-ID or set-group-ID bit is kept.


class Content(Protocol):
    @property
    def kind(self) -> str: ...

    @property
    def target(self) -> str | None: ...

    @property
    def chunks(self) -> list[str]: ...


def content_id(entry: Content) -> str:
    """The same for two entries that differ at most in their path, mode and time."""
    if entry.kind == FOLDER:
        return FOLDER
    return hashlib.sha256(repr((entry.target, entry.chunks)).encode()).hexdigest()[:32]


def folders_above(path: str) -> list[str]:
    """Outermost first."""
    names = path.split("/")
    return ["/".join(names[:count]) for count in range(1, len(names))]


def join(folder: str, name: str) -> str:
    """The root is empty."""
    return f"{folder}/{name}" if folder and name else folder or name


def link_destination(path: str, target: str) -> str | None:
    """Where a link at that path points, or None if that is outside the tree."""
    destination = posixpath.normpath(posixpath.join(posixpath.dirname(path), target))
    if destination.startswith("/") or destination.partition("/")[0] == "..":
        return None
    return "" if destination == "." else destination


def entry_of(path: str, status: os.stat_result, target: str | None = None) -> Entry:
    """All but a file's content."""
    kinds: dict[int, EntryKind] = {stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
    kind = kinds.get(stat.S_IFMT(status.st_mode), "file")
    mode, time_ns = status.st_mode & PERMISSION_BITS, max(0, min(status.st_mtime_ns, 2**63 - 1))
    return Entry(path, kind, 0, mode, time_ns, target, [])
