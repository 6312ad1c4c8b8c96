"""The node's cache of installed packages: bounded, and apart for each organisation.

Nodes may share it, so its files are the whole index. A folder is named KEY-TIME, since a key
is built again once it is old. Builders take turns at `KEY.lock`. Beside each folder lie:

- `.lock`, which says `done` and the size once the folder is whole, and whose time is its last use,
- `.json`, the agent's notes on what it was built from,
- one `.use-ATTEMPT` for each attempt that is using it.
"""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from gardu_agent.storage import file_tree

_DONE = b"done"
_DEFAULT_DISK_FRACTION = 0.05
_UNUSED_SECONDS = 30 * 86400
_UNUSED_SECONDS_WHEN_SHORT, _SHORT_DISK_FRACTION = 600, 0.1
_LEASE_SECONDS = 86400  # An agent keeps renewing it, so an older one is a dead node's.


class _Entry(NamedTuple):
    used_at: float
    size_bytes: int
    record: Path


class PackageCache:
    def __init__(self, root: Path, limit_bytes: int) -> None:
        self.root, self.limit_bytes = root, limit_bytes

    @classmethod
    def at(cls, root: Path, limit_gb: float | None) -> "PackageCache":
        if limit_gb is not None:
            return cls(root, round(limit_gb * 10**9))
        disk = shutil.disk_usage(file_tree.nearest_existing(root))
        return cls(root, round(disk.total * _DEFAULT_DISK_FRACTION))

    def size_bytes(self) -> int:
        return sum(entry.size_bytes for entry in self._entries())

    def make_room(self, size_bytes: int = 0) -> bool:
        """Remove what is stale, then what was used longest ago. Return whether so much fits."""
        self._remove_unfinished()
        entries = self._entries()
        if entries:
            disk = shutil.disk_usage(self.root)
            is_short = disk.free < disk.total * _SHORT_DISK_FRACTION
            stale_at = time.time() - (_UNUSED_SECONDS_WHEN_SHORT if is_short else _UNUSED_SECONDS)
            entries = [e for e in entries if not (e.used_at < stale_at and _remove(e.record))]
        if size_bytes > self.limit_bytes:
            return False
        excess_bytes = sum(entry.size_bytes for entry in entries) + size_bytes - self.limit_bytes
        return _evict(entries, excess_bytes) <= 0

    def free_up(self, wanted_bytes: int) -> None:
        """For a disk that is short: remove that much of what no job is using, if there is any."""
        _evict(self._entries(), wanted_bytes)

    def _remove_unfinished(self) -> None:
        """What a killed agent was installing or copying. It has no size, so no bound counts it."""
        for record in self.root.glob("*/*.lock"):
            with suppress(OSError):
                if not record.stat().st_size and record.with_suffix("").exists():
                    _remove(record)

    def _entries(self) -> list[_Entry]:
        """What was used longest ago comes first."""
        found = []
        for record in self.root.glob("*/*.lock"):
            with suppress(OSError, ValueError):
                used_at, text = record.stat().st_mtime, record.read_bytes()
                if text.startswith(_DONE):
                    size = text.removeprefix(_DONE) or file_tree.size_bytes(record.with_suffix(""))
                    found.append(_Entry(used_at, int(size), record))
        return sorted(found)


@contextmanager
def locked(record: Path) -> Iterator[int]:
    """Raise `BlockingIOError` if another has it."""
    descriptor = os.open(record, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield descriptor
    finally:
        os.close(descriptor)


def is_done(descriptor: int) -> bool:
    return os.pread(descriptor, len(_DONE), 0) == _DONE


def mark_as_done(descriptor: int, size_bytes: int) -> None:
    os.pwrite(descriptor, b"%s %d" % (_DONE, size_bytes), 0)


def lease_of(record: Path, attempt_id: str) -> Path:
    return record.with_suffix(f".use-{attempt_id}")


def notes_of(record: Path) -> Path:
    return record.with_suffix(".json")


def _evict(entries: list[_Entry], excess_bytes: int) -> int:
    """Return how much of the excess is left."""
    for entry in entries:
        if excess_bytes > 0 and _remove(entry.record):
            excess_bytes -= entry.size_bytes
    return excess_bytes


def _remove(record: Path) -> bool:
    with suppress(OSError), locked(record) as descriptor:
        for lease in record.parent.glob(lease_of(record, "*").name):
            if lease.stat().st_mtime > time.time() - _LEASE_SECONDS:
                return False
            lease.unlink()
        os.ftruncate(descriptor, 0)
        file_tree.remove(record.with_suffix(""))
        notes_of(record).unlink(missing_ok=True)
        if "-" in record.stem:  # It is of one build, so its name is never used again.
            record.unlink()
        return True
    return False
