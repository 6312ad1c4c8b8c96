"""What a customer does with jobs."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import func, select

from gardu import models as answers
from gardu.spec.job import JobSpec
from gardu_server.core.errors import Conflict, Invalid
from gardu_server.core.ids import new_id
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.identity import audit
from gardu_server.identity.permissions import (
    Caller,
    Permission,
    get_locked,
    get_scoped,
    lock_org,
    scoped,
)
from gardu_server.jobs import attempts, dependencies, outcomes, states, views
from gardu_server.jobs.models import Job, JobEvent
from gardu_server.jobs.submission import admission, trials

_PLACED = "provisioning", "starting", "running", "stopping"


def estimate(tx: Tx, caller: Caller, spec: JobSpec) -> answers.Estimate:
    org_id = caller.require(Permission.SEE_ACCOUNT)
    if spec.sweep:
        return trials.estimate(trials.quotes(tx, org_id, spec))
    return admission.quote(tx, org_id, spec).estimate


def submit(tx: Tx, caller: Caller, spec: JobSpec) -> answers.Job:
    if spec.sweep:
        raise Invalid("sweep", "makes many jobs; send this spec to POST /v1/sweeps")
    offer, after = admission.admit(tx, caller, spec, locks=False)
    return views.describe(tx, [enqueue(tx, caller, offer, offer.spec, after)])[0]


def enqueue(
    tx: Tx,
    caller: Caller,
    offer: admission.Quote,
    spec: JobSpec,
    after: Sequence[Job],
    **belonging: object,
) -> Job:
    """`belonging` has the columns that tie it to a sweep or an endpoint."""
    job = Job(
        id=new_id("job"),
        org_id=caller.org_id,
        member_id=caller.member_id,
        spec=spec.model_dump(exclude={"sweep"}),
        created_at=tx.now,
        waiting_since=tx.now,
        gpu_type=spec.gpu_type,
        region=spec.region,
        nodes=spec.nodes,
        gpus_per_node=spec.gpus_per_node,
        topology=spec.topology,
        is_exclusive=spec.exclusive,
        needs_image=spec.image is not None,
        mount_id=offer.mount_id,
        volume_ids=" ".join(offer.volume_ids),
        tier=spec.tier,
        priority=spec.priority,
        reservation_id=spec.reservation,
        price_idr_per_gpu_hour=offer.terms.price_idr_per_gpu_hour,
        list_price_idr_per_gpu_hour=offer.list_price_idr,
        grace_seconds=offer.terms.grace_seconds,
        runtime_left_seconds=spec.max_runtime,
        cost_left_idr=spec.max_cost_idr,
        event_count=0,
        attempt_count=0,
        **belonging,
    )
    states.move(tx, job, "queued", "submitted", "Submitted.")
    tx.add(job)
    if not after:
        return job
    # The same outcome whether the earlier job failed just before this submit or just after.
    if failed := next((first for first in after if first.state in ("failed", "cancelled")), None):
        states.move(tx, job, "failed", *dependencies.failure(failed), is_reason=True)
    else:
        dependencies.add(tx, job, after)
    return job


def find(tx: Tx, caller: Caller, job_id: str) -> Job:
    return get_scoped(tx, Job, caller.require(Permission.SEE_JOBS), "job", id=job_id)


def get(tx: Tx, caller: Caller, job_id: str) -> answers.Job:
    return views.describe(tx, [find(tx, caller, job_id)])[0]


def list_jobs(
    tx: Tx, caller: Caller, state: str | None, paging: PageRequest, sweep_id: str | None = None
) -> Rows[answers.Job]:
    query = scoped(Job, caller.require(Permission.SEE_JOBS))
    query = query.filter_by(state=state) if state else query
    query = query.filter_by(sweep_id=sweep_id) if sweep_id else query
    rows = paginate(tx, query, Job.id, paging, newest_first=True)
    return Rows(views.describe(tx, rows.items), rows.next_cursor)


def list_events(tx: Tx, caller: Caller, job_id: str, paging: PageRequest) -> Rows[answers.JobEvent]:
    query = select(JobEvent).filter_by(job_id=find(tx, caller, job_id).id)
    rows = paginate(tx, query, JobEvent.number, paging)
    events = [
        answers.JobEvent.model_validate({"at": event.at, "state": event.state, "reason": event})
        for event in rows.items
    ]
    return Rows(events, rows.next_cursor)


def cancel(tx: Tx, caller: Caller, job_id: str) -> answers.Job:
    lock_org(tx, caller.require(Permission.RUN_JOBS))
    job = find(tx, caller, job_id)
    if job.member_id != caller.member_id:
        caller.require(Permission.MANAGE)
    stop_for_good(tx, job)
    return views.describe(tx, [job])[0]


def stop_for_good(tx: Tx, job: Job) -> None:
    if job.state == "queued":
        states.move(tx, job, "cancelled", "cancelled", outcomes.CANCELLED.message, is_reason=True)
    elif job.state not in answers.FINAL_STATES:
        job.cancel_requested = True
        attempts.stop(tx, attempts.current(tx, job), outcomes.CANCELLED)


def preempt(tx: Tx, caller: Caller, job_id: str) -> answers.Job:
    caller.require_admin()
    job = get_locked(tx, Job, "job", job_id)
    if job.state in ("provisioning", "starting", "running"):
        audit.record(tx, caller.actor, "job.preempted", job.org_id, job_id)
        attempts.stop(tx, attempts.current(tx, job), outcomes.PREEMPTED)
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
    query = (
        select(Job.reason_code, func.count()).filter_by(state="queued").group_by(Job.reason_code)
    )
    return dict(tx.execute(query.order_by(func.count().desc())).all())


def spec_of(tx: Tx, caller: Caller, job_id: str) -> dict[str, Any]:
    """To run it again, without what was left at its default or tied it to other jobs."""
    spec = find(tx, caller, job_id).spec
    kept = {key: value for key, value in spec.items() if value is not None and key != "after"}
    if (recipe := kept.get("recipe")) and recipe["name"] == "serve":
        raise Conflict("This job is an endpoint's replica. Change the endpoint instead.")
    return JobSpec.model_validate(kept).model_dump(mode="json", exclude_defaults=True)
