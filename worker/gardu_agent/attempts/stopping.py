"""Stops an attempt: when the server orders it, and when one of torchrun's ranks has failed."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from gardu_agent.attempts.failures import stacks
from gardu_agent.attempts.failures.crash_log import OWN_SIGNAL_REMARK, signalled_after_a_failure
from gardu_agent.context import AttemptContext
from gardu_agent.storage.file_tree import read_from
from gardu_agent.supervisor.process_tree import inner_pid

_RANK_GRACE_SECONDS = 3
_REPORT_SECONDS = 4
_WINDOW_BYTES = 64 * 1024
_OVERLAP_BYTES = 64  # Enough for a remark that two reads cut in half.
_PEER_DUMP_SECONDS = 1


class Stopper:
    def __init__(self, context: AttemptContext, stop: Callable[[float], None]) -> None:
        self._context, self._stop = context, stop
        self._log_file = context.workspace.log_file
        self._delayed: asyncio.Task[None] | asyncio.TimerHandle | None = None
        self._offset = self._ignored_until_offset = 0
        self._overlap = b""
        self._kill_at: dict[int, float] = {}
        self._killed: set[int] = set()
        self._report_due_at = 0.0

    def follow_assignment(self) -> None:
        """The server repeats its order, so this is called again and again."""
        job, is_stopping = self._context.assignment, self._context.stopping.is_set()
        if job.wants_stacks and not is_stopping:
            self._delayed = self._delayed or asyncio.create_task(self._log_stacks_then_stop())
        elif job.stop_grace_seconds and not is_stopping:
            self.kill_orphaned_ranks(at_once=True)
            self._delayed = self._delayed or self._stop_after_torchrun(job.stop_grace_seconds)
        elif job.stop_grace_seconds is not None:
            self._stop(job.stop_grace_seconds)

    async def _log_stacks_then_stop(self) -> None:
        supervisor, user = self._context.supervisor, self._context.node.runtime.job_user
        try:
            await supervisor.note(await stacks.describe(supervisor.processes(), user))
            # The other nodes are reading theirs, and a rank that loses its peer would move on.
            await asyncio.sleep(_PEER_DUMP_SECONDS)
        finally:
            self._stop(self._context.assignment.stop_grace_seconds or 0)

    def _stop_after_torchrun(self, grace_seconds: int) -> asyncio.TimerHandle | None:
        """SIGTERM would keep it from saying who failed. The wait comes out of the grace period."""
        wait_seconds = min(max(0, self._report_due_at - time.monotonic()), grace_seconds)
        if wait_seconds:
            loop = asyncio.get_running_loop()
            return loop.call_later(wait_seconds, self._stop, grace_seconds - wait_seconds)
        self._stop(grace_seconds)
        return None

    def kill_orphaned_ranks(self, *, at_once: bool = False) -> None:
        """After a rank fails, torchrun gives the others the job's whole grace period.

        They cannot save without that rank, so the wait would only be billed.
        """
        self._read_log()
        now = time.monotonic()
        due = {pid for pid, at in self._kill_at.items() if at_once or at <= now} - self._killed
        self._killed |= due
        # The log is the job's to write, so only its own processes are ever signalled.
        for process in self._context.supervisor.processes() if due else ():
            if inner_pid(process.pid) in due:
                self._report_due_at = now + _REPORT_SECONDS
                with suppress(psutil.Error):
                    process.kill()

    def _read_log(self) -> None:
        text = self._new_text()
        if self._offset > self._ignored_until_offset:
            for pid in signalled_after_a_failure(text):
                self._kill_at.setdefault(pid, time.monotonic() + _RANK_GRACE_SECONDS)
        if OWN_SIGNAL_REMARK in text:  # The ranks that it names next are saving.
            self._ignored_until_offset = self._offset + _WINDOW_BYTES

    def _new_text(self) -> str:
        try:
            size_bytes = self._log_file.stat().st_size
        except OSError:
            return ""
        if size_bytes <= self._offset:
            return ""
        start = max(self._offset, size_bytes - _WINDOW_BYTES)  # Of a flood, only the end.
        new = read_from(self._log_file, start, size_bytes - start)
        data = self._overlap + new if start == self._offset else new
        self._offset, self._overlap = start + len(new), data[-_OVERLAP_BYTES:]
        return data.decode(errors="replace")
