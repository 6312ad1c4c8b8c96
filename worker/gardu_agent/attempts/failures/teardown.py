"""Hurries torchrun along after one of its ranks has failed.

torchrun then signals its other ranks and waits for them as long as the job's grace period, before
it says who failed. They cannot save without that rank, so the wait would only be billed.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from gardu_agent.attempts.failures.crash_log import OWN_SIGNAL_REMARK, signalled_after_a_failure
from gardu_agent.storage.log_reader import read_from
from gardu_agent.supervisor.process_tree import inner_pid

_RANK_GRACE_SECONDS = 3
_REPORT_SECONDS = 4
_WINDOW_BYTES = 64 * 1024
_OVERLAP_BYTES = 64  # Enough for a remark that two reads cut in half.


class Teardown:
    def __init__(self, log_file: Path, processes: Callable[[], list[psutil.Process]]) -> None:
        self._log_file = log_file
        self._processes = processes
        self._offset = self._ignored_until_offset = 0
        self._overlap = b""
        self._kill_at: dict[int, float] = {}
        self._killed: set[int] = set()
        self._report_due_at = 0.0

    def kill_overdue(self, *, at_once: bool = False) -> None:
        """Kill the ranks that have had their time."""
        self._read_log()
        now = time.monotonic()
        due = {pid for pid, at in self._kill_at.items() if at_once or at <= now} - self._killed
        self._killed |= due
        # The log is the job's to write, so only its own processes are ever signalled.
        for process in self._processes() if due else ():
            if inner_pid(process.pid) in due:
                self._report_due_at = now + _REPORT_SECONDS
                with suppress(psutil.Error):
                    process.kill()

    def seconds_to_report(self) -> float:
        """How long torchrun may still need to say who failed. A SIGTERM would silence it."""
        return max(0, self._report_due_at - time.monotonic())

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
