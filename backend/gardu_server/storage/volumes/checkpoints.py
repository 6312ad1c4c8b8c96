"""A job's checkpoints where its nodes share no mount: a volume with no name.

The nodes write to it in rounds. A snapshot marks the last round that all of them finished, and
only that is ever read.
"""

from datetime import datetime

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import InstrumentedAttribute

from gardu_server.core.platform import Tx
from gardu_server.storage.models import Snapshot, Space, Volume
from gardu_server.storage.volumes import files

_COMPLETE = "whole"  # The snapshot's name.


def of_job(tx: Tx, job_id: str) -> Volume | None:
    return tx.scalar(select(Volume).filter_by(job_id=job_id))


def create(tx: Tx, org_id: str, job_id: str, region: str) -> Volume:
    return files.new_volume(tx, org_id, region, is_billed=False, job_id=job_id, review_at=tx.now)


def complete_version(tx: Tx, volume: Volume) -> int:
    snapshot = tx.get(Snapshot, (volume.id, _COMPLETE))
    return snapshot.version if snapshot else 0


def region_of(tx: Tx, job_id: str) -> str | None:
    """None if it has stored none, or they have been deleted."""
    volume = of_job(tx, job_id)
    return volume.region if volume and complete_version(tx, volume) else None


def mark_complete(tx: Tx, job_id: str) -> None:
    if volume := of_job(tx, job_id):
        files.take_snapshot(tx, volume, _COMPLETE)
        files.release(tx, volume)


def size_bytes_of(job_id: InstrumentedAttribute[str]) -> ColumnElement[int]:
    size_bytes = select(Space.stored_bytes).join(Volume).where(Volume.job_id == job_id)
    return func.coalesce(size_bytes.scalar_subquery(), 0)


def delete(tx: Tx, job_id: str) -> None:
    if volume := of_job(tx, job_id):
        volume.review_at = None
        files.clear(tx, volume)


def due_for_review(tx: Tx) -> dict[str, str]:
    """The jobs whose checkpoints may have expired, each with its organisation."""
    due = tx.scalars(select(Volume).where(Volume.review_at <= tx.now))
    return {str(volume.job_id): volume.org_id for volume in due}


def delete_if_expired(tx: Tx, job_id: str, expires_at: datetime) -> None:
    volume = tx.scalars(select(Volume).filter_by(job_id=job_id)).one()
    volume.review_at = expires_at
    if expires_at <= tx.now:
        delete(tx, job_id)
