"""Follows `GARDU_PROGRESS_FILE`. A line that is not a JSON object is passed over."""

import json
import math
import re
import sys
from pathlib import Path
from typing import Any

from gardu.protocol.agent import MAX_CURVE_POINTS, CurvePoint, Milestones
from gardu_agent.storage.file_tree import read_from

_WINDOW_BYTES = 64 * 1024
_LINE_BYTES = 4096
_MOST_SPREAD_POINTS = MAX_CURVE_POINTS - 3  # Beside the three that are always kept.
_LARGEST_STEP = 1e30
# As printf and f-strings write them. Strings match too, so that their insides are left alone.
_PRINTED_NON_FINITE = re.compile(rb'"(?:[^"\\]|\\.)*"?|([-+]?(?:nan|inf(?:inity)?))', re.IGNORECASE)


class ProgressFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self.latest: dict[str, Any] | None = None
        self.milestones = Milestones()
        self._curve = Curve()

    @property
    def curve(self) -> list[CurvePoint]:
        return list(self._curve.points.values())

    def refresh(self, elapsed_ms: int, *, is_backlog: bool = False) -> None:
        """Take in the new lines, as written at `elapsed_ms` unless they are a backlog."""
        try:
            size_bytes = self._path.lstat().st_size
        except OSError:
            return
        if size_bytes == self._offset:
            return
        # A file that shrank was rewritten. Of a flood, only the end is worth reading.
        start = max(self._offset if size_bytes > self._offset else 0, size_bytes - _WINDOW_BYTES)
        *lines, unfinished = read_from(self._path, start, _WINDOW_BYTES).split(b"\n")
        self._offset = start + sum(len(line) + 1 for line in lines)
        last = _parse(unfinished)
        if last:  # A whole object with no line end after it.
            self._offset += len(unfinished)
        for entry in (*map(_parse, lines), last):
            self._note_step(entry, elapsed_ms)
            # Of a backlog the time is unknown, and a late guess would shrink a refund.
            if entry.get("checkpoint") not in (None, False) and not is_backlog:
                self._note_checkpoint(entry, elapsed_ms)

    def _note_step(self, entry: dict[str, Any], elapsed_ms: int) -> None:
        if type(entry.get("step")) not in (int, float):
            return
        if self.latest is None:
            self.milestones.first_step_ms = elapsed_ms
        if self.latest is None or entry["step"] != self.latest["step"]:
            self.milestones.last_step_ms = elapsed_ms
        self._curve.add(entry)
        self.latest = entry

    def _note_checkpoint(self, entry: dict[str, Any], elapsed_ms: int) -> None:
        seen = self.milestones
        snapshot_ms = elapsed_ms - _milliseconds(entry.get("age_seconds"), elapsed_ms)
        seen.snapshot_ms = max(snapshot_ms, seen.snapshot_ms or 0)
        stalled_ms = seen.stalled_ms + _milliseconds(entry.get("stall_seconds"), elapsed_ms)
        seen.stalled_ms = min(stalled_ms, elapsed_ms)


def _milliseconds(seconds: Any, most_ms: int) -> int:
    return round(max(0, min(seconds * 1000, most_ms))) if type(seconds) in (int, float) else 0


def _parse(line: bytes) -> dict[str, Any]:
    """JSON cannot carry a NaN or an infinity, so each is null, and `non_finite` says which."""
    if not line or len(line) > _LINE_BYTES or line.count(b"[") + line.count(b"{") > 64:
        return {}
    try:
        line = _PRINTED_NON_FINITE.sub(_as_json_reads_it, line)
        entry = json.loads(line, object_hook=_with_non_finite_named)
        text = json.dumps(entry, ensure_ascii=False).encode()
    except ValueError:
        return {}
    carried = json.loads(text, parse_constant=lambda _: None)
    return carried if isinstance(carried, dict) else {}


def _with_non_finite_named(figures: dict[str, Any]) -> dict[str, Any]:
    figures.pop("non_finite", None)
    non_finite = {
        name: json.dumps(value)
        for name, value in figures.items()
        if isinstance(value, float) and not math.isfinite(value)
    }
    return figures | {"non_finite": non_finite} if non_finite else figures


def _as_json_reads_it(found: re.Match[bytes]) -> bytes:
    return json.dumps(float(found[1])).encode() if found[1] else found[0]


class Curve:
    """An even sample of the steps, plus the last step, the last loss and the first divergence."""

    def __init__(self) -> None:
        self.points: dict[int, CurvePoint] = {}  # Numbered as they came, from 0.
        self._last, self._stride = -1, 1
        self._last_loss: int | None = None
        self._first_non_finite: int | None = None

    def add(self, entry: dict[str, Any]) -> None:
        step, rate = _figure(entry["step"]), _figure(entry.get("tokens_per_s"))
        loss = entry.get("non_finite", {}).get("loss") or _figure(entry.get("loss"))
        if step is None or abs(step) >= _LARGEST_STEP or (loss is None and rate is None):
            return
        last = self.points.get(self._last)
        if last and last[0] == step:  # A step's figures may come in several lines.
            loss = last[1] if loss is None else loss
            rate = last[2] if rate is None else rate
        else:
            self._last += 1
        self.points[self._last] = step, loss, rate
        if loss is not None:
            self._last_loss = self._last
        if isinstance(loss, str) and self._first_non_finite is None:
            self._first_non_finite = self._last
        self._thin()

    def _thin(self) -> None:
        if self._last // self._stride >= _MOST_SPREAD_POINTS:
            self._stride *= 2
        always = self._last, self._last_loss, self._first_non_finite
        self.points = {
            number: point
            for number, point in self.points.items()
            if number % self._stride == 0 or number in always
        }


def _figure(value: Any) -> float | None:
    is_number = type(value) in (int, float) and abs(value) <= sys.float_info.max
    return float(value) if is_number else None
