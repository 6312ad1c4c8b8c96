"""Files on the server's disk, named by their content and kept apart by organisation."""

import hashlib
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from anyio import to_thread

from gardu_server.core.errors import Unavailable
from gardu_server.core.settings import Settings

_WRITE_BYTES = 2**20


@dataclass(frozen=True)
class Upload:
    draft: Path
    sha256: str
    size_bytes: int
    store: str | None


def store_for(settings: Settings, region: str | None) -> str | None:
    """The region, if it has a store of its own. None is the server's."""
    return region if region in settings.region_data_dirs else None


def _root(settings: Settings, store: str | None) -> Path:
    if store and store not in settings.region_data_dirs:
        raise Unavailable(f"The store of the region {store} is not attached. Ask an admin.")
    return (settings.region_data_dirs[store] if store else settings.data_dir) / "blobs"


def location(settings: Settings, org_id: str, sha256: str, store: str | None = None) -> Path:
    return _root(settings, store) / org_id / sha256


@asynccontextmanager
async def receive(
    settings: Settings, body: AsyncIterator[bytes], store: str | None = None
) -> AsyncIterator[Upload]:
    """Stream a body to a draft file, which is removed afterwards unless it was kept."""
    drafts = _root(settings, store) / "drafts"
    drafts.mkdir(parents=True, exist_ok=True, mode=0o700)
    descriptor, name = tempfile.mkstemp(dir=drafts)
    digest, pending = hashlib.sha256(), bytearray()

    def write(file: IO[bytes]) -> None:
        digest.update(pending)
        file.write(pending)
        file.flush()
        pending.clear()

    try:
        with os.fdopen(descriptor, "wb") as file:
            async for chunk in body:
                pending += chunk
                if len(pending) >= _WRITE_BYTES:
                    await to_thread.run_sync(write, file)
            await to_thread.run_sync(write, file)
            await to_thread.run_sync(os.fsync, descriptor)
            size_bytes = file.tell()
        yield Upload(Path(name), digest.hexdigest(), size_bytes, store)
    finally:
        Path(name).unlink(missing_ok=True)


def keep(settings: Settings, org_id: str, upload: Upload) -> None:
    target = location(settings, org_id, upload.sha256, upload.store)
    target.parent.mkdir(exist_ok=True, mode=0o700)
    upload.draft.replace(target)
