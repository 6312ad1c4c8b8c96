"""Reads the part of a job's log that was asked for: its last lines, or one node's."""

import re
from typing import NamedTuple

from gardu.messages import Message
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Platform
from gardu_server.identity.permissions import Caller
from gardu_server.jobs import logs, service

_FIRST_WINDOW_BYTES, _LARGEST_WINDOW_BYTES = 16 * 1024, 4 * 2**20
_LONGEST_PREFIX_BYTES = 16
# A progress bar ends its lines with a carriage return alone, and its node marks each of them.
_LINE_END = rb"(?:\n|\r(?!\n))"


class Selection(NamedTuple):
    start: int = 0  # A byte of the whole log.
    tail: int | None = None  # In place of `start`.
    node: int | None = None
    offset: int = 0  # Bytes of the selected text to skip.


class Piece(NamedTuple):
    data: bytes  # It can be empty before the log's end, where only other nodes have written.
    is_at_end: bool
    has_job_ended: bool


class LogReader:
    def __init__(self, platform: Platform, caller: Caller, job_id: str, wanted: Selection) -> None:
        self._log = platform, caller, job_id
        with platform.read() as tx:
            nodes, size_bytes = service.find(tx, caller, job_id).nodes, logs.size_bytes(tx, job_id)
        if wanted.node is not None and wanted.node >= nodes:
            raise Invalid("node", Message("access.no_such_node", count=nodes, last=nodes - 1))
        # The lines of a job with one node are not marked.
        self._filter = NodeFilter(wanted.node) if wanted.node is not None and nodes > 1 else None
        self.start = wanted.start
        if wanted.tail is not None:
            self.start = self._start_of_last(wanted.tail, size_bytes)
        self._bytes_to_skip = wanted.offset if self._filter else 0
        self._position = self.start if self._filter else self.start + wanted.offset

    def read(self) -> Piece:
        data, has_job_ended = logs.read_next(*self._log, self._position)
        self._position += len(data)
        selected = self._filter.feed(data) if self._filter else data
        skipped_bytes = min(self._bytes_to_skip, len(selected))
        self._bytes_to_skip -= skipped_bytes
        return Piece(selected[skipped_bytes:], not data, has_job_ended)

    def _start_of_last(self, lines: int, size_bytes: int) -> int:
        """It reads backwards, and no further than it must."""
        first_bytes = b"|".join(map(re.escape, self._filter.prefixes)) if self._filter else b"."
        before_a_line = re.compile(_LINE_END + b"(?=" + first_bytes + b")", re.DOTALL)
        end, window_bytes = size_bytes, _FIRST_WINDOW_BYTES
        while lines and end:
            start = max(0, end - window_bytes)
            stop = min(end + _LONGEST_PREFIX_BYTES, size_bytes)
            data = logs.window(*self._log, start, stop - start)
            found = [m.end() for m in before_a_line.finditer(data) if start + m.start() < end]
            if len(found) >= lines:
                return start + found[-lines]
            lines -= len(found)
            end, window_bytes = start, min(2 * window_bytes, _LARGEST_WINDOW_BYTES)
        return end


class NodeFilter:
    """Keeps one node's lines, and those that are about the whole job."""

    def __init__(self, node: int) -> None:
        self.prefixes = b"[node %d] " % node, b"[gardu] "
        self._held = b""  # A line of which too little has come to tell whose it is.
        self._is_at_line_start, self._is_kept = True, False

    def feed(self, data: bytes) -> bytes:
        lines, self._held, kept = (self._held + data).splitlines(keepends=True), b"", []
        for line in lines:
            if self._is_at_line_start and line != b"\n":  # That is the rest of a \r\n.
                if any(prefix.startswith(line) for prefix in self.prefixes):
                    self._held = line
                    break
                self._is_kept = line.startswith(self.prefixes)
            self._is_at_line_start = line.endswith((b"\n", b"\r"))
            if self._is_kept:
                kept.append(line)
        return b"".join(kept)
