"""Follows `GARDU_PROGRESS_FILE`. A line that is not a JSON object is passed over."""

import json
import math
from pathlib import Path
from typing import Any

from gardu.protocol import MAX_CURVE_POINTS, CurvePoint, Milestones
from gardu_agent.tails import read_from

_WINDOW_BYTES = 64 * 1024
_LINE_BYTES = 4096


class ProgressFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self.latest: dict[str, Any] | None = None
        self.milestones = Milestones()
        self.curve: list[CurvePoint] = []
        self._steps_seen, self._stride = 0, 1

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
        if last := _parse(unfinished):  # A whole object with no line end after it.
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
            self._extend_curve(entry)
        self.latest = entry

    def _extend_curve(self, entry: dict[str, Any]) -> None:
        """Evenly spread over all steps so far: when it is full, every other point goes."""
        step, loss, rate = (_figure(entry.get(key)) for key in ("step", "loss", "tokens_per_s"))
        if step is None or (loss is None and rate is None):
            return
        if self._steps_seen % self._stride == 0:
            if len(self.curve) == MAX_CURVE_POINTS:
                self.curve, self._stride = self.curve[::2], self._stride * 2
            self.curve.append((step, loss, rate))
        self._steps_seen += 1

    def _note_checkpoint(self, entry: dict[str, Any], elapsed_ms: int) -> None:
        seen = self.milestones
        snapshot_ms = elapsed_ms - _milliseconds(entry.get("age_seconds"), elapsed_ms)
        seen.snapshot_ms = max(snapshot_ms, seen.snapshot_ms or 0)
        stalled_ms = seen.stalled_ms + _milliseconds(entry.get("stall_seconds"), elapsed_ms)
        seen.stalled_ms = min(stalled_ms, elapsed_ms)


def _figure(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and abs(value) < 1e30 else None


def _milliseconds(seconds: Any, most_ms: int) -> int:
    return round(max(0, min(seconds * 1000, most_ms))) if type(seconds) in (int, float) else 0


def _finite(text: str) -> float | None:
    number = float(text)
    return number if math.isfinite(number) else None


def _parse(line: bytes) -> dict[str, Any]:
    if not line or len(line) > _LINE_BYTES or line.count(b"[") + line.count(b"{") > 64:
        return {}
    try:
        # A diverged loss is NaN, which JSON cannot carry.
        entry = json.loads(line, parse_constant=lambda _: None, parse_float=_finite)
        json.dumps(entry, ensure_ascii=False).encode()
    except ValueError:
        return {}
    return entry if isinstance(entry, dict) else {}
