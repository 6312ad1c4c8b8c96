"""Brings a volume's changes into its folder. Nothing that the job has written is overwritten."""

import errno
import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from gardu.client.mover import Place, batches
from gardu.files import tree
from gardu.files.archive import safe_relative_path
from gardu.files.chunks import SMALL_BYTES
from gardu.models import Entry
from gardu.protocol.agent import MirrorManifest
from gardu_agent.storage import file_tree
from gardu_agent.storage.mirror import reading
from gardu_agent.storage.mirror.index import LARGE, REMOVALS, SMALL, Saved
from gardu_agent.storage.mirror.mirror import Mirror
from gardu_agent.storage.mirror.safe_folder import ABSENT, AS_FILE, apply_attributes

_FILES_AT_ONCE, _BYTES_AT_ONCE = 2000, 256 * 2**20
_PAUSE_SECONDS = 0.2
_Incoming = tuple[str, Entry | None]


def catch_up(mirror: Mirror) -> None:
    list_changes(mirror)
    for lane in SMALL, LARGE:
        apply(mirror, lane)


def list_changes(mirror: Mirror) -> None:
    """A one-way mirror gets the version that its gang starts from."""
    mirror.persist(partial(_list_changes, mirror))


def _list_changes(mirror: Mirror) -> None:
    index = mirror.index
    with index.transaction():
        state = index.state()
        asked = {"path": mirror.prefix or mirror.within, "writer": state.writer}
        since = state.version if mirror.is_two_way else None
        for number, page in enumerate(mirror.mover.pages(MirrorManifest, since=since, **asked)):
            if state.timeline not in (None, page.timeline):
                break
            if page.is_whole and number == 0:
                index.expect_removal_of_all(mirror.within)
            _note(mirror, page)
            mirror.advance(0)
        else:
            index.set_state(state._replace(timeline=page.timeline, version=page.version))
            return
        # The database has been restored, and may lack files that were saved. They are all new now.
        index.forget_everything()
    mirror.set_aside.append("")
    _list_changes(mirror)


def _note(mirror: Mirror, page: MirrorManifest) -> None:
    index, own = mirror.index, set(page.own)
    for path in page.removed:
        index.expect(safe_relative_path(path), None)
    for entry in page.entries:
        path = safe_relative_path(entry.path.removeprefix(mirror.prefix).lstrip("/"))
        entry = entry._replace(path=path, stamp=None, attempt=None)
        if not path or (mirror.prefix and "/" not in path):  # Those are the agent's own folders.
            continue
        saved = index.get(path)
        if saved and saved.entry == entry:
            index.stop_expecting([path])
        elif path in own and entry.kind != tree.FOLDER:  # Saved just before a crash.
            index.record(Saved(entry, ""))
            index.stop_expecting([path])
            mirror.set_aside.append(path)
        else:
            index.expect(path, entry)


def apply(mirror: Mirror, lane: str) -> None:
    """Until nothing more is incoming in that lane."""
    mirror.persist(partial(_apply, mirror, lane))
    mirror.report_conflicts()


def _apply(mirror: Mirror, lane: str) -> None:
    index, drafts = mirror.index, Path(mirror.drafts or "", lane)
    if not (index.incoming(REMOVALS, 1) or index.incoming(lane, 1)):
        return
    with index.lock(f"pull-{lane}"):
        drafts.parent.mkdir(mode=0o700, exist_ok=True)
        drafts.mkdir(mode=0o700, exist_ok=True)
        while incoming := index.incoming(REMOVALS, _FILES_AT_ONCE) or index.incoming(
            lane, _FILES_AT_ONCE
        ):
            _Batch(mirror, drafts, next(batches(incoming, _weight))).apply()
        file_tree.remove(drafts)


def _weight(incoming: _Incoming) -> float:
    return (incoming[1].size_bytes if incoming[1] else 0) / _BYTES_AT_ONCE


class _Batch:
    def __init__(self, mirror: Mirror, drafts: Path, incoming: Sequence[_Incoming]) -> None:
        self._mirror, self._folder, self._index = mirror, mirror.folder, mirror.index
        self._drafts, self._incoming = str(drafts), incoming
        self._made_folders = {""}

    def apply(self) -> None:
        """The files are on the disk before the index says so, or a power cut could empty them."""
        self._make_drafts()
        with self._index.transaction():
            done = [pair for pair in self._incoming if self._index.is_expected(*pair)]
            done = [pair for pair in done if self._try_to_install(*pair)]
            self._restore_times({*(p for p, _ in done), *(p.rpartition("/")[0] for p, _ in done)})
            if self._mirror.is_two_way:
                file_tree.make_durable(self._folder.root)
            self._index.stop_expecting(path for path, _ in done)
        if not done:  # NFS may go on hiding a new name for a while.
            self._mirror.give_up.wait(_PAUSE_SECONDS)
        self._mirror.advance(0)

    def _draft_of(self, path: str, entry: Entry | None) -> str:
        """The same after an interruption, so that a large file goes on where it was."""
        name = repr((path, entry and tree.content_id(entry)))
        return f"{self._drafts}/{hashlib.sha256(name.encode()).hexdigest()}"

    def _make_drafts(self) -> None:
        entries = [e for path, e in self._incoming if e and self._needs_draft(path, e)]
        size_bytes = sum(entry.size_bytes for entry in entries)
        if size_bytes > max(0, shutil.disk_usage(self._drafts).free - self._mirror.reserved_bytes):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with ExitStack() as spares:
            files = []
            for entry in entries:
                draft = self._draft_of(entry.path, entry)
                with suppress(FileNotFoundError):
                    left = os.lstat(draft)  # After a crash, it may be the job's file too.
                    is_own = stat.S_ISREG(left.st_mode) and left.st_nlink == 1
                    if entry.size_bytes <= SMALL_BYTES or not is_own:
                        os.unlink(draft)
                if entry.kind == "link":
                    os.symlink(entry.target or "", draft)
                else:
                    files.append((entry, draft, self._spare_for(entry, spares)))
            self._mirror.mover.fill(files)
        for entry in entries:
            apply_attributes(self._draft_of(entry.path, entry), entry, self._folder.owner)
        if entries and self._mirror.is_two_way:
            file_tree.make_durable(self._folder.root)

    def _needs_draft(self, path: str, entry: Entry) -> bool:
        saved = self._index.get(path)
        is_known = saved is not None and tree.content_id(saved.entry) == tree.content_id(entry)
        return entry.kind != tree.FOLDER and not is_known

    def _spare_for(self, entry: Entry, spares: ExitStack) -> Place | None:
        """The file's earlier version, which may share most of its chunks."""
        if len(entry.chunks) > 1:
            with suppress(OSError):
                descriptor = self._folder.open(entry.path)
                spares.callback(os.close, descriptor)
                if stat.S_ISREG(os.fstat(descriptor).st_mode):
                    return reading.path_of(descriptor)
        return None

    def _try_to_install(self, path: str, entry: Entry | None) -> bool:
        """False if the job changed the path just then. It stays incoming, for the next batch."""
        try:
            if entry is None:
                self._remove(path)
            else:
                self._install(entry)
        except OSError as error:
            if error.errno not in (*ABSENT, errno.EEXIST):
                raise
            self._made_folders = {""}
            return False
        return True

    def _install(self, entry: Entry) -> None:
        path, saved, status = (
            entry.path,
            self._index.get(entry.path),
            self._folder.status(entry.path),
        )
        is_folder = status is not None and stat.S_ISDIR(status.st_mode)
        if saved and tree.content_id(saved.entry) == tree.content_id(entry):
            if not (status and self._folder.signature(status) == saved.signature):
                self._index.record(saved._replace(entry=entry))  # The job's own change stands.
                return
            self._set_attributes(entry)
        elif entry.kind == tree.FOLDER:
            self._make_folder(path)
            self._set_attributes(entry)
        elif status and not is_folder and self._content_id(path, status) == tree.content_id(entry):
            self._index.record(Saved(entry, self._folder.signature(status)))
            return
        else:
            self._make_folder(path.rpartition("/")[0])
            self._put_in_place(entry, saved, status)
            return
        self._record(entry)

    def _put_in_place(
        self, entry: Entry, saved: Saved | None, status: os.stat_result | None
    ) -> None:
        path, draft = entry.path, self._draft_of(entry.path, entry)
        made = os.lstat(draft)
        if status and stat.S_ISDIR(status.st_mode):
            if not self._remove_if_empty(path):
                self._mirror.keep_both(path)
            self._folder.add(path, draft)
        elif status and self._mirror.is_two_way and self._is_jobs(path, status, saved):
            self._mirror.keep_both(path)
            self._folder.add(path, draft)
        elif status:
            self._folder.swap(path, draft)
            if self._mirror.is_two_way and self._has_changed(draft, status):
                self._mirror.keep_both(path, draft)
            else:
                os.unlink(draft)
        else:
            self._folder.add(path, draft)
        now = self._folder.status(path)
        is_untouched = now is not None and _identity(now) == _identity(made)
        self._index.record(
            Saved(entry, self._folder.signature(now) if now and is_untouched else "")
        )

    def _remove(self, path: str) -> None:
        saved, status = self._index.get(path), self._folder.status(path)
        if saved is None:
            return
        is_kept = False
        if status and stat.S_ISDIR(status.st_mode):
            is_kept = saved.entry.kind != tree.FOLDER or not self._remove_if_empty(path)
        elif status:
            is_kept = self._is_jobs(path, status, saved) or not self._remove_file(path, status)
        self._index.forget(path)
        if is_kept:
            self._mirror.set_aside.append(path)

    def _remove_file(self, path: str, status: os.stat_result) -> bool:
        draft = self._draft_of(path, None)
        with self._folder.parent_of(path) as (folder, name):
            if status.st_nlink > 1:  # The cache's. To rename it, an overlay would first copy it.
                os.unlink(name, dir_fd=folder)
                return True
            os.rename(name, draft, src_dir_fd=folder)
        if not self._has_changed(draft, status):
            os.unlink(draft)
            return True
        self._mirror.keep_both(path, draft)
        return False

    def _has_changed(self, draft: str, status: os.stat_result) -> bool:
        """Whether the job wrote or opened it between the look at it and its becoming a draft."""
        with suppress(OSError):  # It is no longer a file, which its mode shows.
            if self._is_open(status, partial(os.open, draft, AS_FILE)):
                return True
        return _identity(os.lstat(draft)) != _identity(status)

    def _remove_if_empty(self, path: str) -> bool:
        with self._folder.parent_of(path) as (folder, name):
            try:
                os.rmdir(name, dir_fd=folder)
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:
                    raise
                return False
        return True

    def _is_jobs(self, path: str, status: os.stat_result, saved: Saved | None) -> bool:
        """Whether it holds a write that is not saved, or is open for the next one."""
        if saved is None or self._is_open(status, partial(self._folder.open, path)):
            return True
        if saved.signature == self._folder.signature(status):
            return False
        return self._content_id(path, status, saved.entry) != tree.content_id(saved.entry)

    def _is_open(self, status: os.stat_result, open_it: Callable[[], int]) -> bool:
        """False unless the kernel says so."""
        if not stat.S_ISREG(status.st_mode):
            return False
        descriptor = open_it()
        try:
            return bool(self._folder.has_writer(descriptor))
        finally:
            os.close(descriptor)

    def _content_id(
        self, path: str, status: os.stat_result, like: Entry | None = None
    ) -> str | None:
        """None if it surely differs from that entry, which by default is the incoming one."""
        like = like or next(entry for its_path, entry in self._incoming if its_path == path)
        if stat.S_ISLNK(status.st_mode):
            return tree.content_id(tree.entry_of(path, status, self._folder.read_link(path)))
        if not (like and stat.S_ISREG(status.st_mode) and status.st_size == like.size_bytes):
            return None
        descriptor = self._folder.open(path)
        try:
            return tree.content_id(
                reading.read_file(path, descriptor, status, self._mirror.advance).entry
            )
        finally:
            os.close(descriptor)

    def _make_folder(self, path: str) -> None:
        """With those above it."""
        for step in [*tree.folders_above(path), path]:
            if step in self._made_folders:
                continue
            status = self._folder.status(step)
            if status and not stat.S_ISDIR(status.st_mode):
                if self._is_jobs(step, status, self._index.get(step)):
                    self._mirror.keep_both(step)
                else:
                    self._remove_file(step, status)
                status = None
            if status is None:
                with self._folder.parent_of(step) as (folder, name):
                    os.mkdir(name, 0o755, dir_fd=folder)
                    if self._folder.owner:
                        os.chown(name, *self._folder.owner, dir_fd=folder, follow_symlinks=False)
            self._made_folders.add(step)

    def _set_attributes(self, entry: Entry) -> None:
        if entry.kind != "link":
            descriptor = self._folder.open(entry.path)
            try:
                apply_attributes(descriptor, entry, None)
            finally:
                os.close(descriptor)

    def _record(self, entry: Entry) -> None:
        if status := self._folder.status(entry.path):
            self._index.record(Saved(entry, self._folder.signature(status)))

    def _restore_times(self, paths: set[str]) -> None:
        """Filling a folder changes its time, which would then pass for the job's change."""
        for saved in map(self._index.get, paths):
            if saved and saved.entry.kind == tree.FOLDER:
                with suppress(OSError), self._folder.opened(saved.entry.path) as descriptor:
                    os.utime(descriptor, ns=(saved.entry.modified_ns, saved.entry.modified_ns))


def _identity(status: os.stat_result) -> tuple[int, ...]:
    """Without the inode's time, which a rename changes, or its number, which an overlay does."""
    return status.st_size, status.st_mtime_ns, status.st_mode
