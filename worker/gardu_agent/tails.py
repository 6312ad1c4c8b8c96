"""Reads the files that a running job appends to: its log and its progress."""

import codecs
import json
import math
import os
import stat
from pathlib import Path
from typing import Any

_PIECE_BYTES = 128 * 1024
_PROGRESS_WINDOW_BYTES = 256 * 1024
_PROGRESS_LINE_BYTES = 4096


def read_from(path: Path, offset: int, size_bytes: int) -> bytes:
    """A negative offset counts from the end. Anything but a plain file reads as empty."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return b""
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            return b""
        return os.pread(
            descriptor, size_bytes, offset if offset >= 0 else max(0, status.st_size + offset)
        )
    finally:
        os.close(descriptor)


def next_log_piece(path: Path, offset: int, *, is_complete: bool) -> tuple[str, int]:
    """The next whole lines, so that nodes' lines never mix, and the offset after them."""
    data = read_from(path, offset, _PIECE_BYTES)
    if is_complete and len(data) < _PIECE_BYTES:
        return data.decode(errors="replace"), offset + len(data)
    if end := max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1:
        return data[:end].decode(errors="replace"), offset + end
    if len(data) < _PIECE_BYTES:
        return "", offset
    text, used_bytes = codecs.utf_8_decode(data, "replace", False)
    return text, offset + used_bytes


class ProgressFile:
    """Follows `GARDU_PROGRESS_FILE`. A line that is not a JSON object is passed over."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.latest: dict[str, Any] | None = None

    def refresh(self) -> None:
        data = read_from(self._path, -_PROGRESS_WINDOW_BYTES, _PROGRESS_WINDOW_BYTES)
        for line in reversed(data.split(b"\n")):
            entry = _parse(line)
            if type(entry.get("step")) in (int, float):
                self.latest = entry
                return


def _finite(text: str) -> float | None:
    number = float(text)
    return number if math.isfinite(number) else None


def _parse(line: bytes) -> dict[str, Any]:
    if len(line) > _PROGRESS_LINE_BYTES or line.count(b"[") + line.count(b"{") > 64:
        return {}
    try:
        # A diverged loss is NaN, which JSON cannot carry.
        entry = json.loads(line, parse_constant=lambda _: None, parse_float=_finite)
        json.dumps(entry, ensure_ascii=False).encode()
    except ValueError:
        return {}
    return entry if isinstance(entry, dict) else {}
