"""A job's checkpoints in the store: a volume with no name.

Nodes that share no mount write to it in rounds. A snapshot marks the last round that all of them
finished, and only that is ever read. Otherwise it is a copy of the job's folder on the mount.
"""

from collections.abc import Collection
from datetime import datetime

from sqlalchemy import ColumnElement, func, or_, select
from sqlalchemy.orm import InstrumentedAttribute

from gardu_server.core.platform import Tx
from gardu_server.storage.models import File, Snapshot, Space, Volume
from gardu_server.storage.volumes import mounts, versions

_COMPLETE = "whole"  # The snapshot's name.


def of_job(tx: Tx, job_id: str) -> Volume | None:
    return tx.scalar(select(Volume).filter_by(job_id=job_id))


def complete_version(tx: Tx, volume: Volume) -> int:
    snapshot = tx.get(Snapshot, (volume.id, _COMPLETE))
    return snapshot.version if snapshot else 0


def readable_version(tx: Tx, volume: Volume) -> int:
    """For its owner to list and download."""
    is_on_mount = bool(mounts.of_subject(tx, str(volume.job_id)))
    return complete_version(tx, volume) or (volume.version if is_on_mount else 0)


def resumable_version(tx: Tx, volume: Volume) -> int:
    """Not the copy of a folder whose last changes may be missing."""
    if are_being_copied(tx, str(volume.job_id)):
        return complete_version(tx, volume)
    return readable_version(tx, volume)


def are_being_copied(tx: Tx, job_id: str) -> bool:
    return any(mirror.needs_scan for mirror in mounts.of_subject(tx, job_id))


def region_of(tx: Tx, job_id: str) -> str | None:
    """None if it has stored none in rounds, or they have been deleted."""
    volume = of_job(tx, job_id)
    return volume.region if volume and complete_version(tx, volume) else None


def paths_named(tx: Tx, job_id: str, folder: str, names: Collection[str]) -> list[str]:
    """Below that folder, among those that their owner can list."""
    volume = of_job(tx, job_id)
    if volume is None:
        return []
    query = versions.at(volume, readable_version(tx, volume), folder).with_only_columns(File.path)
    ends = [File.path.endswith(f"/{name}", autoescape=True) for name in names]
    return list(tx.scalars(query.where(or_(File.path.in_(names), *ends))))


def mark_complete(tx: Tx, job_id: str) -> None:
    if volume := of_job(tx, job_id):
        versions.take_snapshot(tx, volume, _COMPLETE)
        versions.release(tx, volume)


def size_bytes_of(job_id: InstrumentedAttribute[str]) -> ColumnElement[int]:
    size_bytes = select(Space.stored_bytes).join(Volume).where(Volume.job_id == job_id)
    return func.coalesce(size_bytes.scalar_subquery(), 0)


def delete(tx: Tx, job_id: str) -> None:
    if volume := of_job(tx, job_id):
        volume.review_at = None
        versions.clear(tx, volume)


def due_for_review(tx: Tx) -> dict[str, str]:
    """The jobs whose checkpoints may have expired, each with its organisation."""
    due = tx.scalars(select(Volume).where(Volume.review_at <= tx.now))
    return {str(volume.job_id): volume.org_id for volume in due}


def delete_if_expired(tx: Tx, job_id: str, expires_at: datetime) -> None:
    volume = tx.scalars(select(Volume).filter_by(job_id=job_id)).one()
    volume.review_at = expires_at
    if expires_at <= tx.now:
        delete(tx, job_id)
