"""Small chunks, many in one object, since a store takes about as long for any small object."""

from collections.abc import Iterator, Mapping
from datetime import timedelta

from sqlalchemy import bindparam, delete, select, update

from gardu_server.core.ids import new_id
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.storage import blobs, stores
from gardu_server.storage.models import Chunk, Pack, Space
from gardu_server.storage.volumes import billing

_LONGEST_UPLOAD = timedelta(days=1)
_REVIEW_AGAIN = timedelta(minutes=10)
_BATCH_SIZE = 20
_MOVE = (
    update(Chunk)
    .where(Chunk.space_id == bindparam("space"), Chunk.sha256 == bindparam("checksum"))
    .where(Chunk.pack_id == bindparam("old"))
    .values(pack_id=bindparam("new"), pack_offset=bindparam("offset"))
)


def key_of(space: Space, pack_id: str) -> str:
    return f"{space.org_id}/packs/{pack_id[-2:]}/{pack_id}"


def write(
    platform: Platform, space: Space, pieces: Mapping[str, bytes]
) -> tuple[str, dict[str, int]]:
    """Return its id and each piece's offset. It is deleted in a day, unless chunks come to name it.

    The row comes before the object, so that no crash leaves an object that nothing names.
    """
    pack_id, offsets, offset = new_id("pack"), {}, 0
    for sha256, data in pieces.items():
        offsets[sha256] = offset
        offset += len(data)
    with blobs.drafting(platform.settings, space.store) as upload:
        upload.write(b"".join(pieces.values()))
        with platform.write() as tx:
            facts = {"sha256": upload.sha256, "size_bytes": upload.size_bytes}
            tx.add(Pack(id=pack_id, space_id=space.id, review_at=tx.now + _LONGEST_UPLOAD, **facts))
        stores.named(platform.settings, space.store).put(key_of(space, pack_id), upload.draft)
    return pack_id, offsets


def settle(tx: Tx, pack_id: str, *, is_all_used: bool) -> None:
    """In the transaction that makes chunks name it."""
    tx.get_one(Pack, pack_id).review_at = None if is_all_used else tx.now


def every_blob(tx: Tx) -> Iterator[tuple[str, blobs.Blob]]:
    is_used = select(Chunk).where(Chunk.pack_id == Pack.id).exists()
    query = select(Space, Pack).join(Pack).where(is_used)
    for space, pack in tx.execute(query.execution_options(yield_per=1000)):
        yield pack.sha256, blobs.Blob(space.store, key_of(space, pack.id), pack.size_bytes)


def review_due(platform: Platform) -> bool:
    """Rewrite packs without their deleted chunks. Return whether more are waiting."""
    with platform.read() as tx:
        query = select(Space, Pack).join(Pack).where(Pack.review_at <= tx.now)
        due = tx.execute(query.order_by(Pack.review_at).limit(_BATCH_SIZE)).all()
    for space, pack in due:
        with suppress_and_log("reviewing a pack", pack_id=pack.id):
            _review(platform, space, pack)
    return len(due) == _BATCH_SIZE


def _review(platform: Platform, space: Space, pack: Pack) -> None:
    store, key = stores.named(platform.settings, space.store), key_of(space, pack.id)
    with platform.write() as tx:
        claim = update(Pack).where(Pack.id == pack.id, Pack.review_at <= tx.now)
        if not tx.change(claim.values(review_at=tx.now + _REVIEW_AGAIN)):
            return
        places = select(Chunk.sha256, Chunk.pack_offset, Chunk.size_bytes).filter_by(
            pack_id=pack.id
        )
        kept = tx.rows(places.order_by(Chunk.pack_offset)).all()
    if not kept:
        store.delete(key)
        with platform.write() as tx:
            tx.change(delete(Pack).filter_by(id=pack.id))
        return
    data = b"".join(store.read(key))
    pieces = {sha256: data[offset : offset + size_bytes] for sha256, offset, size_bytes in kept}
    new_id_, offsets = write(platform, space, pieces)
    with platform.write() as tx:
        billing.lock(tx, space.org_id)
        same = {"space": space.id, "old": pack.id, "new": new_id_}
        moves = [same | {"checksum": sha256, "offset": at} for sha256, at in offsets.items()]
        settle(tx, new_id_, is_all_used=tx.change(_MOVE, moves) == len(moves))
        # A download or a backup may still be reading it.
        tx.get_one(Pack, pack.id).review_at = tx.now + blobs.DELETE_DELAY
