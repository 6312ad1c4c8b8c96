"""When to save, and when to stop, decided alike on every rank."""

import os
import signal
import threading
import time
from typing import Any, NamedTuple

import torch
from torch import distributed

from gardu.planner.faults import best_interval_seconds

STOPPED_EXIT_CODE = 128 + signal.SIGTERM
_DEFAULT_MTBF_SECONDS = 86400
_FIRST_SAVE_SECONDS = 60  # Soon, since until then a save's cost is unknown.


def gloo_group() -> Any:
    """A group of our own on the CPU, which cannot tangle with the training's collectives."""
    is_distributed = distributed.is_available() and distributed.is_initialized()
    return distributed.new_group(backend="gloo") if is_distributed else None


class Verdict(NamedTuple):
    save: bool
    stop: bool


class Pace:
    def __init__(self, every_seconds: float | None) -> None:
        self.group = gloo_group()
        self.is_first_rank = self.group is None or distributed.get_rank() == 0
        self.interval_seconds = every_seconds or _FIRST_SAVE_SECONDS
        self._is_automatic = every_seconds is None
        self._saved_at = time.monotonic()
        self._was_signalled = False
        self._earlier_handler: Any = None
        if threading.current_thread() is threading.main_thread():
            self._earlier_handler = signal.signal(signal.SIGTERM, self._on_sigterm)

    def agree(self) -> Verdict:
        """Signals and clocks differ between ranks, so every rank calls this after each step."""
        is_due = self.is_first_rank and time.monotonic() - self._saved_at >= self.interval_seconds
        if self.group is None:
            return Verdict(is_due or self._was_signalled, self._was_signalled)
        votes = torch.tensor([is_due, self._was_signalled], dtype=torch.int32, device="cpu")
        distributed.all_reduce(votes, group=self.group)
        is_due, stop = map(bool, votes.tolist())
        return Verdict(is_due or stop, stop)

    def note_snapshot(self) -> None:
        self._saved_at = time.monotonic()

    def note_cost(self, stall_seconds: float, write_seconds: float) -> None:
        if self._is_automatic:
            mtbf_seconds = float(os.environ.get("GARDU_MTBF_SECONDS", _DEFAULT_MTBF_SECONDS))
            self.interval_seconds = best_interval_seconds(
                stall_seconds, write_seconds, mtbf_seconds
            )

    def close(self) -> None:
        if self._earlier_handler is not None:
            signal.signal(signal.SIGTERM, self._earlier_handler)
            self._earlier_handler = None

    def _on_sigterm(self, *_: object) -> None:
        self._was_signalled = True


def _leave_process_group() -> None:
    # torchrun signals a rank's whole group. A data loader worker that died of it would crash the
    # rank before it could save. Gardu still ends the worker with the job.
    os.setpgid(0, 0)


if "GARDU_JOB_ID" in os.environ:
    os.register_at_fork(after_in_child=_leave_process_group)
