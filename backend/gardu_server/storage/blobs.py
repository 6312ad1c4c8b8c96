"""Whole files in a store, named by their content and kept apart by organisation."""

import hashlib
import os
import tempfile
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import IO, NamedTuple

from anyio import to_thread
from fastapi.responses import StreamingResponse

from gardu_server.core.settings import Settings
from gardu_server.http import downloads
from gardu_server.storage import stores

DELETE_DELAY = timedelta(hours=1)  # For a node that is staging a file when it is removed.
_STALE_DRAFT_SECONDS = 86400
_WRITE_BYTES, _MOST_PENDING = 2 * 2**20, 1000


class Blob(NamedTuple):
    store: str | None
    key: str
    size_bytes: int

    def read(self, settings: Settings, start: int = 0) -> Iterator[bytes]:
        if start >= self.size_bytes:
            return iter(())
        return stores.named(settings, self.store).read(self.key, start)

    def download(self, settings: Settings, name: str | None = None) -> StreamingResponse:
        return downloads.send(self.read(settings), self.size_bytes, name)


class Upload:
    """A draft on the server's own disk."""

    def __init__(self, draft: Path, file: IO[bytes], store: str | None) -> None:
        self.draft, self.store, self.size_bytes = draft, store, 0
        self._file, self._digest = file, hashlib.sha256()

    @property
    def sha256(self) -> str:
        return self._digest.hexdigest()

    def write(self, data: bytes) -> None:
        self.write_all([data])

    def write_all(self, pieces: Iterable[bytes]) -> None:
        with stores.as_unavailable():
            for data in pieces:
                self._digest.update(data)
                self.size_bytes += len(data)
                self._file.write(data)
            self._file.flush()


def named(org_id: str, sha256: str, size_bytes: int, store: str | None = None) -> Blob:
    return Blob(store, f"{org_id}/{sha256}", size_bytes)


@contextmanager
def drafting(settings: Settings, store: str | None) -> Iterator[Upload]:
    drafts = stores.named(settings, store).drafts
    with stores.as_unavailable():
        drafts.mkdir(parents=True, exist_ok=True, mode=0o700)
        descriptor, name = tempfile.mkstemp(dir=drafts)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield Upload(Path(name), file, store)
    finally:
        Path(name).unlink(missing_ok=True)


async def in_pieces(body: AsyncIterator[bytes], piece_bytes: int) -> AsyncIterator[bytes]:
    pending = bytearray()
    async for data in body:
        pending += data
        while len(pending) >= piece_bytes:
            yield bytes(pending[:piece_bytes])
            del pending[:piece_bytes]
    if pending:
        yield bytes(pending)


@asynccontextmanager
async def receive(
    settings: Settings, body: AsyncIterator[bytes], store: str | None = None
) -> AsyncIterator[Upload]:
    """Stream a body to a draft, which is removed afterwards."""
    await to_thread.run_sync(stores.named, settings, store)  # The first use of a bucket is slow.
    with drafting(settings, store) as upload:
        pending: list[bytes] = []  # Several to each change of thread, and none of them copied.
        pending_bytes = 0
        async for data in body:
            pending.append(data)
            pending_bytes += len(data)
            if pending_bytes >= _WRITE_BYTES or len(pending) == _MOST_PENDING:
                await to_thread.run_sync(upload.write_all, pending)
                pending, pending_bytes = [], 0
        await to_thread.run_sync(upload.write_all, pending)
        yield upload


def store(settings: Settings, org_id: str, upload: Upload) -> None:
    """It may go over the network, so never inside a transaction."""
    blob = named(org_id, upload.sha256, upload.size_bytes)
    stores.named(settings, upload.store).put(blob.key, upload.draft)


def remove_stale_drafts(settings: Settings) -> None:
    """Those of a process that was killed."""
    for name in (None, *settings.region_stores):
        for draft in stores.named(settings, name).drafts.glob("*"):
            with suppress(OSError):
                if draft.stat().st_mtime < time.time() - _STALE_DRAFT_SECONDS:
                    draft.unlink()
