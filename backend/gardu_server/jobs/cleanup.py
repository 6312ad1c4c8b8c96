"""Periodic work on what finished jobs leave behind: their logs and their checkpoints."""

from collections.abc import Callable
from datetime import timedelta

from sqlalchemy import delete, select, update

from gardu.messages import Message
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.identity.permissions import get_locked
from gardu_server.jobs import logs, states, volumes
from gardu_server.jobs.models import Job, LogChunk, LogHead
from gardu_server.storage import blobs, stores
from gardu_server.storage.volumes import billing, checkpoints

_BATCH = 50


def archive_logs(platform: Platform) -> bool:
    """Move them from the database to a store. Return whether more are waiting."""
    with platform.read() as tx:
        ended_by = tx.now - timedelta(seconds=tx.settings.log_archive_seconds)
        query = select(Job).join(LogHead).where(LogHead.archived_at.is_(None))
        due = tx.scalars(query.where(Job.finished_at <= ended_by).limit(_BATCH)).all()
    archived = 0
    for job in due:
        with suppress_and_log("archiving a log", job_id=job.id):
            _archive(platform, job)
            archived += 1
    return archived == _BATCH


def _archive(platform: Platform, job: Job) -> None:
    store = stores.name_for(platform.settings, job.spec.region)
    with blobs.drafting(platform.settings, store) as upload:
        with platform.read() as tx:
            while data := logs.read(tx, job.id, upload.size_bytes):
                upload.write(data)
            blob = logs.in_store(job.org_id, tx.get_one(LogHead, job.id))
        if upload.size_bytes < blob.size_bytes:
            return  # Another worker has archived it, and its copy must stand.
        stores.named(platform.settings, store).put(blob.key, upload.draft)
    with platform.write() as tx:
        head = update(LogHead).filter_by(job_id=job.id, size_bytes=upload.size_bytes, sha256=None)
        if tx.change(head.values(archived_at=tx.now, sha256=upload.sha256, store=store)):
            tx.change(delete(LogChunk).filter_by(job_id=job.id))


def delete_logs(platform: Platform) -> bool:
    """Return whether more are waiting."""
    kept_seconds = platform.settings.log_kept_seconds
    with platform.read() as tx:
        is_old = LogHead.archived_at <= tx.now - timedelta(seconds=kept_seconds)
        due = tx.execute(select(Job.org_id, LogHead).join(Job).where(is_old).limit(_BATCH)).all()
    deleted = 0
    for org_id, head in due:
        with suppress_and_log("deleting a log", job_id=head.job_id):
            stores.named(platform.settings, head.store).delete(logs.in_store(org_id, head).key)
            with platform.write() as tx:
                job = get_locked(tx, Job, Message("jobs.noun_job"), head.job_id)
                if tx.change(delete(LogHead).filter_by(job_id=job.id)):
                    message = Message("jobs.log_deleted", seconds=kept_seconds)
                    states.record_event(tx, job, "log_deleted", message)
            deleted += 1
    return deleted == _BATCH


def expire_checkpoints(platform: Platform, is_served: Callable[[Tx, str, str], bool]) -> None:
    """Unless the operator has set a term, they stay until their owner deletes them.

    `is_served` says, of an organisation's id and a job's, whether an endpoint needs them.
    """
    if platform.settings.checkpoints_kept_seconds is None:
        return
    kept = timedelta(seconds=platform.settings.checkpoints_kept_seconds)
    with platform.read() as tx:
        due = checkpoints.due_for_review(tx)
    for job_id, org_id in due.items():
        with suppress_and_log("expiring checkpoints", job_id=job_id), platform.write() as tx:
            billing.lock(tx, org_id)
            # They are of use until their job has ended, and whatever resumes or serves them.
            reader_id = volumes.reader_of(tx, org_id, job_id, "checkpoints")
            is_needed = reader_id or is_served(tx, org_id, job_id)
            needed_until = None if is_needed else tx.get_one(Job, job_id).finished_at
            checkpoints.delete_if_expired(tx, job_id, (needed_until or tx.now) + kept)
