"""The queue's length, and each waiting job's reason, position and estimated start."""

from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import bindparam, func, select
from sqlalchemy.orm import defer

from gardu.messages import Message
from gardu.models import QueuePlace
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import lock_org
from gardu_server.jobs import states
from gardu_server.jobs.models import Forecast, Job

# By job id: its position, and its estimated start in seconds since 1970.
Places = dict[str, list[int | None]]
_JOBS = select(Job).where(Job.id.in_(bindparam("ids", expanding=True)))


class WaitStatus(NamedTuple):
    """The columns of a waiting job that the scheduler writes."""

    code: str | None
    message: Message | None
    promise_rank: int | None


def length(tx: Tx, org_id: str) -> int:
    return tx.scalar(select(func.count(Job.id)).filter_by(state="queued", org_id=org_id)) or 0


def lock_waiting(tx: Tx, org_id: str, job_ids: list[str]) -> dict[str, Job]:
    lock_org(tx, org_id)
    jobs = tx.scalars(_JOBS, {"ids": job_ids})
    return {job.id: job for job in jobs if job.state == "queued"}


def explain(tx: Tx, org_id: str, statuses: Mapping[str, WaitStatus], places: Places) -> None:
    lock_org(tx, org_id)
    tx.merge(Forecast(org_id=org_id, by_job_id=places))
    waiting = select(Job).where(Job.id.in_(statuses), Job.state == "queued")
    for job in tx.scalars(waiting.options(defer(Job.stored_spec))).all() if statuses else ():
        code, message, job.promise_rank = statuses[job.id]
        if job.reason_code == states.SWEEP_LIMIT and code != states.SWEEP_LIMIT:
            states.restart_wait(tx, job)
        if code and message and job.reason_code != code:
            states.record_event(tx, job, code, message)
        job.reason_code, job.reason_message = code, message


def places_by_org(tx: Tx, org_ids: Collection[str]) -> dict[str, Places]:
    query = select(Forecast.org_id, Forecast.by_job_id).where(Forecast.org_id.in_(org_ids))
    return dict(tx.execute(query).all())


def places_of(tx: Tx, jobs: Sequence[Job]) -> dict[str, QueuePlace]:
    # A job with no reason yet has not been seen by the scheduler.
    waiting = [job for job in jobs if job.state == "queued" and job.reason_code]
    known = places_by_org(tx, {job.org_id for job in waiting}) if waiting else {}
    found = {}
    for job in waiting:
        position, start_s = known.get(job.org_id, {}).get(job.id, (None, None))
        if position:
            start_at = None if start_s is None else datetime.fromtimestamp(start_s, UTC)
            found[job.id] = QueuePlace(position=position, estimated_start_at=start_at)
    return found
