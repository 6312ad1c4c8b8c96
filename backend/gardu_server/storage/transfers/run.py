"""One worker's turn at a transfer: its lease, its progress, its pace and its retries."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import TypeVar

from gardu.messages import Message
from gardu.models import NetworkSettings
from gardu_server.core.errors import Unavailable
from gardu_server.core.platform import Platform, Tx
from gardu_server.storage.models import Volume
from gardu_server.storage.transfers.errors import Failed, Interrupted, Stopped
from gardu_server.storage.transfers.models import Transfer
from gardu_server.storage.transfers.outbound_rules import require_outbound
from gardu_server.storage.transfers.requests import Options
from gardu_server.storage.volumes import billing

RETRY_PAUSES_SECONDS = (1, 2, 5, 10, 30, 60, 120)
_RETRIES_BEFORE_LISTED = 2  # A place that has never answered is more likely mistyped than down.
_REQUESTS_AT_ONCE = 8
_GB = 10**9
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
Wait = Callable[[threading.Event, float], object]


@dataclass
class Progress:
    """The columns of the same names."""

    files: int | None
    size_bytes: int | None
    done_files: int
    done_bytes: int
    moved_bytes: int
    skipped_links: int


class Run:
    """Its thread does the work. The runner's loop saves its progress, and tells it to stop."""

    def __init__(
        self, platform: Platform, transfer: Transfer, network: NetworkSettings, wait: Wait
    ) -> None:
        self.platform, self.transfer, self.network = platform, transfer, network
        self.options = Options.model_validate(transfer.options)
        self.progress = Progress(
            transfer.files,
            transfer.size_bytes,
            transfer.done_files,
            transfer.done_bytes,
            transfer.moved_bytes,
            transfer.skipped_links,
        )
        self.stopping = threading.Event()
        self._trouble: Message | None = None  # What it is trying again after.
        self._wait, self._lock = wait, threading.Lock()
        self._paced_until = 0.0

    def leased_row(self, tx: Tx) -> Transfer | None:
        """Locked. None if this worker may no longer write for it."""
        row = tx.get(Transfer, self.transfer.id, with_for_update=True)
        return row if row and row.lease_token == self.transfer.lease_token else None

    def save_progress(self, row: Transfer) -> None:
        for column, value in asdict(self.progress).items():
            setattr(row, column, value)
        row.reason_message = self._trouble
        row.reason_code = "retrying" if row.reason_message else None

    @contextmanager
    def write(self) -> Iterator[tuple[Tx, Transfer]]:
        """With the lock of the organisation's storage, and only while the lease holds."""
        with self.platform.write() as tx:
            billing.lock(tx, self.transfer.org_id)
            row = self.leased_row(tx)
            if row is None:
                raise Stopped
            yield tx, row
            self.save_progress(row)

    def target_volume(self, tx: Tx) -> Volume:
        volume = tx.get_one(Volume, self.transfer.target_volume_id)
        if volume.name is None:
            raise Failed("not_found", Message("transfers.volume_deleted"))
        return volume

    def check(self) -> None:
        if self.stopping.is_set():
            raise Stopped

    def begin(self, files: int, size_bytes: int | None) -> None:
        """Once the source has been listed."""
        self.progress.files, self.progress.size_bytes = files, size_bytes
        self.progress.done_files = self.progress.done_bytes = 0

    def advance(self, files: int = 0, size_bytes: int = 0, moved_bytes: int = 0) -> None:
        with self._lock:
            self.progress.done_files += files
            self.progress.done_bytes += size_bytes
            self.progress.moved_bytes += moved_bytes

    def received(self, size_bytes: int) -> None:
        """Count bytes that cross the network, and wait as long as the operator's rate asks."""
        self.check()
        require_outbound(self.network)
        self.advance(moved_bytes=size_bytes)
        if mbit_per_s := self.network.max_mbit_per_s:
            with self._lock:
                now = time.monotonic()
                began = max(self._paced_until, now - 1)  # Storing a chunk takes time too.
                self._paced_until = until = began + size_bytes * 8 / (mbit_per_s * 10**6)
            self._pause(max(0, until - now))

    def sending(self, size_bytes: int) -> None:
        most_gb = self.network.max_gb_per_job
        if most_gb is not None and self.progress.moved_bytes + size_bytes > most_gb * _GB:
            raise Failed("outbound_limit", Message("transfers.outbound_limit", gb=f"{most_gb:g}"))
        self.received(size_bytes)

    def retrying(self, work: Callable[[], _Result], kept: Callable[[], int] = lambda: 0) -> _Result:
        """`kept` counts the steps that a failure does not undo. Each new one earns new tries."""
        failures, most_kept = 0, kept()
        is_listed = self.progress.files is not None
        pauses = RETRY_PAUSES_SECONDS[: None if is_listed else _RETRIES_BEFORE_LISTED]
        while True:
            self.check()
            try:
                return work()
            except (Interrupted, Unavailable) as error:
                if kept() > most_kept:
                    failures, most_kept = 0, kept()
                if failures == len(pauses):
                    raise
                self._trouble = error.message
            self._pause(pauses[failures])
            self._trouble, failures = None, failures + 1

    def each(self, work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        """Several at once, since a small file's time is mostly the wait for an answer."""
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(lambda item: self.retrying(lambda: work(item)), items))

    def _pause(self, seconds: float) -> None:
        self._wait(self.stopping, seconds)
        self.check()
