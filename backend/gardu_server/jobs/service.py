"""What a customer does with jobs."""

from sqlalchemy import select

from gardu import models as answers
from gardu.spec import JobSpec
from gardu_server.accounts.access import Caller, May, get_locked, get_scoped, lock_org, scoped
from gardu_server.audit import service as audit
from gardu_server.core.ids import new_id
from gardu_server.core.paging import Rows, Window, page_of
from gardu_server.core.platform import Tx
from gardu_server.jobs import admission, attempts, outcomes, states, views
from gardu_server.jobs.models import Job, JobEvent


def estimate(tx: Tx, caller: Caller, spec: JobSpec) -> answers.Estimate:
    return admission.quote(tx, caller.require(May.SEE_ACCOUNT), spec).estimate


def submit(tx: Tx, caller: Caller, spec: JobSpec) -> answers.Job:
    org_id = caller.require(May.RUN_JOBS)
    offer = admission.quote(tx, org_id, spec)
    admission.check_code(tx, org_id, spec)
    lock_org(tx, org_id)
    admission.check_account(tx, org_id, offer)
    job = Job(
        id=new_id("job"),
        org_id=org_id,
        member_id=caller.member_id,
        spec=offer.spec.model_dump(),
        created_at=tx.now,
        gpu_type=offer.spec.gpu_type,
        region=spec.region,
        nodes=spec.nodes,
        gpus_per_node=spec.gpus_per_node,
        price_idr_per_gpu_hour=offer.terms.price_idr_per_gpu_hour,
        grace_seconds=offer.terms.grace_seconds,
        runtime_left_seconds=spec.max_runtime,
        cost_left_idr=spec.max_cost_idr,
        event_count=0,
        attempt_count=0,
    )
    tx.add(job)
    states.move(tx, job, "queued", "submitted", "Submitted.")
    return views.describe(tx, [job])[0]


def find(tx: Tx, caller: Caller, job_id: str) -> Job:
    return get_scoped(tx, Job, caller.require(May.SEE_JOBS), "job", id=job_id)


def get(tx: Tx, caller: Caller, job_id: str) -> answers.Job:
    return views.describe(tx, [find(tx, caller, job_id)])[0]


def list_jobs(tx: Tx, caller: Caller, state: str | None, window: Window) -> Rows[answers.Job]:
    query = scoped(Job, caller.require(May.SEE_JOBS))
    query = query.filter_by(state=state) if state else query
    rows = page_of(tx, query, Job.id, window, newest_first=True)
    return Rows(views.describe(tx, rows.items), rows.next_cursor)


def list_events(tx: Tx, caller: Caller, job_id: str, window: Window) -> Rows[answers.JobEvent]:
    query = select(JobEvent).filter_by(job_id=find(tx, caller, job_id).id)
    rows = page_of(tx, query, JobEvent.number, window)
    events = [
        answers.JobEvent.model_validate({"at": event.at, "state": event.state, "reason": event})
        for event in rows.items
    ]
    return Rows(events, rows.next_cursor)


def cancel(tx: Tx, caller: Caller, job_id: str) -> answers.Job:
    lock_org(tx, caller.require(May.RUN_JOBS))
    job = find(tx, caller, job_id)
    if job.member_id != caller.member_id:
        caller.require(May.MANAGE)
    if job.state == "queued":
        states.move(tx, job, "cancelled", "cancelled", outcomes.CANCELLED.message, is_reason=True)
    elif job.state not in answers.FINAL_STATES:
        job.cancel_requested = True
        attempts.stop(tx, attempts.current(tx, job), outcomes.CANCELLED)
    return views.describe(tx, [job])[0]


def preempt(tx: Tx, caller: Caller, job_id: str) -> answers.Job:
    caller.require_admin()
    job = get_locked(tx, Job, "job", job_id)
    if job.state in ("provisioning", "starting", "running"):
        audit.record(tx, caller.actor, "job.preempted", job.org_id, job_id)
        attempts.stop(tx, attempts.current(tx, job), outcomes.PREEMPTED)
    return views.describe(tx, [job])[0]
