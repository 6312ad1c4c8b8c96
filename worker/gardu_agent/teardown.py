"""Hurries torchrun along after one of its ranks has failed.

torchrun then signals its other ranks and waits for them as long as the job's grace period, before
it says who failed. They cannot save without that rank, so the wait would only be billed.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from gardu_agent.crash_log import signalled_after_a_failure
from gardu_agent.tails import read_from

_PATIENCE_SECONDS = 3
_WINDOW_BYTES = 64 * 1024


class Teardown:
    def __init__(self, log_file: Path, processes: Callable[[], list[psutil.Process]]) -> None:
        self._log_file = log_file
        self._processes = processes
        self._size_bytes = 0
        self._kill_at: dict[int, float] = {}
        self._killed: set[int] = set()

    def look(self, *, at_once: bool = False) -> bool:
        """Kill the ranks that have had their time. Return whether there were any."""
        self._read_log()
        now = time.monotonic()
        due = {pid for pid, at in self._kill_at.items() if at_once or at <= now} - self._killed
        self._killed |= due
        # The log is the job's to write, so only its own processes are ever signalled.
        for process in self._processes() if due else ():
            if process.pid in due:
                with suppress(psutil.Error):
                    process.kill()
        return bool(due)

    def _read_log(self) -> None:
        with suppress(OSError):
            size_bytes, self._size_bytes = self._size_bytes, self._log_file.stat().st_size
            if size_bytes == self._size_bytes:
                return
        tail = read_from(self._log_file, -_WINDOW_BYTES, _WINDOW_BYTES)
        if b"closing signal" in tail:
            for pid in signalled_after_a_failure(tail.decode(errors="replace")):
                self._kill_at.setdefault(pid, time.monotonic() + _PATIENCE_SECONDS)
