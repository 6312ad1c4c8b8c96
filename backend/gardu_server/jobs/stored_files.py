"""Lists and deletes jobs' code, outputs and checkpoints, unless an unfinished job needs them."""

from sqlalchemy import select

from gardu import models as answers
from gardu.messages import Message
from gardu_server.core.errors import Conflict
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.identity import audit
from gardu_server.identity.permissions import (
    Caller,
    Permission,
    lock_org,
    lock_out_submits,
    scoped,
)
from gardu_server.jobs import service, volumes
from gardu_server.jobs.models import JOB_CODE, Attempt, Job
from gardu_server.jobs.schedules import service as schedules
from gardu_server.storage import code
from gardu_server.storage.volumes import billing, checkpoints, mounts, outputs
from gardu_server.storage.volumes import service as storage

_OUTPUTS_BYTES = outputs.size_bytes_of(Job.id)
_CHECKPOINTS_BYTES = checkpoints.size_bytes_of(Job.id)


def list_jobs(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[answers.JobStorage]:
    query = scoped(Job, caller.require(Permission.SEE_JOBS))
    query = query.where(_OUTPUTS_BYTES + _CHECKPOINTS_BYTES > 0)
    rows = paginate(tx, query, Job.id, paging, newest_first=True)
    return Rows([describe(tx, job) for job in rows.items], rows.next_cursor)


def describe(tx: Tx, job: Job) -> answers.JobStorage:
    sizes = select(_OUTPUTS_BYTES, _CHECKPOINTS_BYTES).select_from(Job).where(Job.id == job.id)
    outputs_bytes, checkpoints_bytes = tx.execute(sizes).one()
    return answers.JobStorage(
        job_id=job.id,
        name=job.spec.name,
        member_id=job.member_id,
        finished_at=job.finished_at,
        outputs_bytes=outputs_bytes,
        checkpoints_bytes=checkpoints_bytes,
    )


def list_checkpoints(
    tx: Tx, caller: Caller, job_id: str, paging: PageRequest
) -> Rows[answers.VolumeFile]:
    if checkpoints.of_job(tx, service.find(tx, caller, job_id).id) is None:
        return Rows([], None)
    seen = storage.view(tx, caller, f"{job_id}.checkpoints")
    rows = storage.list_files(tx, seen, "", paging, ["file"])
    return Rows([answers.VolumeFile.model_validate(row) for row in rows.items], rows.next_cursor)


def delete_code(tx: Tx, caller: Caller, code_id: str) -> answers.Code:
    org_id = caller.require(Permission.RUN_JOBS)
    billing.lock(tx, org_id)
    lock_out_submits(tx, org_id)
    deleted = code.delete(tx, org_id, code_id)
    _refuse_if_needed_by(volumes.unfinished_job(tx, org_id, JOB_CODE.in_([code_id])))
    schedules.require_code_unused(tx, org_id, code_id)
    audit.record(tx, caller.actor, "code.deleted", org_id, code_id, size_bytes=deleted.size_bytes)
    return deleted


def delete_outputs(tx: Tx, caller: Caller, job_id: str) -> answers.Deleted:
    job = _lock_finished(tx, caller, job_id)
    size_bytes = outputs.delete_all(tx, job.id)
    lock_org(tx, job.org_id)  # Only now, since the deleting may be slow.
    _refuse_if_needed_by(volumes.reader_of(tx, job.org_id, job.id, "outputs"))
    audit.record(tx, caller.actor, "outputs.deleted", job.org_id, job.id, size_bytes=size_bytes)
    return answers.Deleted(size_bytes=size_bytes)


def delete_checkpoints(tx: Tx, caller: Caller, job_id: str) -> answers.Deleted:
    job = _lock_finished(tx, caller, job_id)
    size_bytes = describe(tx, job).checkpoints_bytes
    checkpoints.delete(tx, job.id)
    lock_org(tx, job.org_id)
    _refuse_if_needed_by(volumes.reader_of(tx, job.org_id, job.id, "checkpoints"))
    on_mount = select(Attempt.mount_id).filter_by(job_id=job.id, stores_checkpoints=False)
    on_mount = on_mount.where(Attempt.started_at.is_not(None)).order_by(Attempt.number.desc())
    if last := tx.execute(on_mount.limit(1)).first():
        mounts.add(tx, job.org_id, job.id, last.mount_id)
        mounts.delete(tx, job.id)
    audit.record(tx, caller.actor, "checkpoints.deleted", job.org_id, job.id, size_bytes=size_bytes)
    return answers.Deleted(size_bytes=size_bytes)


def _lock_finished(tx: Tx, caller: Caller, job_id: str) -> Job:
    """Whoever may cancel a job may delete what it has made."""
    billing.lock(tx, caller.require(Permission.RUN_JOBS))
    job = service.find(tx, caller, job_id)
    if job.member_id != caller.member_id:
        caller.require(Permission.MANAGE)
    if job.finished_at is None:
        _refuse_if_needed_by(job.id)
    return job


def _refuse_if_needed_by(job_id: str | None) -> None:
    if job_id:
        raise Conflict(Message("storage.needed_by_job", job_id=job_id), code="in_use")
