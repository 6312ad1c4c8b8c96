"""`after`: jobs that wait for others to succeed. Writers hold the organisation's lock."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import bindparam, delete, insert, or_, select
from sqlalchemy.orm import defer

from gardu.messages import Message
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import scoped
from gardu_server.jobs.models import Dependency, Job

_MOST_PAIRS = 10_000  # In one submission: its jobs times the jobs that each follows.
_ALL = select(Dependency.job_id, Dependency.after_job_id)
_INVOLVES = or_(Dependency.job_id == bindparam("id"), Dependency.after_job_id == bindparam("id"))
# Pairs are inserted at once, so the session need not be flushed for each job that ends.
_INVOLVING = _ALL.where(_INVOLVES).execution_options(autoflush=False)


def named(tx: Tx, org_id: str, ids: Sequence[str], followers: int) -> list[Job]:
    """The jobs that these ids of jobs and sweeps stand for."""
    if not ids:
        return []
    query = scoped(Job, org_id).where(Job.id.in_(ids) | Job.sweep_id.in_(ids))
    most = _MOST_PAIRS // followers
    query = query.options(defer(Job.stored_spec))
    found = list(tx.scalars(query.order_by(Job.id).limit(most + 1)))
    if len(found) > most:
        raise Invalid("after", Message("jobs.after_too_many", most=most))
    known = {id_ for job in found for id_ in (job.id, job.sweep_id)}
    for id_ in ids:
        if id_ not in known:
            raise Invalid("after", Message("jobs.after_unknown", id=id_))
    return found


def add(tx: Tx, job: Job, after: Sequence[Job]) -> None:
    unfinished = [earlier for earlier in after if earlier.state != "succeeded"]
    pairs = [{"job_id": job.id, "after_job_id": earlier.id} for earlier in unfinished]
    tx.change(insert(Dependency), pairs)


def resolve(tx: Tx, ended: Job) -> list[Job]:
    """The waiting jobs that must now fail with it or, if it succeeded, wait for no other."""
    pairs = tx.rows(_INVOLVING, {"id": ended.id}).all()
    if not pairs:
        return []
    tx.change(delete(Dependency).where(_INVOLVES), {"id": ended.id})
    later_ids = [job_id for job_id, _ in pairs if job_id != ended.id]
    later = select(Job).where(Job.id.in_(later_ids), Job.state == "queued")
    if ended.state == "succeeded":
        later = later.where(~select(Dependency).where(Dependency.job_id == Job.id).exists())
    return list(tx.scalars(later.order_by(Job.id)))


def failure(earlier: Job) -> tuple[str, Message]:
    return "dependency_failed", Message(f"jobs.dependency_{earlier.state}", job_id=earlier.id)


def is_waiting(tx: Tx, job: Job) -> bool:
    return tx.execute(_ALL.filter_by(job_id=job.id).limit(1)).first() is not None


def unfinished_by_job(tx: Tx) -> dict[str, list[str]]:
    found = defaultdict(list)
    for job_id, after_job_id in tx.rows(_ALL):
        found[job_id].append(after_job_id)
    return found
