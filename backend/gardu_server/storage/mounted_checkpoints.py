"""A job's checkpoints on a shared mount. The server cannot reach them, so nodes measure and delete.

A size arrives as an attempt ends, when it is too late to take `billing.lock`. So it is only
noted then, and `count_measured` brings it to the meter.
"""

from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy import ColumnElement, func, select, update
from sqlalchemy.orm import InstrumentedAttribute

from gardu.protocol.agent import MOST_CHECKPOINT_TASKS, CheckpointResult, CheckpointTask
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.storage.models import MountedCheckpoints
from gardu_server.storage.volumes import billing

_UNKNOWN_MOUNT = ""  # Release 0.1.0 did not record which one a job saved on.
_BATCH_SIZE = 500


def note(tx: Tx, org_id: str, job_id: str, mount_id: str | None, size_bytes: int | None) -> None:
    """With no size, a node is asked for it."""
    folder = _find_or_add(tx, org_id, job_id, mount_id)
    folder.mount_id, folder.needs_node = mount_id or _UNKNOWN_MOUNT, size_bytes is None
    if size_bytes is not None:
        folder.measured_bytes = size_bytes


def _find_or_add(tx: Tx, org_id: str, job_id: str, mount_id: str | None) -> MountedCheckpoints:
    key = {"job_id": job_id, "org_id": org_id, "mount_id": mount_id or _UNKNOWN_MOUNT}
    tx.insert_if_absent(MountedCheckpoints, **key)
    return tx.get_one(MountedCheckpoints, job_id, with_for_update=True)


def count_measured(platform: Platform) -> bool:
    """Return whether more are waiting."""
    with platform.read() as tx:
        is_new = MountedCheckpoints.measured_bytes != MountedCheckpoints.size_bytes
        due = tx.scalars(select(MountedCheckpoints).where(is_new).limit(_BATCH_SIZE)).all()
    counted = 0
    for found in due:
        with suppress_and_log("counting checkpoints", job_id=found.job_id), platform.write() as tx:
            billing.lock(tx, found.org_id)
            if folder := tx.get(MountedCheckpoints, found.job_id):
                _count(tx, folder)
            counted += 1
    return counted == _BATCH_SIZE


def _count(tx: Tx, folder: MountedCheckpoints) -> None:
    more_bytes, folder.size_bytes = folder.measured_bytes - folder.size_bytes, folder.measured_bytes
    billing.add_bytes(tx, folder.org_id, more_bytes, "checkpoints")


def delete(tx: Tx, org_id: str, job_id: str, mount_id: str | None) -> None:
    """The charge stops now, however long a node takes. The caller holds `billing.lock`."""
    folder = _find_or_add(tx, org_id, job_id, mount_id)
    folder.is_deleted, folder.needs_node, folder.measured_bytes = True, True, 0
    _count(tx, folder)


def are_deleted(tx: Tx, job_id: str) -> bool:
    return bool(tx.scalar(select(MountedCheckpoints.is_deleted).filter_by(job_id=job_id)))


def size_bytes_of(job_id: InstrumentedAttribute[str]) -> ColumnElement[int]:
    size_bytes = select(MountedCheckpoints.measured_bytes).filter_by(job_id=job_id)
    return func.coalesce(size_bytes.scalar_subquery(), 0)


def count_tasks(tx: Tx) -> int:
    """On every mount. It may be a few seconds old."""
    query = select(func.count()).where(MountedCheckpoints.needs_node)
    return int(tx.platform.cached("mounts", timedelta(seconds=5), lambda: tx.scalar(query) or 0))


def tasks(tx: Tx, mount_id: str, after_job_id: str) -> list[CheckpointTask]:
    query = select(MountedCheckpoints).where(
        MountedCheckpoints.needs_node,
        MountedCheckpoints.mount_id.in_([mount_id, _UNKNOWN_MOUNT]),
        MountedCheckpoints.job_id > after_job_id,
    )
    found = tx.scalars(query.order_by(MountedCheckpoints.job_id).limit(MOST_CHECKPOINT_TASKS))
    return [CheckpointTask(job_id=one.job_id, should_delete=one.is_deleted) for one in found]


def to_delete(tx: Tx, mount_id: str) -> dict[str, str]:
    """The jobs, each with its organisation, for a mount on which no agent can do it."""
    query = select(MountedCheckpoints.job_id, MountedCheckpoints.org_id)
    query = query.filter_by(needs_node=True, is_deleted=True, mount_id=mount_id)
    oldest = query.order_by(MountedCheckpoints.job_id).limit(MOST_CHECKPOINT_TASKS)
    return dict(tx.execute(oldest).all())


def record_results(tx: Tx, mount_id: str, results: Sequence[CheckpointResult]) -> None:
    """A result counts only if it answers what is still being asked."""
    for result in results:
        # If it is not known which mount has the folder, one that lacks it says nothing.
        mount_ids = [mount_id, _UNKNOWN_MOUNT] if result.was_found else [mount_id]
        asked = update(MountedCheckpoints).where(MountedCheckpoints.mount_id.in_(mount_ids))
        asked = asked.filter_by(job_id=result.job_id, needs_node=True, is_deleted=result.is_deleted)
        size_bytes = 0 if result.is_deleted else result.size_bytes
        tx.change(asked.values(needs_node=False, mount_id=mount_id, measured_bytes=size_bytes))
