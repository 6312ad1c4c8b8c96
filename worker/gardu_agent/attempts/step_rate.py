"""How fast a job steps, from when its progress lines arrive."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from gardu.protocol.inspection import Steps

_WINDOW_MS = 30_000
_LARGEST_STEP = 1e30


class StepRate:
    def __init__(self, backlog: Mapping[str, Any] | None) -> None:
        """`backlog` is the latest line from before this agent's time, when it came is unknown."""
        self._step = _step_of(backlog)
        self._timed: deque[tuple[int, float]] = deque()  # Elapsed milliseconds, and the step.

    def note(self, latest: Mapping[str, Any] | None, elapsed_ms: int) -> None:
        step = _step_of(latest)
        if step is None or step == self._step:
            return
        if self._step is not None and step < self._step:  # It has begun another count.
            self._timed.clear()
        self._step = step
        self._timed.append((elapsed_ms, step))
        while len(self._timed) > 2 and self._timed[0][0] < elapsed_ms - _WINDOW_MS:
            self._timed.popleft()

    def at(self, elapsed_ms: int) -> Steps | None:
        if self._step is None:
            return None
        timed, rate = self._timed, None
        if len(timed) > 1:
            # The second span is longer only once a step is overdue, and makes the rate fall.
            span_ms = max(timed[-1][0] - timed[0][0], elapsed_ms - timed[1][0], 1)
            rate = (timed[-1][1] - timed[0][1]) / span_ms * 1000
        since_seconds = max(0, elapsed_ms - timed[-1][0]) / 1000 if timed else None
        return Steps(step=self._step, steps_per_second=rate, seconds_since_step=since_seconds)


def _step_of(line: Mapping[str, Any] | None) -> float | None:
    return float(line["step"]) if line and abs(line["step"]) < _LARGEST_STEP else None
