"""Keeps billable tokens in a file until the database has them, so that a kill loses none."""

import fcntl
from collections import Counter
from contextlib import suppress
from io import FileIO
from pathlib import Path

import structlog
from pydantic_core import from_json, to_json

from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform
from gardu_server.serving import traffic
from gardu_server.serving.tokens import Tariff
from gardu_server.serving.traffic import Batch

log = structlog.get_logger()


class Journal:
    """A gateway holds the lock on its file for as long as it lives."""

    def __init__(self, platform: Platform, gateway_id: str) -> None:
        self._path = _folder(platform) / f"{gateway_id}.jsonl"
        self._file: FileIO | None = None
        self._is_failing = False

    def append(self, batch_number: int, org_id: str, tariff: Tariff, used: Counter[str]) -> None:
        """With no fsync: the kernel has it, and that outlasts the process."""
        try:
            self._file = self._file or self._create()
            self._file.write(to_json([batch_number, org_id, tariff, used]) + b"\n")
            self._is_failing = False
        except OSError as error:  # The counts are still in memory, so the request need not fail.
            if not self._is_failing:
                log.error("token counts cannot be kept on disk", error=repr(error))
            self._is_failing = True

    def keep_only(self, batch: Batch) -> None:
        if self._file:
            with suppress_and_log("gateway"):
                self._file.truncate(0)
        for (org_id, tariff), used in batch.by_buyer.items():
            self.append(batch.number, org_id, tariff, used)

    def close(self) -> None:
        """The next gateway records what is left, and removes the file."""
        if self._file:
            self._file.close()
            self._file = None

    def _create(self) -> FileIO:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self._path.with_suffix(".new")  # Or it could be taken for a dead gateway's.
        file = FileIO(draft, "ab")
        fcntl.flock(file, fcntl.LOCK_EX)
        draft.rename(self._path)
        return file


def recover(platform: Platform) -> None:
    """Record what gateways that have ended left in the data folder."""
    for path in _folder(platform).glob("*.jsonl"):
        in_use_or_taken = suppress(BlockingIOError, FileNotFoundError)
        with suppress_and_log("gateway"), in_use_or_taken, path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for batch in _batches(file.read()):
                with platform.write() as tx:
                    traffic.report_late(tx, path.stem, batch)
            path.unlink()


def _folder(platform: Platform) -> Path:
    return platform.settings.data_dir / "token-counts"


def _batches(data: bytes) -> list[Batch]:
    by_number: dict[int, Batch] = {}
    for line in data.splitlines():
        try:
            number, org_id, tariff, used = from_json(line)
        except ValueError:
            log.warning("a line of token counts was cut short, and is not billed")
            continue
        batch = by_number.setdefault(number, Batch(number))
        batch.by_buyer[org_id, Tariff(*tariff)].update(used)
    return [by_number[number] for number in sorted(by_number)]
