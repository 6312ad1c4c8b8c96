"""Chunks of files: uploaded, reference-counted, and deleted a while after their last use."""

from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator
from datetime import timedelta
from enum import StrEnum
from typing import TypeVar

from anyio import to_thread
from sqlalchemy import delete, select

from gardu.files.chunks import DAMAGED, MAX_FILE_BYTES
from gardu.messages import Message
from gardu_server.core.errors import Invalid, NotFound, QuotaExceeded, Unavailable
from gardu_server.core.ids import new_id
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.storage import blobs, stores
from gardu_server.storage.models import Chunk, Space
from gardu_server.storage.volumes import billing

DELETE_DELAY = timedelta(hours=1)  # For a node that is staging a file when it is removed.
_RESUMABLE = timedelta(days=1)
_DELETE_AGAIN = timedelta(minutes=10)
_BATCH_SIZE = 500
_Item = TypeVar("_Item")


class State(StrEnum):
    ARRIVING = "arriving"
    NEW = "new"  # No file has used it yet.
    KEPT = "kept"
    DELETING = "doomed"


_IS_STORED = Chunk.state.in_([State.NEW, State.KEPT])


def batches(items: Collection[_Item]) -> Iterator[list[_Item]]:
    """Few enough for one `IN`."""
    listed = list(items)
    return (listed[start : start + _BATCH_SIZE] for start in range(0, len(listed), _BATCH_SIZE))


def present(tx: Tx, space: Space, checksums: Collection[str]) -> dict[str, Chunk]:
    stored = select(Chunk).where(Chunk.space_id == space.id, _IS_STORED)
    return {
        chunk.sha256: chunk
        for batch in batches(checksums)
        for chunk in tx.scalars(stored.where(Chunk.sha256.in_(batch)))
    }


def blob_of(tx: Tx, space: Space, sha256: str) -> blobs.Blob:
    chunk = present(tx, space, [sha256]).get(sha256)
    if chunk is None:
        raise NotFound(Message("storage.noun_chunk"))
    return _blob(space, chunk)


def every_blob(tx: Tx) -> Iterator[tuple[str, blobs.Blob]]:
    query = select(Space, Chunk).join(Chunk).where(_IS_STORED)
    for space, chunk in tx.execute(query.execution_options(yield_per=1000)):
        yield chunk.sha256, _blob(space, chunk)


def drop_if_unused(tx: Tx, sha256: str) -> bool:
    """In a backup, of a chunk that expired while it was made. False if a file needs it."""
    found = tx.scalars(select(Chunk).filter_by(sha256=sha256)).all()
    if not found or any(chunk.uses for chunk in found):
        return False
    for chunk in found:
        _mark_deleting(tx, chunk)
    return True


def _mark_deleting(tx: Tx, chunk: Chunk) -> None:
    if chunk.state in (State.ARRIVING, State.NEW):
        tx.get_one(Space, chunk.space_id).unfinished_bytes -= chunk.size_bytes
    chunk.state, chunk.expires_at = State.DELETING, tx.now + _DELETE_AGAIN


def _blob(space: Space, chunk: Chunk) -> blobs.Blob:
    key = f"{space.org_id}/chunks/{chunk.sha256[:2]}/{chunk.sha256}.{chunk.object_id}"
    return blobs.Blob(space.store, key, chunk.size_bytes)


async def receive(
    platform: Platform, space: Space, sha256: str, body: AsyncIterator[bytes], is_jobs: bool
) -> None:
    async with blobs.receive(platform.settings, body, space.store) as upload:
        if upload.sha256 != sha256:
            raise Invalid("body", Message("storage.checksum_mismatch"), code=DAMAGED)
        await to_thread.run_sync(store, platform, space, upload, is_jobs)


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
        stores.named(platform.settings, space.store).put(_blob(space, chunk).key, upload.draft)
        with platform.write() as tx:
            billing.lock(tx, space.org_id)
            chunk = tx.get_one(Chunk, key)
            if chunk.state == State.ARRIVING:
                chunk.state = State.NEW


def _admit(tx: Tx, space: Space, upload: blobs.Upload, is_jobs: bool) -> Chunk:
    space.unfinished_bytes += upload.size_bytes
    if space.is_billed and not is_jobs:
        stored_bytes = billing.usage(tx, space.org_id).stored_bytes
        billing.require_funds(tx, space.org_id, stored_bytes + space.unfinished_bytes)
    limit_bytes = billing.limit_bytes(tx, space, is_jobs)
    max_bytes = 2 * (MAX_FILE_BYTES if limit_bytes is None else limit_bytes)
    if space.unfinished_bytes > max_bytes:
        raise QuotaExceeded(Message("storage.unfinished_uploads", limit=max_bytes))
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
    more_bytes = 0
    changed = [sha256 for sha256, count in uses.items() if count]
    for chunk in present(tx, space, changed).values():
        if chunk.state == State.NEW:
            chunk.state = State.KEPT
            space.unfinished_bytes -= chunk.size_bytes
        was_used = chunk.uses > 0
        chunk.uses += uses[chunk.sha256]
        more_bytes += chunk.size_bytes * ((chunk.uses > 0) - was_used)
        chunk.expires_at = None if chunk.uses else tx.now + DELETE_DELAY
    space.stored_bytes += more_bytes
    billing.add_bytes(tx, space.org_id, more_bytes, None if space.is_billed else "checkpoints")


def delete_expired(platform: Platform) -> bool:
    """Return whether more are waiting."""
    with platform.read() as tx:
        query = select(Space, Chunk.sha256).join(Chunk).where(Chunk.expires_at <= tx.now)
        due = tx.execute(query.order_by(Chunk.expires_at).limit(_BATCH_SIZE)).all()
    for space, sha256 in due:
        with suppress_and_log("deleting a chunk", space_id=space.id):
            _delete(platform, space, sha256)
    return len(due) == _BATCH_SIZE


def _delete(platform: Platform, space: Space, sha256: str) -> None:
    with platform.write() as tx:
        billing.lock(tx, space.org_id)
        chunk = tx.get(Chunk, (space.id, sha256))
        if chunk is None or chunk.expires_at is None or chunk.expires_at > tx.now:
            return
        _mark_deleting(tx, chunk)
    stores.named(platform.settings, space.store).delete(_blob(space, chunk).key)
    with platform.write() as tx:
        tx.change(
            delete(Chunk).filter_by(space_id=space.id, sha256=sha256, object_id=chunk.object_id)
        )
