"""Deletes the rows and the chunks that nothing has used for a while."""

from collections import defaultdict
from datetime import timedelta

from sqlalchemy import delete, func, literal, select, tuple_, update

from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.storage import stores
from gardu_server.storage.models import Chunk, File, Pack, Pin, Space, UnusedBlob, Volume
from gardu_server.storage.volumes import billing, chunks, packs, versions
from gardu_server.storage.volumes.chunks import State

_PIN_LIFETIME = timedelta(days=7)
_DELETE_AGAIN = timedelta(minutes=10)
_BATCH_SIZE = 500


def delete_expired(platform: Platform) -> bool:
    """Return whether more is waiting."""
    with platform.write() as tx:
        tx.change(delete(Pin).where(Pin.at <= tx.now - _PIN_LIFETIME))
    has_more = [_release_rest(platform), _delete_files(platform)]
    # Packs come last, so that each is rewritten once for all the chunks that it loses.
    return _delete_chunks(platform) or packs.review_due(platform) or any(has_more)


def _release_rest(platform: Platform) -> bool:
    with platform.read() as tx:
        due = tx.rows(select(Volume.id, Volume.org_id).where(Volume.needs_release).limit(1)).all()
    for volume_id, org_id in due:
        with platform.write() as tx:
            billing.lock(tx, org_id)
            volume = tx.get_one(Volume, volume_id)
            is_deleted = not (volume.name or volume.job_id or volume.outputs_job_id)
            (versions.dismantle if is_deleted else versions.release)(tx, volume)
    return bool(due)


def _delete_files(platform: Platform) -> bool:
    with platform.read() as tx:
        query = select(Volume.org_id, File.volume_id, File.path, File.born, File.died).join(Volume)
        due = tx.rows(query.where(File.expires_at <= tx.now).limit(10 * _BATCH_SIZE)).all()
    by_volume = defaultdict(list)
    for row in due:
        by_volume[row.org_id, row.volume_id].append(row)
    for (org_id, volume_id), rows in by_volume.items():
        with platform.write() as tx:
            billing.lock(tx, org_id)
            volume = tx.get_one(Volume, volume_id)
            volume.forgotten_version = max(volume.forgotten_version, *(row.died for row in rows))
            for batch in chunks.batches(rows):
                keys = tuple_(File.path, File.born).in_([(row.path, row.born) for row in batch])
                paths = File.path.in_([row.path for row in batch])  # For SQLite to use the index.
                tx.change(delete(File).where(File.volume_id == volume_id, paths, keys))
    return len(due) == 10 * _BATCH_SIZE


def _delete_chunks(platform: Platform) -> bool:
    with platform.read() as tx:
        query = select(Space, Chunk.sha256, Chunk.pack_id).join(Chunk)
        query = query.where(Chunk.expires_at <= tx.now).order_by(Chunk.expires_at)
        due = tx.execute(query.limit(_BATCH_SIZE)).all()
    packed = defaultdict(list)
    for space, sha256, pack_id in due:
        if pack_id:
            packed[space].append(sha256)
            continue
        with suppress_and_log("deleting a chunk", space_id=space.id):
            _delete_object(platform, space, sha256)
    for space, checksums in packed.items():
        with platform.write() as tx:
            billing.lock(tx, space.org_id)
            _take_from_packs(tx, space.id, checksums)
    return len(due) == _BATCH_SIZE


def _take_from_packs(tx: Tx, space_id: str, checksums: list[str]) -> None:
    gone = [Chunk.space_id == space_id, Chunk.sha256.in_(checksums)]
    gone += [Chunk.expires_at <= tx.now, Chunk.pack_id.is_not(None)]
    unfinished = select(func.sum(Chunk.size_bytes)).where(*gone, Chunk.state == State.NEW)
    tx.get_one(Space, space_id).unfinished_bytes -= int(tx.scalar(unfinished) or 0)
    holders = update(Pack).where(Pack.id.in_(select(Chunk.pack_id).where(*gone)))
    # As a condition, it would lead SQLite through every pack that has no such time.
    review_at = func.coalesce(Pack.review_at, literal(tx.now, Pack.review_at.type))
    tx.change(holders.values(review_at=review_at))
    tx.change(delete(Chunk).where(*gone))


def _delete_object(platform: Platform, space: Space, sha256: str) -> None:
    with platform.write() as tx:
        billing.lock(tx, space.org_id)
        chunk = tx.get(Chunk, (space.id, sha256))
        if chunk is None or chunk.pack_id or chunk.expires_at is None or chunk.expires_at > tx.now:
            return
        if not chunk.object_id:  # Uploaded code may be the same object.
            key = {"org_id": space.org_id, "store": space.store or "", "sha256": sha256}
            tx.insert_if_absent(UnusedBlob, **key, expires_at=tx.now)
            tx.delete(chunk)
            return
        _mark_deleting(tx, chunk)
    store = stores.named(platform.settings, space.store)
    store.delete(chunks.own_key(space, sha256, chunk.object_id))
    with platform.write() as tx:
        tx.change(
            delete(Chunk).filter_by(space_id=space.id, sha256=sha256, object_id=chunk.object_id)
        )


def _mark_deleting(tx: Tx, chunk: Chunk) -> None:
    if chunk.state in (State.ARRIVING, State.NEW):
        tx.get_one(Space, chunk.space_id).unfinished_bytes -= chunk.size_bytes
    chunk.state, chunk.expires_at = State.DELETING, tx.now + _DELETE_AGAIN


def drop_if_unused(tx: Tx, sha256: str) -> bool:
    """In a backup, of a chunk or pack that expired while it was made. False if a file needs it."""
    in_pack = Chunk.pack_id.in_(select(Pack.id).filter_by(sha256=sha256))
    found = tx.scalars(select(Chunk).where((Chunk.sha256 == sha256) | in_pack)).all()
    if not found or any(chunk.uses for chunk in found):
        return False
    for chunk in found:
        _mark_deleting(tx, chunk)
        if chunk.pack_id:
            tx.get_one(Pack, chunk.pack_id).review_at = tx.now
            tx.delete(chunk)
    return True
