"""Rank 0's file of results, and the checkpoints that are pieces of it.

A piece holds a range of rows, appears whole by a rename and is never changed or deleted. Its folder
is named after everything that the results depend on. So any piece there is right, whichever attempt
wrote it, and an attempt that was replaced can do no harm by writing one more.
"""

import json
import os
import re
import secrets
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from gardu.errors import InputError
from gardu.messages import Message
from gardu.train._progress import report_checkpoint

_BLOCK_BYTES = 2**20


class Result(NamedTuple):
    fields: dict[str, Any]
    tokens: int  # Read and written.
    is_finite: bool = True  # Of the scores that an answer's tokens were chosen by.


def json_line(record: dict[str, Any]) -> bytes:
    text = json.dumps(record, ensure_ascii=False)
    if "NaN" in text or "Infinity" in text:  # A row may hold one, as pandas writes an empty cell.
        text = json.dumps(json.loads(text, parse_constant=lambda _: None), ensure_ascii=False)
    for separator in "\x85\u2028\u2029":  # Some readers end a line at these.
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return f"{text}\n".encode()


def _folder_name(fingerprint: str) -> str:
    return f"results-{fingerprint[:16]}"


def require_continuable(fingerprint: str) -> None:
    inherited = os.environ.get("GARDU_RESUME_DIR")
    if inherited and not any(Path(inherited, _folder_name(fingerprint)).glob("rows-0-*")):
        raise InputError(Message("recipes.no_saved_rows"))


class Results:
    def __init__(self, path: Path, fingerprint: str) -> None:
        self._path, self._file = path, path.open("wb")
        self._folder = Path(os.environ["GARDU_CHECKPOINT_DIR"]) / _folder_name(fingerprint)
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self.rows = self._saved_rows = self._saved_bytes = 0

    def resume(self) -> None:
        """Take up the saved rows, as far as they have no gap."""
        self._take_up(self._folder)
        self._saved_rows, self._saved_bytes = self.rows, self._file.tell()
        if inherited := os.environ.get("GARDU_RESUME_DIR"):
            # These go into the next piece, since a later job may go on from this one alone.
            self._take_up(Path(inherited) / self._folder.name)

    def has_stale_pieces(self) -> bool:
        return any(path != self._folder for path in self._folder.parent.glob("results-*"))

    def append(self, lines: list[bytes]) -> None:
        self._file.writelines(lines)
        self.rows += len(lines)

    def save(self) -> None:
        """Copy the new rows to the checkpoint folder, while more are made."""
        if self.rows == self._saved_rows:
            return
        called_at = time.monotonic()
        self.wait()
        self._file.flush()
        rows, span = range(self._saved_rows, self.rows), range(self._saved_bytes, self._file.tell())
        self._saved_rows, self._saved_bytes = rows.stop, span.stop
        stall_seconds = time.monotonic() - called_at
        self._pending = self._writer.submit(self._write, rows, span, called_at, stall_seconds)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def move_to(self, target: Path) -> None:
        self.wait()
        self._file.close()
        shutil.move(self._path, target)

    def _take_up(self, folder: Path) -> None:
        matches = (re.fullmatch(r"rows-(\d+)-(\d+)\.jsonl", p.name) for p in folder.glob("rows-*"))
        for start, stop, name in sorted((int(m[1]), int(m[2]), m[0]) for m in matches if m):
            if start <= self.rows < stop:
                with (folder / name).open("rb") as piece:
                    for line in islice(piece, self.rows - start, stop - start):
                        if line.endswith(b"\n"):  # A copy between nodes may have been cut short.
                            self.append([line])

    def _write(self, rows: range, span: range, snapshot_at: float, stall_seconds: float) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        draft = self._folder / f".draft-{secrets.token_hex(8)}"
        with self._path.open("rb") as source, draft.open("wb") as piece:
            source.seek(span.start)
            for offset in span[::_BLOCK_BYTES]:
                piece.write(source.read(min(_BLOCK_BYTES, span.stop - offset)))
            piece.flush()
            os.fsync(piece.fileno())
        draft.rename(self._folder / f"rows-{rows.start}-{rows.stop}.jsonl")
        age_seconds = time.monotonic() - snapshot_at
        report_checkpoint(f"row-{rows.stop}", age_seconds=age_seconds, stall_seconds=stall_seconds)
