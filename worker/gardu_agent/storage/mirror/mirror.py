"""A folder, the volume that it mirrors, and the index between them."""

import os
import re
import stat
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count, islice
from pathlib import Path
from typing import TypeVar

from gardu.client.mover import Mover
from gardu.client.transport import Transport
from gardu.errors import InputError, ServerUnreachable
from gardu.files import tree
from gardu.protocol.agent import MOST_CONFLICTS, Conflicts, WriterState
from gardu.spec.fields import path_in_volume
from gardu_agent.errors import Abandoned
from gardu_agent.storage import transfers
from gardu_agent.storage.mirror.index import Index
from gardu_agent.storage.mirror.safe_folder import ABSENT, SafeFolder

_STORABLE = stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK
# NFS and FUSE keep a file under such a name while it is deleted but still open.
_DELETED = re.compile(r"/\.(nfs|fuse_hidden)[0-9a-f]{16,24}\Z")
_NAMES_AT_ONCE = 900
_MOST_LEFT_OUT = 1000
_HOLD_SECONDS = 5  # For this long, a node that cannot reach the server keeps a mount's locks.
_T = TypeVar("_T")


class _CutOff(Exception):
    """Unwinds to `Mirror.persist`, which releases every lock on the way."""


class Selection:
    """Which of a folder's entries are saved. By default, all of them."""

    def enters(self, path: str) -> bool:
        """Whether anything at or below it may be."""
        return True

    def keeps(self, path: str, status: os.stat_result) -> bool:
        """Asked only of what has not been saved before."""
        return True


@dataclass
class Mirror:
    server: Transport
    route: str  # The volume's.
    folder: SafeFolder
    index_folder: Path  # Out of the job's reach, like `drafts`.
    give_up: threading.Event
    label: str  # Of this writer, in the names of the copies that it sets aside.
    drafts: Path | None = None  # On the folder's own mount. Needed to fetch anything.
    # If not, the folder's files overwrite the volume's, and what is fetched overwrites them.
    is_two_way: bool = False
    is_shared: bool = False  # Whether other nodes use the same folder and index.
    prefix: str = ""  # The folder's place in the volume.
    within: str = ""  # Only this part of the volume is fetched.
    reserved_bytes: int = 0  # Of its disk, which nothing that is fetched may take from the job.
    selection: Selection = field(default_factory=Selection)
    on_moved: Callable[[int], None] = lambda size_bytes: None  # Bytes read, sent or received.

    def __post_init__(self) -> None:
        self.index = Index(self.index_folder, self.give_up)
        self.left_out: set[str] = set()  # What a volume cannot hold.
        self.problems: dict[str, Exception] = {}  # Why each of these paths is not saved.
        self.set_aside: list[str] = []  # New names that are yet to be saved.
        self._conflicts: dict[str, str] = {}

    def close(self) -> None:
        self.index.close()

    @cached_property
    def mover(self) -> Mover:
        """That of a shared folder may be used only inside `persist`."""
        return Mover(self.server, self.route, self._retry, self.advance)

    def _retry(self, request: Callable[[], _T]) -> _T:
        began = time.monotonic()

        def try_once() -> _T:
            try:
                return request()
            except ServerUnreachable:
                if self.is_shared and time.monotonic() - began > _HOLD_SECONDS:
                    raise _CutOff from None
                raise

        return transfers.retry(try_once, self.give_up)

    def persist(self, work: Callable[[], _T]) -> _T:
        """For work that takes locks. A node that is cut off must not hold up the mount's others."""
        while True:
            try:
                return work()
            except _CutOff:
                transfers.retry(partial(self.server.read, "GET", "/healthz"), self.give_up)

    def advance(self, size_bytes: int) -> None:
        if self.give_up.is_set():
            raise Abandoned
        self.on_moved(size_bytes)

    def report_writer(self, state: WriterState) -> None:
        put = partial(self.server.read, "PUT", f"{self.route}/writer", json=state.model_dump())
        transfers.retry(put, self.give_up)

    def look(self, path: str) -> os.stat_result | None:
        """None if nothing is there that is to be saved."""
        if not all(map(self.selection.enters, [*tree.folders_above(path), path])):
            return None
        status = self.folder.status(path)
        if status is None or not self._can_hold(path, status):
            return None
        return status if self.selection.keeps(path, status) or self.index.get(path) else None

    def _can_hold(self, path: str, status: os.stat_result) -> bool:
        if not self.folder.is_local and _DELETED.search(f"/{path}"):
            return False
        try:
            path_in_volume(tree.join(self.prefix, path))
            if stat.S_IFMT(status.st_mode) in _STORABLE:
                return True
        except InputError:
            pass
        if len(self.left_out) < _MOST_LEFT_OUT:
            self.left_out.add(path)
        return False

    def differences(
        self, top: str = "", on_folder: Callable[[str, int], object] = lambda path, descriptor: None
    ) -> Iterator[list[str]]:
        """The paths below `top` that differ from the index, in short steps, some of them empty."""
        folders = [top] if is_text(top) else []
        while folders:
            folder = folders.pop()
            try:
                with self.folder.opened(folder) as descriptor:
                    on_folder(folder, descriptor)
                    yield from self._differences_in(folder, descriptor, folders)
            except OSError as error:
                if error.errno not in ABSENT:
                    self.problems[folder] = error
            if self.give_up.is_set():
                raise Abandoned

    def _differences_in(
        self, folder: str, descriptor: int, inner: list[str]
    ) -> Iterator[list[str]]:
        prefix, signature, seen = f"{folder}/" if folder else "", self.folder.signature, 0
        with os.scandir(descriptor) as listing:
            while batch := list(islice(listing, _NAMES_AT_ONCE)):
                known = self.index.signatures_in(
                    folder, [one.name for one in batch if is_text(one.name)]
                )
                seen, changed = seen + len(known), []
                for one in batch:
                    path = prefix + one.name
                    try:
                        status = one.stat(follow_symlinks=False)
                    except FileNotFoundError:
                        changed.append(path)
                        continue
                    is_folder = stat.S_ISDIR(status.st_mode)
                    if known.get(one.name) == signature(status) and not is_folder:
                        continue
                    is_in = self.selection.enters(path) and self._can_hold(path, status)
                    if is_in and is_folder:
                        inner.append(path)
                    if one.name in known:
                        if not is_in or known[one.name] != signature(status):
                            changed.append(path)
                    elif is_in and self.selection.keeps(path, status):
                        changed.append(path)
                yield changed
        if seen != self.index.count_in(folder):
            names = self.index.names_in(folder)
            while some := list(islice(names, _NAMES_AT_ONCE)):
                yield [prefix + name for name in some if not _exists(name, descriptor)]

    def keep_both(self, path: str, draft: str | None = None) -> None:
        """Make way for another writer's version. Ours is at the path, or else is the draft."""
        copy = self.free_name(path, "conflict")
        with self.folder.parent_of(path) as (folder, name):
            source = None if draft else folder
            os.rename(draft or name, copy.rpartition("/")[2], src_dir_fd=source, dst_dir_fd=folder)
        if not draft:
            self.index.forget(path)
        self._conflicts[path] = copy
        self.set_aside.append(copy)

    def free_name(self, path: str, word: str) -> str:
        """Such as `results.conflict-LABEL.csv`."""
        folder, _, name = path.rpartition("/")
        stem, suffix = os.path.splitext(name)
        stem, suffix = (
            part.encode()[:most].decode(errors="ignore")
            for part, most in ((stem, 150), (suffix, 30))
        )
        numbers = (f"-{number}" if number > 1 else "" for number in count(1))
        paths = (tree.join(folder, f"{stem}.{word}-{self.label}{n}{suffix}") for n in numbers)
        return next(one for one in paths if not (self.folder.status(one) or self.index.get(one)))

    def report_conflicts(self) -> None:
        found, self._conflicts = self._conflicts, {}
        if found:
            some = dict(islice(found.items(), MOST_CONFLICTS))
            body = Conflicts(kept_as=some, count=len(found)).model_dump()
            post = partial(self.server.read, "POST", f"{self.route}/conflicts", json=body)
            transfers.retry(post, self.give_up)


def is_text(name: str) -> bool:
    return name.isascii() or name == os.fsencode(name).decode(errors="replace")


def _exists(name: str, folder: int) -> bool:
    try:
        os.stat(name, dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        return False
    return True
