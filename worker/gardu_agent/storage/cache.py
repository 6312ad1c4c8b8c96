"""The node's cache of volumes' files and of models: bounded, and apart for each organisation.

A file lies under a name made from its chunks' checksums, and a job gets a hard link to it. So the
file system itself is the whole index, and several agents can share one cache:

- more than one link means that a job is using it,
- its access time says when it was last used,
- a modification time other than the one made from its name means that a job has written to it.
"""

import fcntl
import hashlib
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from gardu.client.mover import Mover
from gardu.messages import Message
from gardu.models import VolumeFile
from gardu.protocol.agent import MOST_CACHED_VOLUMES
from gardu_agent.errors import Abandoned, AttemptError
from gardu_agent.storage import file_tree
from gardu_agent.storage.folder_cache import FolderCache, evict_folders
from gardu_agent.storage.workspace import make_passable

_FILES_AT_ONCE = 64
_User = tuple[int, int] | None


class _Wanted(NamedTuple):
    file: VolumeFile
    entry: Path
    target: Path

    @property
    def draft(self) -> Path:
        return self.entry.with_suffix(".part")


class Cache:
    def __init__(self, root: Path, limit_bytes: int) -> None:
        self.root, self.limit_bytes = root, limit_bytes
        self.folders = FolderCache(root / "folders")  # They share the bound.
        self._only_read: set[Path] = set()  # Those that were last given to a job that cannot write.
        self._views: dict[Path, int] = {}  # Each with its lock.
        self._entries_by_volume: dict[str, set[Path]] = {}  # Those that are here whole.

    @property
    def volume_ids(self) -> list[str]:
        return list(self._entries_by_volume)[-MOST_CACHED_VOLUMES:]

    def new_view(self, name: str, owner: Path) -> Path:
        """A folder for an attempt's links. It lasts while this agent does, or `owner`."""
        view = self.root / "views" / name
        file_tree.remove(view)
        make_passable(view)
        with self._locked():
            for gone in [folder for folder in self._views if not folder.exists()]:
                os.close(self._views.pop(gone))
            self._views[view] = os.open(view, os.O_RDONLY)
            fcntl.flock(self._views[view], fcntl.LOCK_SH)
            (view / "owner").symlink_to(owner)
        return view

    def provide(
        self,
        org_id: str,
        volume_id: str,
        targets: Sequence[tuple[VolumeFile, Path]],
        mover: Mover,
        user: _User,
        give_up: threading.Event,
        *,
        is_writable: bool,
    ) -> int:
        """Put each file in its place, and return how many bytes were not in the cache."""
        folder = self.root / "files" / org_id
        make_passable(folder)
        wanted = [_Wanted(file, folder / _name_of(file), target) for file, target in targets]
        sizes = {item.entry: item.file.size_bytes for item in wanted}
        with self._locked():
            absent = {item.entry for item in wanted if not _is_intact(item)}
            drafts, copies = [], []
            for item in wanted:
                if not self._link(item, item.entry in absent, is_writable):
                    copies.append(item)
                elif item.entry in absent:
                    drafts.append(item)
            if absent:
                self._make_room(sum(sizes.values()))
        drafts.sort(key=lambda item: item.entry)  # Two jobs then take their locks in one order.
        for start in range(0, len(drafts), _FILES_AT_ONCE):
            self._fetch(drafts[start : start + _FILES_AT_ONCE], mover, user, give_up)
        mover.fill((item.file, item.target, item.entry) for item in copies)
        for item in copies:
            _finish(item, user)
        with self._locked():
            self._entries_by_volume.pop(volume_id, None)
            self._entries_by_volume[volume_id] = set(sizes)
        return sum(sizes[entry] for entry in absent)

    def size_bytes(self) -> int:
        return sum(status.st_size for _, status in self._entries()) + self.folders.size_bytes()

    def free_up(self, wanted_bytes: int) -> None:
        """For a disk that is short: remove that much of what no job is using, if there is any."""
        with self._locked():
            self._evict(self._entries(), wanted_bytes)

    def _link(self, item: _Wanted, is_absent: bool, is_writable: bool) -> bool:
        """False if it is in use, and a write through either link would show in the other."""
        source = item.draft if is_absent else item.entry
        if is_absent:
            item.entry.unlink(missing_ok=True)
            os.close(os.open(source, os.O_CREAT | os.O_WRONLY, 0o600))
        status = source.stat()
        if status.st_nlink > 1 and (is_writable or item.entry not in self._only_read):
            return False
        if status.st_size != item.file.size_bytes:
            os.truncate(source, item.file.size_bytes)  # Which sets a draft's room aside.
        elif not is_absent:
            os.utime(source, ns=(time.time_ns(), status.st_mtime_ns))
        os.link(source, item.target)
        (self._only_read.discard if is_writable else self._only_read.add)(item.entry)
        return True

    def _fetch(
        self, drafts: Sequence[_Wanted], mover: Mover, user: _User, give_up: threading.Event
    ) -> None:
        with ExitStack() as locks:
            for item in drafts:
                _wait_for_lock(locks.enter_context(item.target.open("rb")).fileno(), give_up)
            # Another job may have fetched it during the wait.
            mine = [
                item for item in drafts if item.draft.exists() and item.draft.samefile(item.target)
            ]
            mover.fill((item.file, item.target, None) for item in mine)
            for item in mine:
                with item.target.open("rb") as file:
                    os.fsync(file.fileno())  # Or a power cut could leave a hole that looks intact.
                _finish(item, user)
            with self._locked():
                for item in mine:
                    item.draft.replace(item.entry)

    def _make_room(self, own_bytes: int) -> None:
        for view in filter(_is_orphan, self.root.glob("views/*")):
            file_tree.remove(view)
        found = self._entries()
        excess_bytes = sum(status.st_size for _, status in found) - self.limit_bytes
        excess_bytes += self.folders.size_bytes()
        unused_bytes = sum(status.st_size for _, status in found if status.st_nlink == 1)
        if excess_bytes > unused_bytes + sum(f.size_bytes() for f in self.folders.unused()):
            sizes = {"size": own_bytes, "limit": self.limit_bytes}
            if own_bytes > self.limit_bytes:
                raise AttemptError("volume_too_large", Message("agent.cache_too_small", **sizes))
            message = Message("agent.cache_in_use", **sizes)
            raise AttemptError("cache_full", message, platform_fault=True)
        self._evict(found, excess_bytes)

    def _entries(self) -> list[tuple[Path, os.stat_result]]:
        return [(path, path.stat()) for path in self.root.glob("files/*/*") if path.is_file()]

    def _evict(self, found: list[tuple[Path, os.stat_result]], excess_bytes: int) -> None:
        unused = [(path, status) for path, status in found if status.st_nlink == 1]
        gone, folders = set(), self.folders.unused()
        for path, status in sorted(unused, key=_eviction_order):
            excess_bytes = evict_folders(folders, excess_bytes, status.st_atime_ns)
            if excess_bytes <= 0:
                break
            file_tree.remove(path.with_suffix(".model"))  # Where 0.1.0 kept a recipe's model.
            path.unlink()
            self._only_read.discard(path.with_suffix(""))
            gone.add(path)
            excess_bytes -= status.st_size
        evict_folders(folders, excess_bytes)
        kept = self._entries_by_volume.items()
        self._entries_by_volume = {id_: its for id_, its in kept if its.isdisjoint(gone)}

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with (self.root / "lock").open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


def _name_of(file: VolumeFile) -> str:
    return hashlib.sha256(f"{file.is_executable}{file.chunks}".encode()).hexdigest()


def _stamp_ns(entry: Path) -> int:
    """The modification time of an untouched entry: a second of 2024, chosen by its name."""
    return (1_704_067_200 + int(entry.name[:6], 16)) * 10**9


def _eviction_order(found: tuple[Path, os.stat_result]) -> tuple[bool, int]:
    """A draft that was never begun goes first, and then what was used longest ago."""
    path, status = found
    return path.suffix != ".part" or status.st_blocks > 0, status.st_atime_ns


def _is_orphan(view: Path) -> bool:
    """Its agent is dead, and no other can take its attempt over."""
    with suppress(OSError), ExitStack() as stack:
        descriptor = os.open(view, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return (view / "owner").is_symlink() and not (view / "owner").exists()
    return False


def _mode_of(file: VolumeFile) -> int:
    return 0o700 if file.is_executable else 0o600


def _is_intact(item: _Wanted) -> bool:
    with suppress(FileNotFoundError):
        status = item.entry.stat()
        found = status.st_size, status.st_mtime_ns, status.st_mode & 0o7777
        return found == (item.file.size_bytes, _stamp_ns(item.entry), _mode_of(item.file))
    return False


def set_permissions(target: Path, file: VolumeFile, user: _User) -> None:
    target.chmod(_mode_of(file))
    if user:
        os.chown(target, *user)


def _finish(item: _Wanted, user: _User) -> None:
    set_permissions(item.target, item.file, user)
    os.utime(item.target, ns=(time.time_ns(), _stamp_ns(item.entry)))


def _wait_for_lock(descriptor: int, give_up: threading.Event) -> None:
    while not give_up.is_set():
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        give_up.wait(0.1)
    raise Abandoned
