"""Saves a folder's changes in its volume."""

import os
import stat
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from gardu.client.mover import Upload, batches
from gardu.errors import ApiError, GarduError
from gardu.files import tree
from gardu.files.chunks import CHUNK_BYTES
from gardu.messages import Message
from gardu.models import Entry
from gardu.protocol.agent import MirrorChanged
from gardu_agent.storage.mirror import reading
from gardu_agent.storage.mirror.index import Saved, lane_of
from gardu_agent.storage.mirror.mirror import Mirror, is_text
from gardu_agent.storage.mirror.safe_folder import ABSENT

Found = tuple[str, int]  # A path and its size.
LIMIT_STATUSES = 403, 413
_FILES_AT_ONCE = 2000
_LOOK_AGAIN_SECONDS = 1
_CLOCK_TICK_SECONDS = 0.02  # Two writes this close may leave a file with the same time.
# An open file is saved this soon, and then at intervals. Each save reads all of it and sends its
# last chunk, so the interval grows with both.
_FIRST_SAVE_SECONDS, _SHORTEST_INTERVAL_SECONDS = 1, 5
_READ_BYTES_PER_SECOND, _RESENT_BYTES_PER_SECOND = 20 * 10**6, 250_000
_COMMIT_TRIES = 3
_NOTICE_SECONDS = 1  # In which the agent learns that a job has been killed.


class _Change(NamedTuple):
    path: str
    upload: Upload  # Its own path is another if it is kept beside the earlier version.
    status: os.stat_result
    earlier: Saved | None
    is_open: bool = False
    sha256: str | None = None
    may_be_cut_short: bool = False  # If it turns out that the job has just been killed.

    @property
    def is_partial(self) -> bool:
        return self.is_open and (self.earlier is None or self.earlier.is_partial)

    @property
    def is_news(self) -> bool:
        """Or else only its signature has changed."""
        return self.earlier is None or _facts(self.earlier.entry) != _facts(self.upload.entry)


def _facts(entry: Entry) -> tuple[object, ...]:
    return entry.path, tree.content_id(entry), entry.mode, entry.modified_ns


class Pusher:
    def __init__(
        self, mirror: Mirror, *, killed_at: float | None = None, is_live: bool = False
    ) -> None:
        """`killed_at` is when the job was killed, if it was, or 0 if nobody knows when."""
        self._mirror, self._folder, self._index = mirror, mirror.folder, mirror.index
        self._killed_at = killed_at
        # A shared folder stays as a kill leaves it, and is saved so.
        self._fears_kill = is_live and not mirror.is_shared
        self.open_paths: dict[str, float] = {}  # When each is next to be saved.
        self.again: dict[str, float] = {}  # When each of these is to be looked at again.
        self.kept_beside: dict[str, str] = {}
        self.written = self.removed = 0
        self._refusal: tuple[float, Exception] | None = None  # No file of this size fits now.

    def sort(self, paths: Iterable[str]) -> tuple[list[Found], list[str]]:
        """Those that are there, and those that have gone."""
        found, gone = [], []
        for path in paths:
            try:
                status = self._mirror.look(path)
            except OSError as error:
                self._mirror.problems[path] = error
                continue
            if status:
                found.append((path, status.st_size if stat.S_ISREG(status.st_mode) else 0))
            elif is_text(path):
                gone.append(path)
        return found, gone

    def try_refused_again(self) -> None:
        self._refusal = None

    def save(self, found: Iterable[Found], *, is_urgent: bool = False) -> None:
        """If it `is_urgent`, an open file is saved now, as far as it may be."""
        for batch in batches(sorted(found, key=lambda pair: (pair[1], pair[0])), _weight):
            self._mirror.persist(partial(self._save_batch, batch, is_urgent))
        self._mirror.report_conflicts()

    def _save_batch(self, batch: Sequence[Found], is_urgent: bool) -> None:
        with self._index.lock(f"push-{lane_of(batch[-1][1])}"), ExitStack() as files:
            folders = {folder for path, _ in batch for folder in tree.folders_above(path)}
            paths = dict.fromkeys(sorted(folders), 0) | dict(batch)
            read = (self._try_to_read(*pair, files, is_urgent) for pair in paths.items())
            changes = [change for change in read if change]
            if any(change.may_be_cut_short for change in changes):
                self._mirror.give_up.wait(_NOTICE_SECONDS)
                self._mirror.advance(0)
            self._commit_what_fits(changes)

    def _try_to_read(
        self, path: str, size_bytes: int, files: ExitStack, is_urgent: bool
    ) -> _Change | None:
        self._mirror.problems.pop(path, None)
        try:
            if self._refusal and size_bytes >= self._refusal[0]:
                self._mirror.problems[path] = self._refusal[1]
                return None
            return self._read(path, files, is_urgent)
        except OSError as error:
            if error.errno in ABSENT or isinstance(error, BlockingIOError):
                self._look_again(path)
            else:
                self._mirror.problems[path] = error
            return None

    def _read(self, path: str, files: ExitStack, is_urgent: bool) -> _Change | None:
        status, earlier = self._mirror.look(path), self._index.get(path)
        if status is None:
            if earlier:
                self._look_again(path)
            return None
        if (
            earlier
            and not earlier.is_partial
            and earlier.signature == self._folder.signature(status)
        ):
            return None
        if earlier and earlier.entry.kind == tree.FOLDER and not stat.S_ISDIR(status.st_mode):
            self._remove_below(path)
        if not stat.S_ISREG(status.st_mode):
            target = self._folder.read_link(path) if stat.S_ISLNK(status.st_mode) else None
            if target and not is_text(target):
                self._mirror.left_out.add(path)
                return None
            return _Change(path, Upload(tree.entry_of(path, status, target)), status, earlier)
        with ExitStack() as opened:
            descriptor = self._folder.open(path)
            opened.callback(os.close, descriptor)
            change = self._read_file(path, descriptor, earlier, is_urgent)
            if change and not isinstance(change.upload.source, bytes):
                files.push(opened.pop_all())
            return change

    def _read_file(
        self, path: str, descriptor: int, earlier: Saved | None, is_urgent: bool
    ) -> _Change | None:
        status, signature = os.fstat(descriptor), self._folder.signature
        if not stat.S_ISREG(status.st_mode):
            raise BlockingIOError
        is_open = self._folder.is_being_written(descriptor)
        if not is_open and abs(time.time() - status.st_ctime) < _CLOCK_TICK_SECONDS:
            time.sleep(_CLOCK_TICK_SECONDS)
            is_open = self._folder.is_being_written(descriptor)
        if is_open and not self._is_due(path, status, earlier, is_urgent):
            return None
        upload = reading.read_file(path, descriptor, status, self._mirror.advance)
        sha256 = None
        if self._mirror.prefix and len(upload.entry.chunks) > 1:  # Only outputs list one.
            sha256 = reading.whole_checksum(descriptor, status.st_size, self._mirror.advance)
        if not is_open and signature(os.fstat(descriptor)) != signature(status):
            raise BlockingIOError
        has_whole = earlier is not None and not earlier.is_partial
        change = _Change(path, upload, status, earlier, is_open, sha256)
        killed_at = time.time() if self._fears_kill else self._killed_at
        may_be_torn = is_open or self._was_cut_short(path, status, killed_at)
        if not (may_be_torn and earlier and has_whole) or reading.only_appends(
            upload, earlier.entry
        ):
            return change
        if is_open:  # A half-written file never replaces a whole one.
            return None
        if self._fears_kill:
            return change._replace(may_be_cut_short=True)
        self.kept_beside[path] = self._mirror.free_name(path, "partial")
        beside = upload.entry._replace(path=self.kept_beside[path])
        return change._replace(upload=upload._replace(entry=beside))

    def _is_due(
        self, path: str, status: os.stat_result, earlier: Saved | None, is_urgent: bool
    ) -> bool:
        """For an open file."""
        self._look_again(path)
        now, size_bytes = time.monotonic(), status.st_size
        due_at = self.open_paths.setdefault(path, now + _FIRST_SAVE_SECONDS)
        if earlier and earlier.signature == self._folder.signature(status):
            return False
        if now < due_at and not is_urgent:
            return False
        self.open_paths[path] = now + max(
            _SHORTEST_INTERVAL_SECONDS,
            size_bytes / _READ_BYTES_PER_SECOND,
            size_bytes % CHUNK_BYTES / _RESENT_BYTES_PER_SECOND,
        )
        return True

    def _was_cut_short(self, path: str, status: os.stat_result, killed_at: float | None) -> bool:
        """A kill closes a file too. One that was renamed after its last write is whole."""
        if killed_at is None or status.st_ctime_ns != status.st_mtime_ns:
            return False
        return path in self.open_paths or status.st_mtime > killed_at - 2 * _LOOK_AGAIN_SECONDS

    def _look_again(self, path: str) -> None:
        self.again[path] = time.monotonic() + _LOOK_AGAIN_SECONDS

    def _commit_what_fits(self, changes: Sequence[_Change]) -> None:
        """They come smallest first, so a limit leaves the fewest behind."""
        if self._refusal:
            most_bytes, error = self._refusal
            large = {one.path for one in changes if one.upload.entry.size_bytes >= most_bytes}
            self._mirror.problems |= dict.fromkeys(large, error)
            changes = [one for one in changes if one.path not in large]
        try:
            self._commit(changes)
        except ApiError as refusal:
            if refusal.status not in (*LIMIT_STATUSES, 422):
                raise
            if len(changes) > 1:
                self._commit_what_fits(changes[: len(changes) // 2])
                self._commit_what_fits(changes[len(changes) // 2 :])
                return
            self._mirror.problems[changes[0].path] = refusal
            if refusal.status in LIMIT_STATUSES:
                self._refusal = changes[0].upload.entry.size_bytes, refusal

    def _commit(self, changes: Sequence[_Change]) -> None:
        """The chunks travel between two transactions, so that they hold up no other change."""
        for tries in range(_COMMIT_TRIES):
            if not changes:
                return
            with self._index.transaction():
                changes = list(filter(self._still_applies, changes))
                news = [change for change in changes if change.is_news]
                answer = self._send(news, []) if news else MirrorChanged(missing=[])
                if not answer.missing:
                    self._record(changes, answer)
                    self._mirror.advance(
                        0 if tries else sum(c.status.st_size for c in news if c.upload.entry.chunks)
                    )
                    return
            altered = self._mirror.mover.send([change.upload for change in news], answer.missing)
            for change in changes:
                if change.upload.entry.path in altered:
                    self._look_again(change.path)
            changes = [change for change in changes if change.upload.entry.path not in altered]
        raise GarduError(Message("files.upload_lost"))

    def _still_applies(self, change: _Change) -> bool:
        """The job, a fetch or another node may have replaced it since it was read."""
        status = self._folder.status(change.path)
        is_same = status is not None and status.st_ino == change.status.st_ino
        if status and stat.S_ISDIR(status.st_mode):  # A fetch touches it, and then sets it back.
            is_same = self._folder.signature(status) == self._folder.signature(change.status)
        if not (is_same and self._index.get(change.path) == change.earlier):
            self._look_again(change.path)
            return False
        return True

    def _send(self, changes: Sequence[_Change], removed: Sequence[Entry]) -> MirrorChanged:
        mirror, put = self._mirror, []
        for change in changes:
            path = tree.join(mirror.prefix, change.upload.entry.path)
            put.append(change.upload.as_json() | {"path": path, "sha256": change.sha256})
        known = [*removed, *(change.earlier.entry for change in changes if change.earlier)]
        state = self._index.state()
        answer = mirror.mover.change(
            MirrorChanged,
            put=put,
            remove=[tree.join(mirror.prefix, entry.path) for entry in removed],
            writer=state.writer,
            expected={e.path: tree.content_id(e) for e in known} if mirror.is_two_way else None,
        )
        if state.timeline is None:
            self._index.set_state(state._replace(timeline=answer.timeline))
        return answer

    def start_over_if_restored(self) -> None:
        """A restored database may lack files that were saved, so they all count as new again."""

        def ask() -> None:
            with self._index.transaction():
                if self._send([], []).timeline != self._index.timeline():
                    self._index.forget_everything()

        if self._index.timeline():
            self._mirror.persist(ask)

    def _record(self, changes: Sequence[_Change], answer: MirrorChanged) -> None:
        refused, conflicts = {*answer.conflicts, *answer.skipped}, set(answer.conflicts)
        for change in changes:
            entry, earlier = change.upload.entry, change.earlier
            signature = self._folder.signature(change.status)
            if not change.is_open:
                self.open_paths.pop(change.path, None)
            is_only_touched = earlier and tree.content_id(earlier.entry) == tree.content_id(entry)
            if entry.path == change.path and entry.path not in refused:
                self._index.record(Saved(entry, signature, change.is_partial))
                if change.is_news:
                    self._index.stop_expecting([change.path])
                    self.written += entry.kind != tree.FOLDER
            elif earlier and (
                entry.path != change.path or (is_only_touched and entry.kind != tree.FOLDER)
            ):
                self._index.record(earlier._replace(signature=signature))
                conflicts.discard(change.path)
        for path in sorted(conflicts):
            if self._folder.status(path):
                self._mirror.keep_both(path)

    def remove(self, paths: Iterable[str]) -> None:
        """Those that are still gone. If another writer has changed one since, it stays."""
        known = []
        for path in paths:
            self.open_paths.pop(path, None)
            self._mirror.problems.pop(path, None)
            saved = self._index.get(path)
            if saved and saved.entry.kind == tree.FOLDER and self._mirror.look(path) is None:
                self._remove_below(path)
            known += [saved.entry] if saved else []
        for start in range(0, len(known), _FILES_AT_ONCE):
            self._commit_removals(known[start : start + _FILES_AT_ONCE])

    def _remove_below(self, path: str) -> None:
        while entries := self._index.deepest_below(path, _FILES_AT_ONCE):
            if not self._commit_removals(entries):  # The job has made the folder again.
                self._mirror.set_aside.append(path)
                return

    def _commit_removals(self, entries: Sequence[Entry]) -> bool:
        """Return whether all of them were still gone."""
        return self._mirror.persist(partial(self._try_removals, entries))

    def _try_removals(self, entries: Sequence[Entry]) -> bool:
        with self._index.transaction():
            rows = [self._index.get(one.path) for one in entries if not self._mirror.look(one.path)]
            gone = [saved.entry for saved in rows if saved]
            if gone:
                self._send([], gone)
            for entry in gone:
                self._index.forget(entry.path)
                self.removed += entry.kind != tree.FOLDER
        self._mirror.advance(0)
        return len(rows) == len(entries)


def _weight(found: Found) -> float:
    return 1 / _FILES_AT_ONCE + found[1] / (2 * CHUNK_BYTES)
