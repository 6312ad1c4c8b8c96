"""Deletes the objects that no code, and no output of 0.1.0, names any more.

An object is named by its content, so several rows may share it, and it may be uploaded again
just as it is being deleted. A row in `unused_blobs`, under `billing.lock`, settles that race.
"""

from datetime import timedelta

from sqlalchemy import delete, select

from gardu.messages import Message
from gardu_server.core.errors import Unavailable
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.storage import blobs, stores
from gardu_server.storage.models import Chunk, Code, Space, UnusedBlob
from gardu_server.storage.volumes import billing

_LONGEST_UPLOAD = timedelta(days=1)
_DELETE_AGAIN = timedelta(minutes=10)
_BATCH_SIZE = 500


def expect(tx: Tx, org_id: str, upload: blobs.Upload) -> None:
    """Before the object is put, so that no crash or refusal leaves one that nothing names."""
    unused = _find(tx, org_id, upload)
    if unused is None:
        unused = UnusedBlob(org_id=org_id, store=upload.store or "", sha256=upload.sha256)
        tx.add(unused)
    unused.expires_at = tx.now + _LONGEST_UPLOAD


def use(tx: Tx, org_id: str, upload: blobs.Upload) -> None:
    """In the transaction that adds the row which names it."""
    if unused := _find(tx, org_id, upload):
        tx.delete(unused)


def _find(tx: Tx, org_id: str, upload: blobs.Upload) -> UnusedBlob | None:
    unused = tx.get(UnusedBlob, (org_id, upload.store or "", upload.sha256))
    if unused and unused.is_deleting:
        raise Unavailable(Message("storage.blob_being_deleted"))
    return unused


def delete_code(tx: Tx, code: Code) -> None:
    key = {"org_id": code.org_id, "store": "", "sha256": code.sha256}
    tx.insert_if_absent(UnusedBlob, **key, expires_at=tx.now + blobs.DELETE_DELAY)
    tx.delete(code)


def delete_expired(platform: Platform) -> bool:
    """Return whether more are waiting."""
    with platform.read() as tx:
        query = select(UnusedBlob).where(UnusedBlob.expires_at <= tx.now)
        due = tx.scalars(query.order_by(UnusedBlob.expires_at).limit(_BATCH_SIZE)).all()
    for unused in due:
        with suppress_and_log("deleting a file", org_id=unused.org_id):
            _delete(platform, unused.org_id, unused.store, unused.sha256)
    return len(due) == _BATCH_SIZE


def _delete(platform: Platform, org_id: str, store: str, sha256: str) -> None:
    with platform.write() as tx:
        billing.lock(tx, org_id)
        unused = tx.get(UnusedBlob, (org_id, store, sha256))
        if unused is None or unused.expires_at > tx.now:
            return
        if _is_named(tx, org_id, sha256, store or None):
            tx.delete(unused)
            return
        unused.is_deleting, unused.expires_at = True, tx.now + _DELETE_AGAIN
    stores.named(platform.settings, store or None).delete(blobs.named(org_id, sha256, 0).key)
    with platform.write() as tx:
        key = {"org_id": org_id, "store": store, "sha256": sha256}
        tx.change(delete(UnusedBlob).filter_by(**key, is_deleting=True))


def _is_named(tx: Tx, org_id: str, sha256: str, store: str | None) -> bool:
    """In this store, or in one that has the same address under another name."""
    in_outputs = select(Space.store).filter_by(org_id=org_id, holds_outputs=True).join(Chunk)
    names = set(tx.scalars(in_outputs.filter_by(sha256=sha256, object_id="")))
    if tx.scalar(select(Code.id).filter_by(org_id=org_id, sha256=sha256)):
        names.add(None)
    address = stores.address_of(tx.settings, store)
    return any(stores.address_of(tx.settings, name) == address for name in names)
