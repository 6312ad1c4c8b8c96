"""Reads a file that a running job appends to."""

import codecs
import os
import stat
from pathlib import Path

_PIECE_BYTES = 128 * 1024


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
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text = decoder.decode(data)
    cut_character, _ = decoder.getstate()
    return text, offset + len(data) - len(cut_character)
