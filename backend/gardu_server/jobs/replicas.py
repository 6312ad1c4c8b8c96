"""Jobs as replicas of an endpoint. Callers that change one hold the organisation's lock."""

from collections.abc import Collection
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import and_, select

from gardu.protocol.agent import Phase, Service
from gardu.spec.job import JobSpec
from gardu.spec.recipes.serve import Serve
from gardu_server.core.errors import NotFound
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import Caller, scoped
from gardu_server.jobs import attempts, service
from gardu_server.jobs.models import Attempt, AttemptNode, Job
from gardu_server.jobs.submission import admission


class ReplicaSpec(JobSpec):
    recipe: Serve | None = None  # type: ignore[assignment]


class Status(NamedTuple):
    state: str
    reason_code: str | None
    reason_message: str | None
    is_serving: bool
    served: timedelta | None  # Since this attempt was first healthy.


def submit(
    tx: Tx, owner: Caller, endpoint_id: str, spec: ReplicaSpec, terms: Service, price_idr: int
) -> str:
    offer, _ = admission.admit(tx, owner, spec, price_idr)
    belonging = {"endpoint_id": endpoint_id, "service": terms.model_dump()}
    job = service.enqueue(tx, owner, offer, offer.spec, [], **belonging)
    tx.flush()
    return job.id


def statuses(tx: Tx, job_ids: Collection[str]) -> dict[str, Status]:
    latest = and_(Attempt.job_id == Job.id, Attempt.number == Job.attempt_count)
    first = and_(AttemptNode.attempt_id == Attempt.id, AttemptNode.node_rank == 0)
    of_job = Job.id, Job.state, Job.reason_code, Job.reason_message
    query = select(*of_job, AttemptNode.is_serving, AttemptNode.elapsed_ms - AttemptNode.serving_ms)
    query = (
        query.outerjoin(Attempt, latest).outerjoin(AttemptNode, first).where(Job.id.in_(job_ids))
    )
    return {
        job_id: Status(
            state,
            code,
            message,
            bool(is_serving) and state == "running",
            None if served_ms is None or state == "queued" else timedelta(milliseconds=served_ms),
        )
        for job_id, state, code, message, is_serving, served_ms in tx.execute(query)
    }


def retire(tx: Tx, job_id: str) -> None:
    """Have it finish its requests. It then reports that it no longer serves."""
    job = tx.get_one(Job, job_id)
    job.is_retiring = True
    if job.attempt_count:
        attempts.wake_agents(tx, attempts.current(tx, job))


def cancel(tx: Tx, job_id: str) -> None:
    service.stop_for_good(tx, tx.get_one(Job, job_id))


def endpoint_of(tx: Tx, node_id: str, attempt_id: str) -> str:
    """The endpoint whose requests this node may be given."""
    attempt, node = attempts.require_active(tx, node_id, attempt_id)
    if node.node_rank or attempt.job.endpoint_id is None:
        raise NotFound("replica on this node")
    return attempt.job.endpoint_id


def still_running(tx: Tx, attempt_ids: Collection[str]) -> set[str]:
    query = select(AttemptNode.attempt_id).where(
        AttemptNode.attempt_id.in_(attempt_ids), AttemptNode.node_rank == 0
    )
    return set(tx.scalars(query.where(AttemptNode.phase < Phase.EXITED)))


def trainer(tx: Tx, org_id: str, job_id: str) -> tuple[str, JobSpec] | None:
    """The state and the spec of a job whose outputs are to be served."""
    job = tx.scalar(scoped(Job, org_id).filter_by(id=job_id, endpoint_id=None))
    return (job.state, JobSpec.model_validate(job.spec)) if job else None
