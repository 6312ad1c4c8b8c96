"""Folders on shared mounts. The server cannot reach them, so it asks the mount's nodes."""

import zlib
from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy import select, update

from gardu.protocol.agent import MOST_MOUNT_TASKS, MountResult, MountTask
from gardu_server.core.platform import Tx
from gardu_server.storage.models import Mirror

_UNKNOWN_MOUNT = ""  # Release 0.1.0 did not record which one a job saved on.
_ASKED = {"request_number": Mirror.request_number + 1, "needs_node": True}


def add(tx: Tx, org_id: str, subject_id: str, mount_id: str | None) -> None:
    """From now on, a node of that mount keeps the folder in step."""
    key = {"subject_id": subject_id, "mount_id": mount_id or _UNKNOWN_MOUNT}
    tx.insert_if_absent(Mirror, **key, org_id=org_id)


def request_fetch(tx: Tx, volume_id: str) -> None:
    """For a new version, on every mount."""
    tx.change(update(Mirror).filter_by(subject_id=volume_id).values(_ASKED))


def request_scan(tx: Tx, subject_id: str, mount_id: str | None) -> None:
    """For what a node has written there and may not have saved."""
    which = {"subject_id": subject_id, "mount_id": mount_id or _UNKNOWN_MOUNT}
    tx.change(update(Mirror).filter_by(**which).values(_ASKED | {"needs_scan": True}))


def delete(tx: Tx, subject_id: str) -> None:
    """On every mount, however long its nodes take."""
    tx.change(update(Mirror).filter_by(subject_id=subject_id).values(_ASKED | {"is_deleted": True}))


def of_subject(tx: Tx, subject_id: str) -> Sequence[Mirror]:
    return tx.scalars(select(Mirror).filter_by(subject_id=subject_id)).all()


def are_deleted(tx: Tx, subject_id: str) -> bool:
    return any(mirror.is_deleted for mirror in of_subject(tx, subject_id))


def org_id_on(tx: Tx, mount_id: str, subject_id: str) -> str | None:
    """None unless that mount has the folder."""
    for mirror in of_subject(tx, subject_id):
        if mirror.mount_id in (mount_id, _UNKNOWN_MOUNT) and not mirror.is_deleted:
            return mirror.org_id
    return None


def checksum_of_requests(tx: Tx) -> int:
    """Of those that wait, on every mount, or 0 with none. It may be a second old.

    A count would stay the same when one is done and another is made, and no node would look.
    """
    query = select(Mirror.subject_id, Mirror.mount_id, Mirror.request_number)

    def checksum() -> int:
        waiting = sorted(map(tuple, tx.rows(query.where(Mirror.needs_node))))
        return zlib.crc32(repr(waiting).encode()) + 1 if waiting else 0

    return int(tx.platform.cached("mounts", timedelta(seconds=1), checksum))


def tasks(tx: Tx, mount_id: str, after_id: str = "", *, to_delete: bool = False) -> list[MountTask]:
    query = select(Mirror).where(Mirror.needs_node, Mirror.subject_id > after_id)
    if to_delete:  # For a mount on which no agent can do it.
        query = query.filter_by(is_deleted=True, mount_id=mount_id)
    query = query.where(Mirror.mount_id.in_([mount_id, _UNKNOWN_MOUNT]))
    return [
        MountTask(
            subject_id=mirror.subject_id,
            org_id=mirror.org_id,
            request_number=mirror.request_number,
            needs_scan=mirror.needs_scan,
            should_delete=mirror.is_deleted,
        )
        for mirror in tx.scalars(query.order_by(Mirror.subject_id).limit(MOST_MOUNT_TASKS))
    ]


def record_result(tx: Tx, mount_id: str, result: MountResult) -> None:
    """It counts only if nothing more has been asked meanwhile."""
    # If it is not known which mount has the folder, one that lacks it says nothing.
    mount_ids = [mount_id, _UNKNOWN_MOUNT] if result.was_found else [mount_id]
    asked = update(Mirror).where(Mirror.mount_id.in_(mount_ids))
    task = result.task
    asked = asked.filter_by(subject_id=task.subject_id, request_number=task.request_number)
    tx.change(asked.values(needs_node=False, needs_scan=False))
