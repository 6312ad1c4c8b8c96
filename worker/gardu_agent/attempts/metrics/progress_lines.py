"""Takes the numbers from every progress line, where `ProgressFile` needs only the latest."""

import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gardu_agent.attempts import progress
from gardu_agent.attempts.metrics.recording import PROGRESS, Recording
from gardu_agent.storage.file_tree import read_from

_ROUND_BYTES = 256 * 1024
_MOST_BEHIND_BYTES = 8 * 2**20
_TAIL_BYTES = 256
# Gardu's own: `last_logged` repeats an earlier step, and `summary/shape` describes a model.
_NOT_METRICS = "step", "non_finite", "last_logged", "summary/shape"
_OF_A_CHECKPOINT = "checkpoint", "age_seconds", "stall_seconds"


class ProgressLines(BaseModel):
    offset: int = 0
    tail_checksum: int = 0  # Of what precedes the offset. It changes if the file is rewritten.
    step: float | None = None  # The latest.
    lines_without_step: int = 0

    def read(self, path: Path, recording: Recording) -> bool:
        """One round's worth. Return whether there is more."""
        try:
            size_bytes = path.lstat().st_size
        except OSError:
            return False
        tail_bytes = min(self.offset, _TAIL_BYTES)
        start, tail = self.offset, read_from(path, self.offset - tail_bytes, tail_bytes)
        if zlib.crc32(tail) != self.tail_checksum:
            start, tail = 0, b""
        start = max(start, size_bytes - _MOST_BEHIND_BYTES)
        data = read_from(path, start, _ROUND_BYTES)
        entries, used_bytes = progress.parse_lines(data)
        for entry in filter(None, entries):
            self._record(entry, recording)
        is_full = len(data) == _ROUND_BYTES
        if is_full and used_bytes < _TAIL_BYTES:  # A line with no end in sight.
            used_bytes = len(data)
        self.offset = start + used_bytes
        self.tail_checksum = zlib.crc32((tail + data[:used_bytes])[-_TAIL_BYTES:])
        return is_full

    def _record(self, entry: dict[str, Any], recording: Recording) -> None:
        step = _number(entry.get("step"))
        if step is None and "step" in entry:
            return
        if step is not None:
            self.step = step
        elif self.step is not None:
            step = self.step
        else:
            self.lines_without_step += 1
            step = float(self.lines_without_step)
        if "checkpoint" in entry:
            entry = {key: value for key, value in entry.items() if key not in _OF_A_CHECKPOINT}
        for name, value in _numbers(entry):
            recording.add(PROGRESS, name, step, value)


def _numbers(figures: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    non_finite = figures.get("non_finite", {})
    for key, value in figures.items():
        name = prefix + key
        if name in _NOT_METRICS:
            continue
        number = float(non_finite[key]) if key in non_finite else _number(value)
        if number is not None:
            yield name, number
        elif isinstance(value, dict):
            yield from _numbers(value, f"{name}/")


def _number(value: Any) -> float | None:
    is_number = type(value) in (int, float) and abs(value) <= sys.float_info.max
    return float(value) if is_number else None
