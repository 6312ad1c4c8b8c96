"""Jobs as replicas of an endpoint. Callers that change one hold the organisation's lock."""

from collections.abc import Collection
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import and_, select

from gardu.messages import Message
from gardu.protocol.agent import Phase, Service
from gardu.spec.job import JobSpec
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import Caller, scoped
from gardu_server.jobs import attempts
from gardu_server.jobs.ending import stopping
from gardu_server.jobs.models import Attempt, AttemptNode, Job
from gardu_server.jobs.submission import admission
from gardu_server.jobs.workloads.replica import ReplicaSpec as ReplicaSpec


class Status(NamedTuple):
    state: str
    reason_code: str | None
    reason_message: Message | None
    is_serving: bool
    served: timedelta | None  # Since this attempt was first healthy.


def submit(
    tx: Tx, owner: Caller, endpoint_id: str, spec: ReplicaSpec, terms: Service, price_idr: int
) -> str:
    offer, _ = admission.admit(tx, owner, spec, price_idr)
    service = terms.model_dump()
    job = admission.enqueue(tx, owner, offer, [], endpoint_id=endpoint_id, service=service)
    tx.flush()
    return job.id


def statuses(tx: Tx, job_ids: Collection[str]) -> dict[str, Status]:
    latest = and_(Attempt.job_id == Job.id, Attempt.number == Job.attempt_count)
    first = and_(AttemptNode.attempt_id == Attempt.id, AttemptNode.node_rank == 0)
    of_job = Job.id, Job.state, Job.reason_code, Job.reason_message
    query = select(*of_job, AttemptNode.is_serving, AttemptNode.elapsed_ms - AttemptNode.serving_ms)
    query = query.outerjoin(Attempt, latest).outerjoin(AttemptNode, first)
    query = query.where(Job.id.in_(job_ids))
    found = {}
    for job_id, state, code, message, is_serving, served_ms in tx.execute(query):
        has_served = served_ms is not None and state != "queued"
        served = timedelta(milliseconds=served_ms) if has_served else None
        found[job_id] = Status(state, code, message, state == "running" and is_serving, served)
    return found


def retire(tx: Tx, job_id: str) -> None:
    """Have it finish its requests. It then reports that it no longer serves."""
    job = tx.get_one(Job, job_id)
    job.is_retiring = True
    if job.attempt_count:
        attempts.wake_agents(tx, attempts.current(tx, job))


def cancel(tx: Tx, job_id: str) -> None:
    stopping.cancel(tx, tx.get_one(Job, job_id))


def still_running(tx: Tx, attempt_ids: Collection[str]) -> set[str]:
    query = select(AttemptNode.attempt_id).where(AttemptNode.attempt_id.in_(attempt_ids))
    return set(tx.scalars(query.filter_by(node_rank=0).where(AttemptNode.phase < Phase.EXITED)))


def trainer(tx: Tx, org_id: str, job_id: str) -> tuple[str, JobSpec] | None:
    """The state and the spec of a job whose outputs are to be served."""
    job = tx.scalar(scoped(Job, org_id).filter_by(id=job_id, endpoint_id=None))
    return (job.state, job.spec) if job else None
