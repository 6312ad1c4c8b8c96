"""The waiting jobs, as the scheduler sees them."""

from collections.abc import Sequence

from sqlalchemy import func, select
from sqlalchemy.orm import defer

from gardu_server.accounts.access import lock_org
from gardu_server.core.platform import Tx
from gardu_server.jobs import states
from gardu_server.jobs.models import Job as Job


def length(tx: Tx, org_id: str) -> int:
    return tx.scalar(select(func.count(Job.id)).filter_by(state="queued", org_id=org_id)) or 0


def waiting(tx: Tx) -> Sequence[Job]:
    """Oldest first."""
    query = select(Job).filter_by(state="queued").options(defer(Job.spec)).order_by(Job.id)
    return tx.scalars(query).all()


def lock_if_waiting(tx: Tx, org_id: str, job_id: str) -> Job | None:
    lock_org(tx, org_id)
    return tx.scalar(select(Job).filter_by(id=job_id, state="queued"))


def explain_wait(tx: Tx, org_id: str, job_id: str, code: str, message: str) -> None:
    if job := lock_if_waiting(tx, org_id, job_id):
        if job.reason_code != code:
            states.record_event(tx, job, code, message)
        job.reason_code, job.reason_message = code, message
