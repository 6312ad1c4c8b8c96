"""A job's checkpoints where its nodes share no mount: a volume with no name.

The nodes write to it in rounds. A snapshot marks the last round that all of them finished, and
only that is ever read.
"""

from datetime import timedelta

from sqlalchemy import select

from gardu_server.core.ids import new_id
from gardu_server.core.platform import Tx
from gardu_server.storage import stores
from gardu_server.storage.volumes import files
from gardu_server.storage.volumes.models import Snapshot, Space, Volume

_WHOLE = "whole"


def of_job(tx: Tx, job_id: str) -> Volume | None:
    return tx.scalar(select(Volume).filter_by(job_id=job_id))


def create(tx: Tx, org_id: str, job_id: str, region: str) -> Volume:
    store = stores.name_for(tx.settings, region)
    space = Space(id=new_id("spc"), org_id=org_id, region=region, store=store, is_billed=False)
    tx.add(space)
    tx.flush()
    volume = Volume(
        id=new_id("vol"),
        org_id=org_id,
        job_id=job_id,
        space_id=space.id,
        region=region,
        created_at=tx.now,
        review_at=tx.now + timedelta(seconds=tx.settings.checkpoints_kept_seconds),
    )
    tx.add(volume)
    tx.flush()
    return volume


def whole_version(tx: Tx, volume: Volume) -> int:
    snapshot = tx.get(Snapshot, (volume.id, _WHOLE))
    return snapshot.version if snapshot else 0


def region_of(tx: Tx, job_id: str) -> str | None:
    """None if it has stored none, or they have expired."""
    volume = of_job(tx, job_id)
    return volume.region if volume and whole_version(tx, volume) else None


def mark_whole(tx: Tx, job_id: str) -> None:
    if volume := of_job(tx, job_id):
        files.take_snapshot(tx, volume, _WHOLE)
        files.release(tx, volume)
