"""Keeps a mirror in step while its job runs."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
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
from gardu_agent.storage.mirror.safe_folder import QUIET_SECONDS
from gardu_agent.storage.mirror.watcher import Watcher

log = structlog.get_logger()

_ROUND_SECONDS = 1
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 2, 30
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
        self.pusher = Pusher(mirror, is_live=True)
        self._lanes = {name: ThreadPoolExecutor(1) for name in ("watch", "push", SMALL, LARGE)}
        self._wake = threading.Event()
        self._scans: deque[Iterator[list[str]]] = deque()
        self._scan_at = self._retry_at = 0.0
        self._retry_seconds, self._failed_at = _FIRST_RETRY_SECONDS, 0.0
        self._has_dropped_work = False  # An error has made it forget paths that are to be saved.
        self._gone: dict[str, float] = {}  # Since when.
        self._queued: set[str] = set()  # Large files that wait for their lane.
        self._version = self._flush_number = 0  # As the server has them.
        self._pulled_version: int | None = None
        self._pulls: dict[str, Future[None]] = {}  # The last one of each lane.
        self._flushing_number = self._flushed_number = 0
        self._flush_at = 0.0  # By then, every file that was closed before the flush counts as such.
        self._last_folder_number: int | None = None
        self._lanes["watch"].submit(self._run)

    def follow(self, version: int, flush_number: int) -> None:
        """A new version can wait for the next round, since each round may make another."""
        self._version = version
        if flush_number != self._flush_number:
            self._flush_number = flush_number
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
                self._saving(partial(self._round, watcher))
                if self._has_dropped_work or not self._scans:
                    self._wake.wait(_ROUND_SECONDS)
                    self._wake.clear()
            self._scans.clear()

    def _saving(self, work: Callable[[], None]) -> None:
        if not self._guarded(work):
            self._has_dropped_work = True
            self._retry_later()

    def _fetching(self, work: Callable[[], None]) -> None:
        if not self._guarded(work):
            self._retry_later()

    def _guarded(self, work: Callable[[], None]) -> bool:
        """Return False after an error, which ends no thread."""
        try:
            if not self._mirror.give_up.is_set():
                work()
        except Abandoned:
            pass
        except Exception as error:
            if not isinstance(error, GarduError | OSError):
                log.exception("a folder could not be kept in step", route=self._mirror.route)
            self._on_problem("", error)
            return False
        return True

    def _retry_later(self) -> None:
        """Everything is then looked at again. That is soon at first, since most errors pass."""
        if not self._retry_at:
            now = time.monotonic()
            if now - self._failed_at > 10 * _LONGEST_RETRY_SECONDS:
                self._retry_seconds = _FIRST_RETRY_SECONDS
            self._failed_at, self._retry_at = now, now + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)

    def _round(self, watcher: Watcher) -> None:
        flush_number, began = self._flush_number, time.monotonic()
        is_flushing = flush_number != self._flushed_number
        if flush_number != self._flushing_number:
            self._flushing_number = flush_number
            self._begin_flush(watcher)
        if self._retry_at and began >= self._retry_at:
            self._retry_at, self._scan_at, self._pulled_version = 0, 0, None
            self._has_dropped_work = False
            self.pusher.try_refused_again()
        if self._mirror.is_two_way and self._pulled_version != self._version:
            self._pulled_version = self._version
            self._in_pull_lane(SMALL, self._pull)
        self._save(self._touched(watcher) | self._due(is_flushing), is_flushing)
        if time.monotonic() >= self._scan_at:
            self._scan_at = float("inf")
            self._scans.append(self._scan_everything(watcher))
        self._go_on_scanning(is_flushing)
        if not (self._scans or self._mirror.set_aside or self._has_dropped_work):
            # By when the round began. If it has taken long, there are events yet to be read.
            if is_flushing and began >= self._flush_at:
                self._end_flush(flush_number)
            else:
                self._remove(began - _REMOVAL_DELAY_SECONDS - self._closing_seconds)
        for path, error in list(self._mirror.problems.items()):
            self._mirror.problems.pop(path, None)
            self._on_problem(path, error)
            self._retry_later()

    @property
    def _closing_seconds(self) -> float:
        """How long it takes to know that a file is closed."""
        return 0 if self._mirror.folder.is_local else QUIET_SECONDS

    def _begin_flush(self, watcher: Watcher) -> None:
        if self._closing_seconds:
            self._flush_at = time.monotonic() + self._closing_seconds
        if self._retry_at:
            self._retry_at = -1  # At once.
        elif not (self._watches and watcher.is_complete and self._mirror.folder.is_local):
            self._scans.append(self._scan_everything(watcher))

    def _end_flush(self, flush_number: int) -> None:
        """In the lane of large files, so that it comes after them."""
        self._flushed_number = flush_number
        self._remove(float("inf"))
        self._after_saves(
            partial(self._mirror.report_writer, WriterState(flush_number=flush_number))
        )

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
            for path in known:  # One that was made anew under the same name needs a new watch.
                with suppress(OSError), self._mirror.folder.opened(path) as descriptor:
                    if watcher.add(path, descriptor):
                        new_folders.add(path)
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
            self._gone.pop(one[0], None)
            if lane_of(one[1]) == LARGE and one[0] not in self._queued:
                self._queued.add(one[0])
                self._in_push_lane(partial(self._save_large, one, is_urgent))
        self.pusher.save((one for one in found if lane_of(one[1]) == SMALL), is_urgent=is_urgent)

    def _save_large(self, found: Found, is_urgent: bool) -> None:
        self._queued.discard(found[0])
        self.pusher.save([found], is_urgent=is_urgent)

    def _remove(self, latest: float) -> None:
        """Those that had gone by then."""
        if due := [path for path, since in self._gone.items() if since <= latest]:
            self._gone = {path: since for path, since in self._gone.items() if since > latest}
            self._after_saves(partial(self.pusher.remove, due))

    def _after_saves(self, work: Callable[[], None]) -> None:
        """Only if all of them succeed. If not, the retry comes back to it."""

        def unless_failed() -> None:
            if self._has_dropped_work:
                self._flushed_number = 0
            else:
                work()

        self._in_push_lane(unless_failed)

    def _in_push_lane(self, work: Callable[[], None]) -> None:
        self._lanes["push"].submit(self._saving, work)

    def _in_pull_lane(self, lane: str, work: Callable[[], None]) -> None:
        """One that has yet to begin is enough."""
        last = self._pulls.get(lane)
        if last is None or last.running() or last.done():
            self._pulls[lane] = self._lanes[lane].submit(self._fetching, work)

    def _pull(self) -> None:
        pull.list_changes(self._mirror)
        pull.apply(self._mirror, SMALL)
        self._in_pull_lane(LARGE, partial(pull.apply, self._mirror, LARGE))
