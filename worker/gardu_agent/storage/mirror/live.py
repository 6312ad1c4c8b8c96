"""Keeps a mirror in step while its job runs."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import structlog

from gardu.errors import GarduError
from gardu.files import tree
from gardu.protocol.agent import WriterState
from gardu_agent.errors import Abandoned
from gardu_agent.storage.mirror import pull
from gardu_agent.storage.mirror.index import LARGE, SMALL, lane_of
from gardu_agent.storage.mirror.mirror import Mirror
from gardu_agent.storage.mirror.push import Found, Pusher
from gardu_agent.storage.mirror.watcher import Watcher

log = structlog.get_logger()

_ROUND_SECONDS = 1
_RETRY_SECONDS = 30
# A removal waits for the files that were written before it, which may be its new name.
_REMOVAL_DELAY_SECONDS = 3
# After a scan of everything: the least rest, and the rest for each second that the scan took.
_REST_IF_WATCHED, _REST_IF_UNWATCHED = (60, 100), (3, 3)


class Live:
    def __init__(
        self, mirror: Mirror, on_problem: Callable[[str, Exception], None], *, watches: bool = True
    ) -> None:
        """`on_problem` gets a path that is not saved, or "" if it is not about one."""
        self._mirror, self._on_problem, self._watches = mirror, on_problem, watches
        self.pusher = Pusher(mirror)
        self._lanes = {name: ThreadPoolExecutor(1) for name in ("watch", "push", SMALL, LARGE)}
        self._wake = threading.Event()
        self._scans: deque[Iterator[list[str]]] = deque()
        self._scan_at = self._retry_at = 0.0
        self._gone: dict[str, float] = {}  # Since when.
        self._queued: set[str] = set()  # Large files that wait for their lane.
        self._version = self._flush_number = 0  # As the server has them.
        self._pulled_version: int | None = None
        self._flushing_number = self._flushed_number = 0
        self._last_folder_number: int | None = None
        self._lanes["watch"].submit(self._run)

    def follow(self, version: int, flush_number: int) -> None:
        if (version, flush_number) != (self._version, self._flush_number):
            self._version, self._flush_number = version, flush_number
            self._wake.set()

    def abandon(self) -> None:
        self._mirror.give_up.set()
        self._wake.set()

    def stop(self) -> None:
        """It waits for the threads. What they have left unsaved is for `flush`."""
        self.abandon()
        for lane in self._lanes.values():  # Each one feeds only those after it.
            lane.shutdown()
        self._mirror.close()

    def _run(self) -> None:
        with closing(Watcher()) as watcher:
            while not self._mirror.give_up.is_set():
                self._guarded(partial(self._round, watcher))
                if not self._scans:
                    self._wake.wait(_ROUND_SECONDS)
                    self._wake.clear()
            self._scans.clear()

    def _guarded(self, work: Callable[[], None]) -> None:
        """After an error everything is looked at again, a little later."""
        try:
            if not self._mirror.give_up.is_set():
                work()
        except Abandoned:
            pass
        except Exception as error:
            if not isinstance(error, GarduError | OSError):
                log.exception("a folder could not be kept in step", route=self._mirror.route)
            self._on_problem("", error)
            self._retry_at = self._retry_at or time.monotonic() + _RETRY_SECONDS

    def _round(self, watcher: Watcher) -> None:
        flush_number, now = self._flush_number, time.monotonic()
        is_flushing = flush_number != self._flushed_number
        sees_all = self._watches and watcher.is_complete and self._mirror.folder.is_local
        if is_flushing and flush_number != self._flushing_number and not sees_all:
            self._scans.append(self._scan_everything(watcher))
        self._flushing_number = flush_number
        if self._retry_at and now >= self._retry_at:
            self._retry_at, self._scan_at, self._pulled_version = 0, 0, None
            self.pusher.try_refused_again()
        if self._mirror.is_two_way and self._pulled_version != self._version:
            self._pulled_version = self._version
            self._lanes[SMALL].submit(self._guarded, self._pull)
        self._save(self._touched(watcher) | self._due(is_flushing), is_flushing)
        if time.monotonic() >= self._scan_at:
            self._scan_at = float("inf")
            self._scans.append(self._scan_everything(watcher))
        self._go_on_scanning(is_flushing)
        if not self._scans:
            self._remove(is_flushing)
            if is_flushing:  # In the lane of large files, so that it comes after them.
                self._flushed_number = flush_number
                state = WriterState(flush_number=flush_number)
                self._in_push_lane(partial(self._mirror.report_writer, state))
        for path, error in list(self._mirror.problems.items()):
            self._mirror.problems.pop(path, None)
            self._on_problem(path, error)
            self._retry_at = self._retry_at or time.monotonic() + _RETRY_SECONDS

    def _touched(self, watcher: Watcher) -> set[str]:
        paths, new_folders, has_missed_some = watcher.read()
        if has_missed_some:
            self._scans.append(self._scan(watcher, ""))
        while self._mirror.set_aside:
            path = self._mirror.set_aside.pop()
            paths.add(path)
            new_folders.add(path)
        if self._watches and not self._mirror.folder.is_local:  # Other nodes make folders too.
            known, self._last_folder_number = self._mirror.index.folders_after(
                self._last_folder_number
            )
            new_folders.update(path for path in known if not watcher.has(path))
        for path in new_folders:
            above = tree.folders_above(path)
            is_selected = not path or all(map(self._mirror.selection.enters, [*above, path]))
            if is_selected and new_folders.isdisjoint(above):
                self._scans.appendleft(self._scan(watcher, path))
        return paths - {""}

    def _scan(self, watcher: Watcher, top: str) -> Iterator[list[str]]:
        if self._watches:
            return self._mirror.differences(top, watcher.add)
        return self._mirror.differences(top)

    def _scan_everything(self, watcher: Watcher) -> Iterator[list[str]]:
        """For what no event tells of: writes through a memory map, or by a node that is lost."""
        began = time.monotonic()
        try:
            yield from self._scan(watcher, "")
        finally:
            is_watched = self._watches and watcher.is_complete
            least_seconds, times = _REST_IF_WATCHED if is_watched else _REST_IF_UNWATCHED
            now = time.monotonic()
            self._scan_at = now + max(least_seconds, min(now - began, 36) * times)

    def _go_on_scanning(self, is_urgent: bool) -> None:
        paths: list[str] = []
        until = time.monotonic() + _ROUND_SECONDS / 2
        while self._scans and time.monotonic() < until and len(paths) < 4000:
            if (step := next(self._scans[0], None)) is None:
                self._scans.popleft()
            paths += step or ()
        self._save(paths, is_urgent)

    def _due(self, is_urgent: bool) -> set[str]:
        again, now = self.pusher.again, time.monotonic()
        due = {path for path, at in list(again.items()) if is_urgent or at <= now}
        for path in due:
            del again[path]
        return due

    def _save(self, paths: Iterable[str], is_urgent: bool) -> None:
        found, gone = self.pusher.sort(paths)
        self._gone = dict.fromkeys(gone, time.monotonic()) | self._gone
        for one in found:
            if lane_of(one[1]) == LARGE and one[0] not in self._queued:
                self._queued.add(one[0])
                self._in_push_lane(partial(self._save_large, one, is_urgent))
        self.pusher.save((one for one in found if lane_of(one[1]) == SMALL), is_urgent=is_urgent)

    def _save_large(self, found: Found, is_urgent: bool) -> None:
        self._queued.discard(found[0])
        self.pusher.save([found], is_urgent=is_urgent)

    def _remove(self, is_urgent: bool) -> None:
        latest = time.monotonic() - (0 if is_urgent else _REMOVAL_DELAY_SECONDS)
        if due := [path for path, since in self._gone.items() if since <= latest]:
            self._gone = {path: since for path, since in self._gone.items() if since > latest}
            self._in_push_lane(partial(self.pusher.remove, due))

    def _in_push_lane(self, work: Callable[[], None]) -> None:
        self._lanes["push"].submit(self._guarded, work)

    def _pull(self) -> None:
        pull.list_changes(self._mirror)
        pull.apply(self._mirror, SMALL)
        self._lanes[LARGE].submit(self._guarded, partial(pull.apply, self._mirror, LARGE))
