"""Follows `GARDU_PROGRESS_FILE`. A line that is not a JSON object is passed over."""

import json
import math
import re
from pathlib import Path
from typing import Any

from gardu.protocol.agent import Milestones
from gardu_agent.storage.file_tree import read_from

_WINDOW_BYTES = 64 * 1024
_LINE_BYTES = 4096
# As printf and f-strings write them. Strings match too, so that their insides are left alone.
_PRINTED_NON_FINITE = re.compile(rb'"(?:[^"\\]|\\.)*"?|([-+]?(?:nan|inf(?:inity)?))', re.IGNORECASE)


class ProgressFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self.latest: dict[str, Any] | None = None
        self.milestones = Milestones()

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
        entries, used_bytes = parse_lines(read_from(self._path, start, _WINDOW_BYTES))
        self._offset = start + used_bytes
        for entry in entries:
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
        self.latest = entry

    def _note_checkpoint(self, entry: dict[str, Any], elapsed_ms: int) -> None:
        seen = self.milestones
        snapshot_ms = elapsed_ms - _milliseconds(entry.get("age_seconds"), elapsed_ms)
        seen.snapshot_ms = max(snapshot_ms, seen.snapshot_ms or 0)
        stalled_ms = seen.stalled_ms + _milliseconds(entry.get("stall_seconds"), elapsed_ms)
        seen.stalled_ms = min(stalled_ms, elapsed_ms)


def _milliseconds(seconds: Any, most_ms: int) -> int:
    return round(max(0, min(seconds * 1000, most_ms))) if type(seconds) in (int, float) else 0


def parse_lines(data: bytes) -> tuple[list[dict[str, Any]], int]:
    """An entry for each whole line, and the bytes that those lines take."""
    *lines, unfinished = data.split(b"\n")
    entries = list(map(_parse, lines))
    if last := _parse(unfinished):  # A whole object with no line end after it.
        return [*entries, last], len(data)
    return entries, len(data) - len(unfinished)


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
