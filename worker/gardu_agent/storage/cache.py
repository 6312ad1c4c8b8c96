"""The node's cache of volumes' files and of models: bounded, and apart for each organisation.

A file lies under a name made from its checksums, mode and time, and a job gets a hard link to it.
So the file system itself is the whole index, and several agents can share one cache:

- more than one link means that a job is using it,
- its access time says when it was last used,
- a modification time other than the file's own means that a job has written to it.
"""

import fcntl
import hashlib
import os
import resource
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from gardu.client.mover import Mover, batches
from gardu.files.archive import safe_relative_path
from gardu.files.spool import Spool
from gardu.files.tree import FOLDER, folders_above
from gardu.messages import Message
from gardu.models import Entry
from gardu.protocol.agent import MOST_CACHED_VOLUMES
from gardu_agent.errors import AttemptError
from gardu_agent.storage import file_tree, transfers
from gardu_agent.storage.folder_cache import FolderCache, evict_folders
from gardu_agent.storage.mirror.safe_folder import User, apply_attributes, usable_mode
from gardu_agent.storage.workspace import make_passable

# Each batch costs a flush of the disk, and each of its files is open while it is fetched.
_FILES_AT_ONCE = max(256, min(2000, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16))
_SAMPLE_SIZE = 64  # Of a volume's files, by which it counts as still being here.
_MOST_LINKS = 60_000  # To one file. ext4 allows 65,000.


class _Wanted(NamedTuple):
    file: Entry
    cached: str
    target: str

    @property
    def draft(self) -> str:
        return f"{self.cached}.part"


class Staging(NamedTuple):
    org_id: str
    volume_id: str
    view: Path
    folder: Path  # In that view, and empty.
    mover: Mover
    user: User
    give_up: threading.Event
    is_writable: bool  # The job's writes would go straight to the cache's files.


class Cache:
    def __init__(self, root: Path, limit_bytes: int) -> None:
        self.root, self.limit_bytes = root, limit_bytes
        self.folders = FolderCache(root / "folders")  # They share the bound.
        self._views: dict[Path, int] = {}  # Each with its lock.
        self._entries_by_volume: dict[str, set[Path]] = {}  # A sample of each that is whole.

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

    def provide(self, staging: Staging, entries: Iterable[Entry]) -> int:
        """Put each in its place, and return how many bytes were not in the cache."""
        make_passable(self.root / "files" / staging.org_id)
        sample, total_bytes, absent_bytes = set[Path](), 0, 0
        with (
            closing(Spool[_Wanted](_FILES_AT_ONCE)) as drafts,
            closing(Spool[_Wanted](_FILES_AT_ONCE)) as copies,
            closing(Spool[Entry]()) as links,
            closing(Spool[Entry]()) as folders,
        ):
            for batch in batches(entries, lambda entry: 1 / 2000):
                wanted = self._lay_out(staging, batch, links, folders)
                total_bytes += sum(item.file.size_bytes for item in wanted)
                absent_bytes += self._link_all(staging, wanted, drafts, copies)
                sample.update(Path(item.cached) for item in wanted[: _SAMPLE_SIZE - len(sample)])
            if absent_bytes:
                with self._locked():
                    self._make_room(total_bytes)
            for some in drafts.batches():
                self._fetch(staging, some)
            for some in copies.batches():
                _copy(staging, some)
            for link in links:  # After the files, so that none is written through one.
                os.symlink(link.target or "", staging.folder / link.path)
                apply_attributes(staging.folder / link.path, link, staging.user)
            for folder in folders:
                apply_attributes(staging.folder / folder.path, folder, staging.user)
        with self._locked():
            self._entries_by_volume.pop(staging.volume_id, None)
            self._entries_by_volume[staging.volume_id] = sample
        return absent_bytes

    def size_bytes(self) -> int:
        return sum(status.st_size for _, status in self._entries()) + self.folders.size_bytes()

    def free_up(self, wanted_bytes: int) -> None:
        """For a disk that is short: remove that much of what no job is using, if there is any."""
        with self._locked():
            self._evict(self._entries(), wanted_bytes)

    def _lay_out(
        self, staging: Staging, entries: Sequence[Entry], links: Spool[Entry], folders: Spool[Entry]
    ) -> list[_Wanted]:
        """Make the folders and the empty files, and return the other files."""
        wanted, made, cache_folder = [], {""}, self.root / "files" / staging.org_id
        for entry in entries:
            entry = entry._replace(path=safe_relative_path(entry.path))
            target = f"{staging.folder}/{entry.path}"
            folder = entry.path if entry.kind == FOLDER else entry.path.rpartition("/")[0]
            if folder not in made:
                for step in [*folders_above(folder), folder]:
                    with suppress(FileExistsError):
                        os.mkdir(staging.folder / step)
                        if staging.user:
                            os.chown(staging.folder / step, *staging.user)
                made.add(folder)
            if entry.kind != "file":
                (folders if entry.kind == FOLDER else links).append(entry)
            elif entry.size_bytes:
                wanted.append(_Wanted(entry, f"{cache_folder}/{_name_of(entry)}", target))
            else:
                open(target, "x").close()
                apply_attributes(target, entry, staging.user)
        return wanted

    def _link_all(
        self,
        staging: Staging,
        wanted: Sequence[_Wanted],
        drafts: Spool[_Wanted],
        copies: Spool[_Wanted],
    ) -> int:
        """Return how many bytes are not in the cache."""
        absent: dict[str, int] = {}
        with self._locked():
            mark = f"writes-{staging.org_id}"
            if staging.is_writable:
                (staging.view / mark).touch()
            may_share = not any(self.root.glob(f"views/*/{mark}"))
            for item in wanted:
                is_absent = item.cached in absent or not _is_intact(item)
                if is_absent:
                    absent[item.cached] = item.file.size_bytes
                if not _link(item, is_absent, may_share):
                    copies.append(item)
                elif is_absent:
                    drafts.append(item)
        return sum(absent.values())

    def _fetch(self, staging: Staging, drafts: Sequence[_Wanted]) -> None:
        by_name = {item.cached: item for item in drafts}
        with ExitStack() as locks:
            for _, item in sorted(by_name.items()):  # Two jobs then take their locks in one order.
                descriptor = os.open(item.target, os.O_RDONLY)
                locks.callback(os.close, descriptor)
                transfers.wait_for_lock(descriptor, staging.give_up)
            mine = list(filter(_is_still_draft, by_name.values()))
            staging.mover.fill((item.file, item.target, None) for item in mine)
            if not mine:
                return
            # Or a power cut could leave a hole that looks intact.
            file_tree.make_durable(self.root)
            for item in mine:
                apply_attributes(item.target, item.file, staging.user)
            with self._locked():
                for item in mine:
                    os.replace(item.draft, item.cached)

    def _make_room(self, own_bytes: int) -> None:
        for view in filter(_is_orphan, self.root.glob("views/*")):
            file_tree.remove(view)
        excess_bytes = self.size_bytes() - self.limit_bytes
        if excess_bytes <= 0:
            return
        found = list(self._entries())
        unused_bytes = sum(status.st_size for _, status in found if status.st_nlink == 1)
        if excess_bytes > unused_bytes + sum(f.size_bytes() for f in self.folders.unused()):
            sizes = {"size": own_bytes, "limit": self.limit_bytes}
            if own_bytes > self.limit_bytes:
                raise AttemptError("volume_too_large", Message("agent.cache_too_small", **sizes))
            message = Message("agent.cache_in_use", **sizes)
            raise AttemptError("cache_full", message, platform_fault=True)
        self._evict(found, excess_bytes)

    def _entries(self) -> Iterator[tuple[Path, os.stat_result]]:
        for folder in self.root.glob("files/*/"):
            with suppress(FileNotFoundError), os.scandir(folder) as listing:
                yield from ((folder / one.name, one.stat()) for one in listing if one.is_file())

    def _evict(self, found: Iterable[tuple[Path, os.stat_result]], excess_bytes: int) -> None:
        unused = [(path, status) for path, status in found if status.st_nlink == 1]
        gone, folders = set(), self.folders.unused()
        for path, status in sorted(unused, key=_eviction_order):
            excess_bytes = evict_folders(folders, excess_bytes, status.st_atime_ns)
            if excess_bytes <= 0:
                break
            file_tree.remove(path.with_suffix(".model"))  # Where 0.1.0 kept a recipe's model.
            path.unlink()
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


def _name_of(file: Entry) -> str:
    return hashlib.sha256(f"{file.mode} {file.modified_ns} {file.chunks}".encode()).hexdigest()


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


def _is_intact(item: _Wanted) -> bool:
    with suppress(FileNotFoundError):
        status, file = os.stat(item.cached), item.file
        found = status.st_size, status.st_mtime_ns, status.st_mode & 0o7777
        return found == (file.size_bytes, file.modified_ns, usable_mode(file))
    return False


def _link(item: _Wanted, is_absent: bool, may_share: bool) -> bool:
    """False if it is in use, and a write through either link could show in the other."""
    source = item.draft if is_absent else item.cached
    if is_absent:
        with suppress(FileNotFoundError):
            os.unlink(item.cached)
        os.close(os.open(source, os.O_CREAT | os.O_RDONLY, 0o600))
    status = os.stat(source)
    if status.st_nlink > (_MOST_LINKS if may_share else 1):
        return False
    if status.st_size != item.file.size_bytes:
        os.truncate(source, item.file.size_bytes)  # Which sets a draft's room aside.
    elif not is_absent:
        os.utime(source, ns=(time.time_ns(), status.st_mtime_ns))
    os.link(source, item.target)
    return True


def _is_still_draft(item: _Wanted) -> bool:
    """Another job may have fetched it during the wait."""
    with suppress(FileNotFoundError):
        return os.path.samefile(item.draft, item.target)
    return False


def _copy(staging: Staging, items: Sequence[_Wanted]) -> None:
    staging.mover.fill((item.file, item.target, item.cached) for item in items)
    for item in items:
        apply_attributes(item.target, item.file, staging.user)
