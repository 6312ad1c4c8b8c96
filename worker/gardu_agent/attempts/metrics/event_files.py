"""Finds TensorBoard's event files among a job's outputs, and reads what is added to them."""

import os
import re
import stat
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import BinaryIO

from pydantic import BaseModel

from gardu.files.output_layout import OUTPUT, WORK
from gardu_agent.attempts.metrics.recording import Recording
from gardu_agent.storage.mirror.safe_folder import SafeFolder
from gardu_agent.storage.outputs import OutputSelection
from gardu_agent.storage.workspace import Workspace

_MOST_FILES = 256
_MOST_FOLDERS, _MOST_DEPTH = 1000, 8
_MOST_ENTRIES, _MOST_ENTRIES_OF_A_FOLDER = 50_000, 5000
_ROUND_BYTES = 2**20  # About 20,000 scalars.
_LARGEST_RECORD_BYTES = 64 * 1024  # A larger one is a picture or a graph, and is passed over.
# A record is its length, a checksum of that, the event, and a checksum of the event.
_HEADER, _FOOTER_BYTES = struct.Struct("<QI"), 4
_LEAST_COST_BYTES = 64
_PICTURE_DISCOUNT = 16  # A record with no scalar is quick to pass over.
# Writers name a run's folder for the second in which it begins, so one job's may differ by that.
_TIME_IN_NAME = re.compile(r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d|\d{8}-\d{6}")
_HEAD_BYTES = _HEADER.size + 9  # Up to the end of the first event's time.


def find(workspace: Workspace, globs: Sequence[str] | None) -> list[str]:
    """The shallowest are found first. They are sorted by name, which begins with the time."""
    root, selection = SafeFolder(workspace.files), OutputSelection(workspace, globs)
    waiting, found, entries_left = deque([OUTPUT, WORK]), [], _MOST_ENTRIES
    for _ in range(_MOST_FOLDERS):
        if not waiting or entries_left <= 0:
            break
        folder = waiting.popleft()
        if folder.count("/") > _MOST_DEPTH or not selection.enters(folder):
            continue
        with suppress(OSError), root.opened(folder) as opened, os.scandir(opened) as entries:
            for entry in islice(entries, _MOST_ENTRIES_OF_A_FOLDER):
                entries_left -= 1
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(f"{folder}/{entry.name}")
                elif "tfevents" in entry.name and entry.is_file(follow_symlinks=False):
                    found.append(f"{folder}/{entry.name}")
    # Of too many, the newest are likeliest to be this attempt's.
    return sorted(found, key=os.path.basename)[-_MOST_FILES:]


class _Position(BaseModel):
    folder: str
    offset: int = 0


class EventFiles(BaseModel):
    # By name and first bytes, so that a file that is moved or copied is not read twice.
    positions: dict[str, _Position] = {}

    def pass_over(self, workspace: Workspace, paths: Sequence[str]) -> None:
        for _, position, size_bytes in self._with_more(workspace, paths):
            position.offset = size_bytes

    def read(self, workspace: Workspace, paths: Sequence[str], recording: Recording) -> bool:
        """One round's worth. Return whether there is more."""
        budget_bytes = _ROUND_BYTES
        for file, position, size_bytes in self._with_more(workspace, paths):
            # Here, so that a node whose jobs write no such file never loads protobuf.
            from gardu_agent.attempts.metrics import events

            for record in _records(file, position, size_bytes):
                scalars = list(events.scalars(record))
                for tag, step, value in scalars:
                    recording.add(position.folder, tag, step, value)
                cost_bytes = len(record) if scalars else len(record) // _PICTURE_DISCOUNT
                budget_bytes -= max(cost_bytes, _LEAST_COST_BYTES)
                if budget_bytes <= 0:
                    return True
        return False

    def _with_more(
        self, workspace: Workspace, paths: Sequence[str]
    ) -> Iterator[tuple[BinaryIO, _Position, int]]:
        """Each file that has unread bytes, with its size."""
        root = SafeFolder(workspace.files)
        for path in paths:
            with suppress(OSError), open(path, "rb", opener=lambda p, _: root.open(p)) as file:
                status = os.fstat(file.fileno())
                if stat.S_ISREG(status.st_mode) and status.st_size >= _HEAD_BYTES:
                    position = self._position_of(path, file.read(_HEAD_BYTES))
                    if position and position.offset < status.st_size:
                        yield file, position, status.st_size

    def _position_of(self, path: str, head: bytes) -> _Position | None:
        printable = "".join(letter if letter.isprintable() else "?" for letter in path)
        folder, _, name = printable.rpartition("/")
        key = f"{name}:{head.hex()}"
        if key not in self.positions and len(self.positions) < 2 * _MOST_FILES:
            self.positions[key] = _Position(folder=_TIME_IN_NAME.sub("run", folder))
        return self.positions.get(key)


def _records(file: BinaryIO, position: _Position, size_bytes: int) -> Iterator[bytes]:
    """Advances the position. A record that is half written is left for the next round."""
    while True:
        file.seek(position.offset)
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size:
            return
        length_bytes, _ = _HEADER.unpack(header)
        end = position.offset + _HEADER.size + length_bytes + _FOOTER_BYTES
        if end > size_bytes:
            return
        position.offset = end
        yield file.read(length_bytes) if length_bytes <= _LARGEST_RECORD_BYTES else b""
