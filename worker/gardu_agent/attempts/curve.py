"""A few points that stand for all the steps that a job has reported."""

import sys
from typing import Any

from gardu.protocol.agent import MAX_CURVE_POINTS, CurvePoint

_MOST_SPREAD_POINTS = MAX_CURVE_POINTS - 3  # Beside the three that are always kept.
_LARGEST_STEP = 1e30


class Curve:
    """Evenly spread, and always with the last step, the last loss and the first that diverged."""

    def __init__(self) -> None:
        self._point_by_number: dict[int, CurvePoint] = {}  # Numbered as they came, from 0.
        self._last, self._stride = -1, 1
        self._last_loss: int | None = None
        self._first_non_finite: int | None = None

    def points(self) -> list[CurvePoint]:
        return list(self._point_by_number.values())

    def add(self, entry: dict[str, Any]) -> None:
        step, rate = _figure(entry["step"]), _figure(entry.get("tokens_per_s"))
        loss = entry.get("non_finite", {}).get("loss") or _figure(entry.get("loss"))
        if step is None or abs(step) >= _LARGEST_STEP or (loss is None and rate is None):
            return
        last = self._point_by_number.get(self._last)
        if last and last[0] == step:  # A step's figures may come in several lines.
            loss, rate = last[1] if loss is None else loss, last[2] if rate is None else rate
        else:
            self._last += 1
        self._point_by_number[self._last] = step, loss, rate
        if loss is not None:
            self._last_loss = self._last
        if isinstance(loss, str) and self._first_non_finite is None:
            self._first_non_finite = self._last
        self._thin()

    def _thin(self) -> None:
        if self._last // self._stride >= _MOST_SPREAD_POINTS:
            self._stride *= 2
        always = self._last, self._last_loss, self._first_non_finite
        self._point_by_number = {
            number: point
            for number, point in self._point_by_number.items()
            if number % self._stride == 0 or number in always
        }


def _figure(value: Any) -> float | None:
    is_number = type(value) in (int, float) and abs(value) <= sys.float_info.max
    return float(value) if is_number else None
