"""What a customer does with jobs."""

from typing import Any

from sqlalchemy import func, select

from gardu import models as answers
from gardu.messages import Message
from gardu.protocol.agent import Software
from gardu.spec.job import JobSpec
from gardu_server.core.errors import Conflict, Invalid
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.identity import audit, permissions
from gardu_server.identity.permissions import Caller, Permission, lock_org, scoped
from gardu_server.jobs import attempts, lookup, outcomes, sweeps, views
from gardu_server.jobs.ending import stopping, undelivered
from gardu_server.jobs.models import JOB_NAME, JobEvent, Undelivered
from gardu_server.jobs.models import Job as Job
from gardu_server.jobs.reporting import curves
from gardu_server.jobs.schedules import service as schedules
from gardu_server.jobs.submission import admission, quotes

_PLACED = "provisioning", "starting", "running", "stopping"


def estimate(tx: Tx, caller: Caller, spec: JobSpec) -> answers.Estimate:
    org_id = caller.require(Permission.SEE_ACCOUNT)
    if spec.sweep:
        return sweeps.estimate(tx, org_id, spec)
    return quotes.quote(tx, org_id, spec).estimate


def submit(tx: Tx, caller: Caller, spec: JobSpec) -> answers.Job:
    if spec.sweep:
        raise Invalid("sweep", Message("jobs.sweep_at_jobs_route"))
    if spec.schedule:
        return schedules.save(tx, caller, spec)
    offer, after = admission.admit(tx, caller, spec, locks=False)
    return views.describe(tx, [admission.enqueue(tx, caller, offer, after)])[0]


def find(tx: Tx, caller: Caller, job_id: str) -> Job:
    return lookup.job(tx, caller, job_id)


def get(tx: Tx, caller: Caller, job_id: str) -> answers.Job:
    if job_id.startswith(answers.SCHEDULE_PREFIX):
        return schedules.get_as_job(tx, caller, job_id)
    return views.describe(tx, [find(tx, caller, job_id)])[0]


def list_jobs(
    tx: Tx,
    caller: Caller,
    state: str | None,
    paging: PageRequest,
    sweep_id: str | None = None,
    *,
    name: str | None = None,
    id_prefix: str | None = None,
    unfinished: bool = False,
) -> Rows[answers.Job]:
    query = scoped(Job, caller.require(Permission.SEE_JOBS))
    query = query.filter_by(state=state) if state else query
    query = query.filter_by(sweep_id=sweep_id) if sweep_id else query
    query = query.where(name == JOB_NAME) if name else query
    query = query.where(Job.id.startswith(id_prefix, autoescape=True)) if id_prefix else query
    query = query.where(Job.state.in_(["queued", *_PLACED])) if unfinished else query
    rows = paginate(tx, query, Job.id, paging, newest_first=True)
    return Rows(views.describe(tx, rows.items), rows.next_cursor)


def list_events(tx: Tx, caller: Caller, job_id: str, paging: PageRequest) -> Rows[answers.JobEvent]:
    query = select(JobEvent).filter_by(job_id=find(tx, caller, job_id).id)
    rows = paginate(tx, query, JobEvent.number, paging)
    return Rows([views.describe_event(event) for event in rows.items], rows.next_cursor)


def metrics(tx: Tx, caller: Caller, job_id: str) -> list[answers.Metric]:
    job = find(tx, caller, job_id)
    return curves.of_jobs(tx, [job.id], with_points=True)[job.id]


def curve(tx: Tx, caller: Caller, job_id: str) -> list[answers.CurvePoint]:
    return curves.loss_and_speed(metrics(tx, caller, job_id))


def software(tx: Tx, caller: Caller, job_id: str) -> answers.Software:
    reported = Software.model_validate(find(tx, caller, job_id).software or {})
    return answers.Software(
        python=reported.python,
        image=reported.image,
        packages=dict(sorted((reported.inherited | reported.installed).items())),
        installed=sorted(reported.installed),
    )


def list_undelivered(tx: Tx, caller: Caller, job_id: str, paging: PageRequest) -> Rows[Undelivered]:
    query = select(Undelivered).filter_by(job_id=find(tx, caller, job_id).id)
    kept = query.where(undelivered.is_kept(tx))
    return paginate(tx, kept, Undelivered.id, paging, newest_first=True)


def cancel(tx: Tx, caller: Caller, job_id: str) -> answers.Job:
    if job_id.startswith(answers.SCHEDULE_PREFIX):
        return get(tx, caller, schedules.delete(tx, caller, job_id).id)
    lock_org(tx, caller.require(Permission.RUN_JOBS))
    job = find(tx, caller, job_id)
    if job.member_id != caller.member_id:
        caller.require(Permission.MANAGE)
    stopping.cancel(tx, job)
    return views.describe(tx, [job])[0]


def preempt(tx: Tx, caller: Caller, job_id: str) -> answers.Job:
    caller.require_admin()
    job = permissions.get_locked(tx, Job, Message("jobs.noun_job"), job_id)
    if job.state in ("provisioning", "starting", "running"):
        audit.record(tx, caller.actor, "job.preempted", job.org_id, job_id)
        stopping.stop(tx, attempts.current(tx, job), outcomes.PREEMPTED)
    return views.describe(tx, [job])[0]


def list_unfinished(
    tx: Tx, caller: Caller, paging: PageRequest, *, is_waiting: bool
) -> Rows[tuple[str, answers.Job]]:
    """Of every organisation, oldest first, each with its organisation's id."""
    caller.require_admin()
    query = select(Job).where(Job.state.in_(["queued"] if is_waiting else _PLACED))
    rows = paginate(tx, query, Job.id, paging)
    org_ids = [job.org_id for job in rows.items]
    return Rows(list(zip(org_ids, views.describe(tx, rows.items), strict=True)), rows.next_cursor)


def list_placed(tx: Tx, caller: Caller, limit: int) -> list[answers.Job]:
    query = scoped(Job, caller.require(Permission.SEE_JOBS)).where(Job.state.in_(_PLACED))
    return views.describe(tx, tx.scalars(query.order_by(Job.id.desc()).limit(limit)).all())


def waiting_by_reason(tx: Tx, caller: Caller) -> dict[str | None, int]:
    caller.require_admin()
    query = select(Job.reason_code, func.count()).filter_by(state="queued")
    return dict(tx.execute(query.group_by(Job.reason_code).order_by(func.count().desc())).all())


def spec_of(tx: Tx, caller: Caller, job_id: str) -> dict[str, Any]:
    """To run it again, without what was left at its default or tied it to other jobs."""
    job = find(tx, caller, job_id)
    if not job.workload.can_run_again:
        raise Conflict(Message("jobs.cannot_run_again"))
    return job.spec.model_dump(mode="json", exclude={"after"}, exclude_defaults=True)
