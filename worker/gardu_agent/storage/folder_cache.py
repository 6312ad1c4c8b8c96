"""Folders that an organisation's jobs fill and find again, such as Hugging Face's cache.

Nodes may share them, so their files are the whole index, and no step needs a lock.
`ORG/NAME.NUMBER/` holds:

- `files/`, which is all that a job is given,
- `leases/`, with a file for each attempt that is using it, and whose time is its last use,
- `size`, in bytes, as last measured,
- `retired`, once it has run out of room. No new job gets it, so it goes when its last one ends.

Nobody can tell which of its files a job is reading, so a folder is evicted whole.
"""

import errno
import math
import os
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from gardu_agent.storage import file_tree
from gardu_agent.storage.workspace import make_passable

_LEASE_SECONDS = 86400  # An agent keeps renewing it, so an older one is a dead node's.
_UNUSED_SECONDS = 30 * 86400
_REMOVAL_SECONDS = 3600  # After that, whoever was removing a folder is taken for dead.


@dataclass(frozen=True)
class CachedFolder:
    root: Path

    @classmethod
    def of_lease(cls, lease: Path) -> "CachedFolder":
        return cls(lease.parents[1])

    @property
    def files(self) -> Path:
        return self.root / "files"

    @property
    def leases(self) -> Path:
        return self.root / "leases"

    @property
    def is_retired(self) -> bool:
        return (self.root / "retired").exists()

    def retire(self) -> None:
        (self.root / "retired").touch()

    def size_bytes(self) -> int:
        with suppress(OSError, ValueError):
            return int((self.root / "size").read_text())
        return 0

    def record_size(self, size_bytes: int) -> None:
        draft = self.root / f"size-{secrets.token_hex(8)}"
        draft.write_text(str(size_bytes))
        draft.replace(self.root / "size")

    def used_ns(self) -> int:
        with suppress(OSError):
            return self.leases.stat().st_mtime_ns
        return 0

    def holders(self) -> list[str]:
        names = []
        for name in file_tree.names_in(self.leases):
            with suppress(FileNotFoundError):
                if (self.leases / name).stat().st_mtime > time.time() - _LEASE_SECONDS:
                    names.append(name)
                else:
                    (self.leases / name).unlink()
        return names

    def remove_if_unused(self) -> bool:
        if self.holders():
            return False
        gone = self.root.with_name(f"gone.{secrets.token_hex(8)}")
        try:
            self.leases.rmdir()  # It fails if a job has just come, and after it none can.
            self.root.rename(gone)
        except OSError:
            return False
        file_tree.remove(gone)
        return True


class FolderCache:
    def __init__(self, root: Path) -> None:
        self.root = root

    def lease(self, org_id: str, name: str, holder: str, *, is_exclusive: bool = False) -> Path:
        """A file that keeps a folder of that name from eviction, until the holder deletes it."""
        parent = self.root / org_id
        found = map(CachedFolder, parent.glob(f"{name}.*"))
        for folder in sorted(found, key=CachedFolder.used_ns, reverse=True):
            if _join(folder, holder, is_exclusive):
                return folder.leases / holder
        draft = CachedFolder(parent / f"new.{secrets.token_hex(8)}")
        make_passable(draft.leases)
        (draft.leases / holder).touch()
        numbers = count()
        while True:  # Jobs that start together try the same numbers, and so meet in one folder.
            folder = CachedFolder(parent / f"{name}.{next(numbers)}")
            try:
                draft.root.rename(folder.root)
                return folder.leases / holder
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
            if _join(folder, holder, is_exclusive):
                file_tree.remove(draft.root)
                return folder.leases / holder

    def size_bytes(self) -> int:
        return sum(folder.size_bytes() for folder in self._all())

    def unused(self) -> list[CachedFolder]:
        """What was used longest ago comes first."""
        found = (folder for folder in self._all() if folder.leases.exists())
        return sorted(
            (folder for folder in found if not folder.holders()), key=CachedFolder.used_ns
        )

    def remove_stale(self) -> None:
        """What no job will ask for again, and what a killed agent was removing."""
        for folder in self._all():
            with suppress(OSError):
                if not folder.leases.exists():
                    if folder.root.stat().st_mtime < time.time() - _REMOVAL_SECONDS:
                        file_tree.remove(folder.root)
                elif folder.is_retired or folder.used_ns() / 1e9 < time.time() - _UNUSED_SECONDS:
                    folder.remove_if_unused()

    def _all(self) -> list[CachedFolder]:
        orgs = [self.root / name for name in file_tree.names_in(self.root)]
        return [CachedFolder(org / name) for org in orgs for name in file_tree.names_in(org)]


def evict_folders(
    unused: list[CachedFolder], excess_bytes: int, before_ns: float = math.inf
) -> int:
    """Take from the list those last used before then. Return how much of the excess is left."""
    while unused and excess_bytes > 0 and unused[0].used_ns() < before_ns:
        folder = unused.pop(0)
        size_bytes = folder.size_bytes()
        if size_bytes and folder.remove_if_unused():
            excess_bytes -= size_bytes
    return excess_bytes


def _join(folder: CachedFolder, holder: str, is_exclusive: bool) -> bool:
    is_taken = is_exclusive and folder.holders() not in ([], [holder])
    if is_taken or folder.is_retired:
        return False
    lease = folder.leases / holder
    try:
        os.close(os.open(lease, os.O_CREAT | os.O_WRONLY, 0o600))
    except FileNotFoundError:  # It is being evicted.
        return False
    if is_exclusive and folder.holders() != [holder]:  # Another job came at the same moment.
        lease.unlink()
        return False
    return True
