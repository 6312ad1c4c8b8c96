"""Moves the logs of finished jobs out of the database, into the store."""

from datetime import timedelta

from sqlalchemy import delete, select, update

from gardu_server.core.loop import surviving
from gardu_server.core.platform import Platform
from gardu_server.jobs import logs
from gardu_server.jobs.models import Job, LogChunk, LogHead
from gardu_server.storage import blobs, stores

_AT_ONCE = 50


def archive_due(platform: Platform) -> bool:
    """Return whether more are waiting."""
    with platform.read() as tx:
        ended_by = tx.now - timedelta(seconds=tx.settings.log_archive_seconds)
        query = select(Job).join(LogHead).where(LogHead.sha256.is_(None))
        due = tx.scalars(query.where(Job.finished_at <= ended_by).limit(_AT_ONCE)).all()
    archived = 0
    for job in due:
        with surviving("archiving a log", job_id=job.id):
            _archive(platform, job)
            archived += 1
    return archived == _AT_ONCE


def _archive(platform: Platform, job: Job) -> None:
    store = stores.name_for(platform.settings, job.spec["region"])
    with blobs.drafting(platform.settings, store) as upload:
        with platform.read() as tx:
            while data := logs.read(tx, job.id, upload.size_bytes):
                upload.write(data)
        blobs.keep(platform.settings, job.org_id, upload)
    with platform.write() as tx:
        # Only if it is whole: another worker may have archived it in the meantime.
        head = update(LogHead).filter_by(job_id=job.id, size_bytes=upload.size_bytes, sha256=None)
        if tx.change(head.values(sha256=upload.sha256, store=store)):
            tx.change(delete(LogChunk).filter_by(job_id=job.id))
