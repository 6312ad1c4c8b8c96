"""Deletes what has expired."""

from datetime import timedelta

from sqlalchemy import delete, select

from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform
from gardu_server.jobs import data as jobs_data
from gardu_server.storage.volumes import billing, chunks, files
from gardu_server.storage.volumes.models import File, Pin, Volume

_PIN_LIFETIME = timedelta(days=7)


def delete_expired(platform: Platform) -> bool:
    """Return whether more is waiting."""
    with platform.write() as tx:
        tx.change(delete(File).where(File.expires_at <= tx.now))
        tx.change(delete(Pin).where(Pin.at <= tx.now - _PIN_LIFETIME))
        due = tx.execute(select(Volume.org_id, Volume.id).where(Volume.review_at <= tx.now)).all()
    kept = timedelta(seconds=platform.settings.checkpoints_kept_seconds)
    for org_id, volume_id in due:
        with suppress_and_log("expiring checkpoints", volume_id=volume_id), platform.write() as tx:
            billing.lock(tx, org_id)
            volume = tx.get_one(Volume, volume_id)
            volume.review_at = jobs_data.needed_at(tx, org_id, volume.job_id or "") + kept
            if volume.review_at <= tx.now:
                volume.review_at = None
                files.clear(tx, volume)
    return chunks.delete_expired(platform)
