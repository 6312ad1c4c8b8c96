"""Where volumes and checkpoints depend on jobs: access, upload rounds and deletion."""

from collections.abc import Callable, Collection
from functools import partial

from sqlalchemy import ColumnElement, Text, cast, func, select

from gardu import models as answers
from gardu.messages import Message
from gardu.protocol.agent import Attached, Conflicts, Round
from gardu_server.core.errors import Conflict, NotFound
from gardu_server.core.platform import Tx
from gardu_server.fleet import inventory, mounts
from gardu_server.identity.permissions import Caller, lock_org, scoped
from gardu_server.jobs import attempts, logs, states
from gardu_server.jobs.models import Job, JobEvent, attached
from gardu_server.storage.volumes import access, billing, checkpoints
from gardu_server.storage.volumes import mounts as mirrors
from gardu_server.storage.volumes import service as storage
from gardu_server.storage.volumes.access import Grant

_CONFLICT, _MOST_CONFLICT_EVENTS = "volume_conflict", 100


def grant(tx: Tx, node_id: str, attempt_id: str) -> Grant:
    attempt, node = attempts.require_active(tx, node_id, attempt_id)
    job = attempt.job
    return Grant(
        org_id=job.org_id,
        node_id=node_id,
        region=inventory.region_of(tx, node.node_id),
        mount_id=mounts.of_node(tx, node_id),
        volumes=attached(job.volume_ids, job.spec),
        job_id=job.id,
        attempt_id=attempt_id,
        attempt_number=attempt.number,
        node_rank=node.node_rank,
        outputs_region=job.spec.region or "",
        stores_checkpoints=attempt.stores_checkpoints,
        resume_from=job.spec.resume_from,
        job_folders=job.workload.job_folders(),
    )


def grant_on_mount(tx: Tx, node_id: str, subject_id: str) -> Grant:
    """For the node that looks after a mount, which can read that folder anyway."""
    mount_id = mounts.in_care_of(tx, node_id)
    org_id = mount_id and mirrors.org_id_on(tx, mount_id, subject_id)
    if not org_id:
        raise NotFound(Message("storage.noun_attempt_volume"))
    own = Grant(org_id, node_id, inventory.region_of(tx, node_id), mount_id, volumes=[])
    if subject_id.startswith("job_"):
        return own._replace(job_id=subject_id)
    return own._replace(volumes=[Attached(id=subject_id, name="", is_writable=True)])


def locked(tx: Tx, grant_of: Callable[[Tx], Grant]) -> Grant:
    """With the lock of the organisation's storage, which any change needs."""
    billing.lock(tx, grant_of(tx).org_id)
    tx.expire_all()
    return grant_of(tx)  # The attempt may have ended during the wait.


def tell_of_conflicts(tx: Tx, own: Grant, which: str, conflicts: Conflicts) -> None:
    """In the events and the log of the jobs on both sides."""
    name, job_ids = access.parties(tx, own, which, list(conflicts.kept_as))
    kept = ", ".join(f"{path!r} → {copy!r}" for path, copy in conflicts.kept_as.items())
    message = Message("storage.conflict", volume=name, count=conflicts.count, kept=kept)
    lock_org(tx, own.org_id)
    for job in tx.scalars(select(Job).where(Job.id.in_(job_ids))).all():
        told = select(func.count()).select_from(JobEvent).filter_by(job_id=job.id, code=_CONFLICT)
        if tx.scalars(told).one() < _MOST_CONFLICT_EVENTS:
            states.record_event(tx, job, _CONFLICT, message)
            if not logs.is_archived(tx, job):
                logs.note(tx, job.id, str(message))


def record_round(tx: Tx, node_id: str, attempt_id: str, round_: Round) -> None:
    """A round's checkpoint counts only once every node has saved its part."""
    lock_org(tx, locked(tx, partial(grant, node_id=node_id, attempt_id=attempt_id)).org_id)
    tx.expire_all()
    attempt, node = attempts.require_active(tx, node_id, attempt_id)
    if node.node_rank == 0 and round_.number > attempt.begun_round:
        attempt.begun_round, attempt.round_snapshot_ms = round_.number, round_.snapshot_ms
    if round_.is_saved:
        node.saved_round = max(node.saved_round, round_.number)
    attempts.wake_agents(tx, attempt)
    saved_by_all = min(member.saved_round for member in attempt.nodes)
    if not attempt.settled_round < attempt.begun_round <= saved_by_all:
        return
    attempt.settled_round, first = attempt.begun_round, attempt.nodes[0]
    if attempt.round_snapshot_ms is not None:
        first.snapshot_ms = max(attempt.round_snapshot_ms, first.snapshot_ms or 0)
    checkpoints.mark_complete(tx, attempt.job_id)


def staged_bytes(tx: Tx, job: Job) -> int:
    """The most that each of its nodes has to fetch before it starts."""
    job_ids = [job.id, job.spec.resume_from] if job.spec.resume_from else [job.id]
    job_ids += [folder.job_id for folder in job.workload.job_folders()]
    return storage.total_bytes(tx, attached(job.volume_ids, job.spec), job_ids)


def org_ids_of(tx: Tx, job_ids: Collection[str]) -> dict[str, str]:
    return dict(tx.execute(select(Job.id, Job.org_id).where(Job.id.in_(job_ids))).all())


def delete(tx: Tx, caller: Caller, name: str) -> answers.Volume:
    volume = storage.locked(tx, caller, name)
    _require_unused(tx, volume.org_id, volume.id)
    deleted = storage.delete(tx, caller, volume)
    _require_unused(tx, volume.org_id, volume.id)  # Again, now that submissions are locked out.
    return deleted


def _require_unused(tx: Tx, org_id: str, volume_id: str) -> None:
    if job_id := unfinished_job(tx, org_id, Job.volume_ids.contains(volume_id, autoescape=True)):
        raise Conflict(Message("storage.volume_in_use", job_id=job_id))


def reader_of(tx: Tx, org_id: str, job_id: str, kind: str) -> str | None:
    """An unfinished job that needs those outputs or checkpoints."""
    mentions = cast(Job.stored_spec, Text).contains(job_id, autoescape=True)
    for job in tx.scalars(scoped(Job, org_id).filter_by(finished_at=None).where(mentions)).all():
        resumes = kind == "checkpoints" and job.spec.resume_from == job_id
        if resumes or any(folder.is_of(job_id, kind) for folder in job.workload.job_folders()):
            return job.id
    return None


def unfinished_job(tx: Tx, org_id: str, where: ColumnElement[bool]) -> str | None:
    unfinished = select(Job.id).filter_by(org_id=org_id, finished_at=None)
    return tx.scalar(unfinished.where(where).limit(1))
