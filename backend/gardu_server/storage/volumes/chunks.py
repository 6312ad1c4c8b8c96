"""Chunks of files: stored, read and reference-counted."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from datetime import timedelta
from enum import StrEnum
from itertools import chain, groupby
from typing import Any, TypeVar

from anyio import to_thread
from fastapi.responses import StreamingResponse
from sqlalchemy import bindparam, insert, select, update

from gardu.files.chunks import (
    CHUNK_BYTES,
    DAMAGED,
    LENGTH_BYTES,
    MAX_FILE_BYTES,
    MOST_SMALL_CHUNKS,
    SMALL_BYTES,
)
from gardu.messages import Message
from gardu_server.core.errors import Invalid, NotFound, QuotaExceeded, Unavailable
from gardu_server.core.ids import new_id
from gardu_server.core.platform import Platform, Tx
from gardu_server.http import downloads
from gardu_server.storage import blobs, stores
from gardu_server.storage.models import Chunk
from gardu_server.storage.models import Space as Space
from gardu_server.storage.volumes import billing, packs

_RESUMABLE = timedelta(days=1)
_BATCH_SIZE = 500
_Item = TypeVar("_Item")


class State(StrEnum):
    ARRIVING = "arriving"
    NEW = "new"  # No file has used it yet.
    KEPT = "kept"
    DELETING = "doomed"


_STORED = State.NEW, State.KEPT
_FIND = (
    select(Chunk.sha256, Chunk.size_bytes, Chunk.state, Chunk.uses)
    .add_columns(Chunk.object_id, Chunk.pack_id, Chunk.pack_offset)
    .where(Chunk.space_id == bindparam("space_id"))
    .where(Chunk.sha256.in_(bindparam("checksums", expanding=True)))
)
_UPDATE = update(Chunk).where(
    Chunk.space_id == bindparam("space"), Chunk.sha256.in_(bindparam("checksums", expanding=True))
)


def batches(items: Collection[_Item]) -> Iterator[list[_Item]]:
    """Few enough for one `IN`."""
    listed = list(items)
    return (listed[start : start + _BATCH_SIZE] for start in range(0, len(listed), _BATCH_SIZE))


def _rows(tx: Tx, space: Space, checksums: Collection[str]) -> dict[str, Any]:
    return {
        row.sha256: row
        for batch in batches(checksums)
        for row in tx.rows(_FIND, {"space_id": space.id, "checksums": batch})
    }


def _update(tx: Tx, space: Space, checksums: Collection[str], **columns: object) -> None:
    for batch in batches(checksums):
        tx.change(_UPDATE, {"space": space.id, "checksums": batch, **columns})


def present(tx: Tx, space: Space, checksums: Collection[str]) -> dict[str, Any]:
    """Their rows, as plain columns."""
    return {sha: row for sha, row in _rows(tx, space, checksums).items() if row.state in _STORED}


def own_key(space: Space, sha256: str, object_id: str) -> str:
    if not object_id:
        return blobs.named(space.org_id, sha256, 0).key
    return f"{space.org_id}/chunks/{sha256[:2]}/{sha256}.{object_id}"


def every_blob(tx: Tx) -> Iterator[tuple[str, blobs.Blob]]:
    query = (
        select(Space, Chunk).join(Chunk).where(Chunk.state.in_(_STORED), Chunk.pack_id.is_(None))
    )
    for space, chunk in tx.execute(query.execution_options(yield_per=1000)):
        key = own_key(space, chunk.sha256, chunk.object_id)
        yield chunk.sha256, blobs.Blob(space.store, key, chunk.size_bytes)
    yield from packs.every_blob(tx)


def read(platform: Platform, space: Space, checksums: Sequence[str]) -> Iterator[bytes]:
    """Their bytes, in this order. It raises at once if the first of them cannot be had."""
    pieces = (piece for batch in batches(checksums) for piece in _read(platform, space, batch))
    return chain([next(pieces, b"")], pieces)


def download(platform: Platform, space: Space, checksums: Sequence[str]) -> StreamingResponse:
    with platform.read() as tx:
        found = present(tx, space, set(checksums))
    size_bytes = sum(found[sha256].size_bytes for sha256 in checksums if sha256 in found)
    return downloads.send(read(platform, space, checksums), size_bytes, None)


def _read(platform: Platform, space: Space, checksums: Sequence[str]) -> Iterator[bytes]:
    with platform.read() as tx:
        found = present(tx, space, set(checksums))
    if not found.keys() >= set(checksums):
        raise NotFound(Message("storage.noun_chunk"))
    store = stores.named(platform.settings, space.store)
    for pack_id, neighbours in groupby(map(found.__getitem__, checksums), lambda row: row.pack_id):
        rows = list(neighbours)
        if pack_id is None:
            for row in rows:
                yield from store.read(own_key(space, row.sha256, row.object_id))
            continue
        spans = [(row.pack_offset, row.pack_offset + row.size_bytes) for row in rows]
        first, last = min(start for start, _ in spans), max(end for _, end in spans)
        data = b"".join(store.read(packs.key_of(space, pack_id), first, last - first))
        together = bytearray()
        for start, end in spans:
            together += data[start - first : end - first]
            if len(together) >= stores.PIECE_BYTES:
                yield bytes(together)
                together.clear()
        yield bytes(together)


async def receive(
    platform: Platform, space: Space, sha256: str, body: AsyncIterator[bytes], is_jobs: bool
) -> None:
    async with blobs.receive(platform.settings, body, space.store) as upload:
        if upload.sha256 != sha256:
            raise Invalid("body", Message("storage.checksum_mismatch"), code=DAMAGED)
        await to_thread.run_sync(store, platform, space, upload, is_jobs)


async def receive_small(
    platform: Platform, space: Space, body: AsyncIterator[bytes], is_jobs: bool
) -> None:
    """Each comes after its length."""
    together, offset = b"".join([data async for data in body]), 0
    pieces: list[bytes] = []
    while offset < len(together):
        start = offset + LENGTH_BYTES
        offset = start + int.from_bytes(together[offset:start])
        is_well_formed = start < offset <= min(len(together), start + SMALL_BYTES)
        if not is_well_formed or len(pieces) == MOST_SMALL_CHUNKS:
            raise Invalid("body", Message("storage.not_small_chunks", most=MOST_SMALL_CHUNKS))
        pieces.append(together[start:offset])
    await to_thread.run_sync(store_bytes, platform, space, pieces, is_jobs)


async def receive_file(
    platform: Platform, space: Space, body: AsyncIterator[bytes], is_jobs: bool
) -> tuple[list[str], int]:
    """Return its chunks' checksums and its size."""
    checksums, size_bytes = [], 0
    async for data in blobs.in_pieces(body, CHUNK_BYTES):
        checksums += await to_thread.run_sync(store_bytes, platform, space, [data], is_jobs)
        size_bytes += len(data)
    return checksums, size_bytes


def store_bytes(
    platform: Platform, space: Space, pieces: Sequence[bytes], is_jobs: bool = False
) -> list[str]:
    """Each is a chunk. Return their checksums."""
    checksums = [hashlib.sha256(data).hexdigest() for data in pieces]
    left = dict(zip(checksums, pieces, strict=True))
    small = {sha256: data for sha256, data in left.items() if len(data) <= SMALL_BYTES}
    if len(small) > 1:
        for sha256 in _store_together(platform, space, small, is_jobs):
            del left[sha256]
    for data in left.values():
        with blobs.drafting(platform.settings, space.store) as upload:
            upload.write(data)
            store(platform, space, upload, is_jobs)
    return checksums


def _store_together(
    platform: Platform, space: Space, pieces: Mapping[str, bytes], is_jobs: bool
) -> list[str]:
    """Return those that are stored now. Any other is being stored or deleted on its own."""
    with platform.read() as tx:
        _require_room(tx, tx.get_one(Space, space.id), sum(map(len, pieces.values())), is_jobs)
    pack_id, offsets = packs.write(platform, space, pieces)
    with platform.write() as tx:
        billing.lock(tx, space.org_id)
        known, expires_at = _rows(tx, space, pieces), tx.now + _RESUMABLE
        same: dict[str, object] = {"space_id": space.id, "pack_id": pack_id, "object_id": pack_id}
        same |= {"state": State.NEW, "uses": 0, "expires_at": expires_at}
        new = [
            same | {"sha256": sha, "size_bytes": len(data), "pack_offset": offsets[sha]}
            for sha, data in pieces.items()
            if sha not in known
        ]
        if new:
            tx.change(insert(Chunk), new)
        more_bytes = sum(len(data) for sha256, data in pieces.items() if sha256 not in known)
        tx.get_one(Space, space.id).unfinished_bytes += more_bytes
        packs.settle(tx, pack_id, is_all_used=not known)
        stored = [row for row in known.values() if row.state in _STORED]
        _update(tx, space, [row.sha256 for row in stored if not row.uses], expires_at=expires_at)
    return [*(pieces.keys() - known.keys()), *(row.sha256 for row in stored)]


def store(platform: Platform, space: Space, upload: blobs.Upload, is_jobs: bool) -> None:
    """The row comes before the object, so that no crash leaves an object that nothing names."""
    key = space.id, upload.sha256
    with platform.write() as tx:
        billing.lock(tx, space.org_id)
        chunk = tx.get(Chunk, key) or _admit(tx, tx.get_one(Space, space.id), upload, is_jobs)
        if chunk.state == State.DELETING:
            raise Unavailable(Message("storage.chunk_being_deleted"))
        if chunk.expires_at:
            chunk.expires_at = tx.now + _RESUMABLE
    if chunk.state == State.ARRIVING:
        place = own_key(space, chunk.sha256, chunk.object_id)
        stores.named(platform.settings, space.store).put(place, upload.draft)
        with platform.write() as tx:
            billing.lock(tx, space.org_id)
            chunk = tx.get_one(Chunk, key)
            if chunk.state == State.ARRIVING:
                chunk.state = State.NEW


def _require_room(tx: Tx, space: Space, more_bytes: int, is_jobs: bool) -> None:
    unfinished_bytes = space.unfinished_bytes + more_bytes
    if space.is_billed and not is_jobs:
        stored_bytes = billing.usage(tx, space.org_id).stored_bytes
        billing.require_funds(tx, space.org_id, stored_bytes + unfinished_bytes)
    limit_bytes = billing.limit_bytes(tx, space, is_jobs)
    if space.holds_outputs:
        limit_bytes = max(tx.settings.max_output_bytes, MAX_FILE_BYTES)
    max_bytes = 2 * (MAX_FILE_BYTES if limit_bytes is None else limit_bytes)
    if unfinished_bytes > max_bytes:
        raise QuotaExceeded(Message("storage.unfinished_uploads", limit=max_bytes))


def _admit(tx: Tx, space: Space, upload: blobs.Upload, is_jobs: bool) -> Chunk:
    _require_room(tx, space, upload.size_bytes, is_jobs)
    space.unfinished_bytes += upload.size_bytes
    chunk = Chunk(
        space_id=space.id,
        sha256=upload.sha256,
        object_id=new_id("obj"),
        size_bytes=upload.size_bytes,
        state=State.ARRIVING,
        expires_at=tx.now,
    )
    tx.add(chunk)
    return chunk


def count_uses(tx: Tx, space: Space, uses: Counter[str]) -> None:
    """A negative count gives uses back."""
    more_bytes = finished_bytes = 0
    by_total = defaultdict(list)  # Most have the same, and so share a statement.
    for sha256, row in present(tx, space, [sha for sha, count in uses.items() if count]).items():
        if row.state == State.NEW:
            finished_bytes += row.size_bytes
        total = row.uses + uses[sha256]
        more_bytes += row.size_bytes * ((total > 0) - (row.uses > 0))
        by_total[total].append(sha256)
    for total, checksums in by_total.items():
        expires_at = None if total else tx.now + blobs.DELETE_DELAY
        _update(tx, space, checksums, state=State.KEPT, uses=total, expires_at=expires_at)
    space.unfinished_bytes -= finished_bytes
    space.stored_bytes += more_bytes
    if more_bytes and not space.holds_outputs:  # Those count by the size of each file.
        billing.add_bytes(tx, space.org_id, more_bytes, None if space.is_billed else "checkpoints")
