"""Finds the job that a caller names."""

from gardu.messages import Message
from gardu.models import SCHEDULE_PREFIX
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import Caller, Permission, get_scoped
from gardu_server.jobs.models import Job


def job(tx: Tx, caller: Caller, job_id: str) -> Job:
    org_id = caller.require(Permission.SEE_JOBS)
    if job_id.startswith(SCHEDULE_PREFIX):
        raise Invalid("job_id", Message("schedules.not_a_job", id=job_id[:100]))
    return get_scoped(tx, Job, org_id, Message("jobs.noun_job"), id=job_id)
