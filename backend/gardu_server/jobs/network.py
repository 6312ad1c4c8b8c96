"""Changes what an organisation's jobs may send, and shows what they have sent."""

from collections.abc import Sequence

from sqlalchemy import func, select

from gardu import models as answers
from gardu.messages import Message
from gardu_server.core import bus
from gardu_server.core.errors import Conflict
from gardu_server.core.platform import Tx
from gardu_server.fleet import nodes, outbound, pool_networks
from gardu_server.identity import audit
from gardu_server.identity.permissions import (
    Caller,
    Permission,
    get_locked,
    lock_org,
    org_for_admin,
)
from gardu_server.jobs import attempts
from gardu_server.jobs.models import Attempt, AttemptNode, Job
from gardu_server.jobs.outcomes import Blame, Outcome

_GB = 10**9
_SENT_BYTES = func.coalesce(func.sum(AttemptNode.outbound_bytes), 0)


def set_outbound(tx: Tx, caller: Caller, *, is_enabled: bool) -> answers.NetworkSettings:
    """It applies to running jobs too, so it is refused while one of them could not obey."""
    org_id = lock_org(tx, caller.require(Permission.MANAGE))
    before = outbound.settings_of(tx, org_id)
    if before.outbound_enabled == is_enabled:
        return before
    for attempt in _open_attempts(tx, org_id):
        if not is_enabled and not attempt.has_private_network:
            raise Conflict(Message("jobs.outbound_cannot_change", job_id=attempt.job_id))
    action = "outbound.turned_on" if is_enabled else "outbound.turned_off"
    audit.record(tx, caller.actor, action, org_id, org_id)
    return _change(tx, org_id, outbound_enabled=is_enabled)


def set_limits(tx: Tx, caller: Caller, org_id: str, **limits: object) -> answers.NetworkSettings:
    lock_org(tx, org_for_admin(tx, caller, org_id))
    before = outbound.settings_of(tx, org_id).model_dump(include=set(limits))
    audit.record(tx, caller.actor, "network.set", org_id, org_id, before=before, after=limits)
    return _change(tx, org_id, **limits)


def cap_job(tx: Tx, caller: Caller, job_id: str, mbit_per_s: int | None) -> answers.JobTraffic:
    caller.require_admin()
    job = get_locked(tx, Job, Message("jobs.noun_job"), job_id)
    for attempt in _open_attempts(tx, job.org_id):
        if attempt.job_id == job_id:
            # A pod keeps the rate that it was made with.
            is_in_pods = nodes.is_pod(tx, attempt.nodes[0].agent_id)
            if mbit_per_s and (is_in_pods or not attempt.has_private_network):
                raise Conflict(Message("jobs.outbound_cannot_change", job_id=job_id))
            attempts.wake_agents(tx, attempt)
    change = {"before": job.max_mbit_per_s, "after": mbit_per_s}
    audit.record(tx, caller.actor, "job.outbound_capped", job.org_id, job_id, **change)
    job.max_mbit_per_s = mbit_per_s
    return _traffic(tx, [(job, _sent_bytes(tx, job_id))])[0]


def heaviest_senders(tx: Tx, caller: Caller, limit: int) -> list[answers.JobTraffic]:
    """Among the jobs that run in a private network now, over all of their attempts."""
    caller.require_admin()
    running = select(Attempt.job_id).filter_by(closed_at=None, has_private_network=True)
    totals = select(Attempt.job_id, _SENT_BYTES).join(Attempt.nodes)
    totals = totals.where(Attempt.job_id.in_(running)).group_by(Attempt.job_id)
    rows = tx.execute(totals.order_by(_SENT_BYTES.desc(), Attempt.job_id).limit(limit)).all()
    jobs = {job.id: job for job in tx.scalars(select(Job).where(Job.id.in_(dict(rows))))}
    return _traffic(tx, [(jobs[job_id], int(sent_bytes)) for job_id, sent_bytes in rows])


def past_its_limit(tx: Tx, job: Job) -> Outcome | None:
    most_gb = outbound.settings_of(tx, job.org_id).max_gb_per_job
    if most_gb is None or _sent_bytes(tx, job.id) <= most_gb * _GB:
        return None
    return Outcome("outbound_limit", Message("jobs.outbound_limit", gb=most_gb), Blame.NOBODY)


def _change(tx: Tx, org_id: str, **changes: object) -> answers.NetworkSettings:
    settings = outbound.settings_of(tx, org_id).model_copy(update=changes)
    outbound.store(tx, org_id, settings)
    for attempt in _open_attempts(tx, org_id):
        attempts.wake_agents(tx, attempt)
    pool_networks.update_policies(tx)
    tx.wake(bus.SCHEDULER)
    return settings


def _open_attempts(tx: Tx, org_id: str) -> Sequence[Attempt]:
    """Those that have been handed to their nodes, and may still have a process."""
    query = select(Attempt).filter_by(org_id=org_id, closed_at=None, ended_at=None)
    return tx.scalars(query.where(Attempt.launched_at.is_not(None))).unique().all()


def _sent_bytes(tx: Tx, job_id: str) -> int:
    query = select(_SENT_BYTES).select_from(AttemptNode).join(Attempt).filter_by(job_id=job_id)
    return int(tx.scalar(query) or 0)


def _traffic(tx: Tx, rows: Sequence[tuple[Job, int]]) -> list[answers.JobTraffic]:
    settings = outbound.settings_by_org(tx, {job.org_id for job, _ in rows})
    return [
        answers.JobTraffic(
            job_id=job.id,
            name=job.spec.name,
            org_id=job.org_id,
            outbound_bytes=sent_bytes,
            max_mbit_per_s=job.max_mbit_per_s or settings[job.org_id].max_mbit_per_s,
        )
        for job, sent_bytes in rows
    ]
