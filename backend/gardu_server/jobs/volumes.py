"""Where volumes and checkpoints depend on jobs: access, upload rounds and deletion."""

from collections.abc import Collection

from sqlalchemy import ColumnElement, select

from gardu import models as answers
from gardu.messages import Message
from gardu.protocol.agent import Round
from gardu_server.core.errors import Conflict
from gardu_server.core.platform import Tx
from gardu_server.fleet import inventory
from gardu_server.identity.permissions import Caller, lock_org
from gardu_server.jobs import attempts
from gardu_server.jobs.models import Job, attached
from gardu_server.storage.volumes import billing, checkpoints
from gardu_server.storage.volumes import service as storage
from gardu_server.storage.volumes.access import Grant


def grant(tx: Tx, node_id: str, attempt_id: str) -> Grant:
    attempt, node = attempts.require_active(tx, node_id, attempt_id)
    job, region = attempt.job, inventory.region_of(tx, node.node_id)
    volumes, resume_from = attached(job.volume_ids, job.spec.volumes), job.spec.resume_from
    stores = attempt.stores_checkpoints
    return Grant(attempt_id, job.org_id, job.id, region, volumes, stores, resume_from)


def locked_grant(tx: Tx, node_id: str, attempt_id: str) -> Grant:
    """With the lock of the organisation's storage, which any change needs."""
    billing.lock(tx, grant(tx, node_id, attempt_id).org_id)
    tx.expire_all()
    return grant(tx, node_id, attempt_id)  # The attempt may have ended during the wait.


def record_round(tx: Tx, node_id: str, attempt_id: str, round_: Round) -> None:
    """A round's checkpoint counts only once every node has saved its part."""
    lock_org(tx, locked_grant(tx, node_id, attempt_id).org_id)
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


def unfinished_job(tx: Tx, org_id: str, where: ColumnElement[bool]) -> str | None:
    unfinished = select(Job.id).filter_by(org_id=org_id, finished_at=None)
    return tx.scalar(unfinished.where(where).limit(1))
