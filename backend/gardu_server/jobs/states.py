"""The one transition table. Every change of a job's state goes through `move`."""

from contextvars import copy_context
from datetime import timedelta
from functools import partial

import structlog

from gardu import service_log
from gardu.messages import Message
from gardu.models import FINAL_STATES, JobState
from gardu_server.billing.metering import meters
from gardu_server.core import bus, metrics
from gardu_server.core.platform import Tx
from gardu_server.jobs import dependencies, earlier_jobs
from gardu_server.jobs.models import Job, JobEvent
from gardu_server.notifications import events

log = structlog.get_logger()

NEXT_STATES: dict[str | None, set[JobState]] = {
    None: {"queued"},
    "queued": {"provisioning", "failed", "cancelled"},
    "provisioning": {"starting", "stopping"},
    "starting": {"running", "stopping"},
    "running": {"succeeded", "stopping"},
    "stopping": {"queued", "succeeded", "failed", "cancelled"},
}
_EVENTS = {
    "running": events.Event.JOB_STARTED,
    "queued": events.Event.JOB_REQUEUED,
    "succeeded": events.Event.JOB_SUCCEEDED,
    "failed": events.Event.JOB_FAILED,
    "cancelled": events.Event.JOB_CANCELLED,
}
# Past its grace period, how long a node may take to confirm that its processes are gone.
KILL_TIMEOUT_SECONDS = 60
# The reason of a job behind its own sweep's cap. That time neither ages it nor times it out.
SWEEP_LIMIT = "sweep_limit"


class IllegalTransition(Exception):
    pass


def move(
    tx: Tx, job: Job, to: JobState, code: str, message: Message, *, is_reason: bool = False
) -> None:
    """Change the state and write the event. With `is_reason` the job shows it as its reason."""
    _move(tx, job, to, code, message, is_reason)
    ended = [job] if to in FINAL_STATES else []
    while ended:  # A loop, since a pipeline may be longer than Python's stack is deep.
        earlier = ended.pop()
        for later in dependencies.resolve(tx, earlier):
            has_succeeded = earlier.state == "succeeded"
            failure = (
                earlier_jobs.settle(tx, later) if has_succeeded else dependencies.failure(earlier)
            )
            if failure:
                _move(tx, later, "failed", *failure, True)
                ended.append(later)
            else:
                restart_wait(tx, later)
                tx.wake(bus.SCHEDULER)


def _move(tx: Tx, job: Job, to: JobState, code: str, message: Message, is_reason: bool) -> None:
    is_guarded = job.state is None or job.org_id in tx.locked_orgs  # Nobody else sees a new job.
    if not is_guarded or to not in NEXT_STATES.get(job.state, ()):
        raise IllegalTransition(f"{job.id} cannot go from {job.state} to {to}")
    was_queued = job.state == "queued" and to in FINAL_STATES
    is_new, job.state = job.state is None, to
    job.reason_code, job.reason_message = (code, message) if is_reason else (None, None)
    job.finished_at = tx.now if to in FINAL_STATES else None
    timeouts_seconds = {
        "queued": tx.settings.queue_timeout_seconds,
        "starting": tx.settings.start_timeout_seconds,
        "stopping": job.grace_seconds + KILL_TIMEOUT_SECONDS,
    }
    # A placed job's deadline depends on its nodes' boot, and a running job's on its funding.
    set_deadline(tx, job, timeouts_seconds.get(to))
    record_event(tx, job, code, message)
    facts = {"job_id": job.id, "org_id": job.org_id, "state": to, "reason": code}
    tx.after_commit.append(metrics.JOB_MOVES.labels(to).inc)
    tx.after_commit.append(partial(copy_context().run, log.info, service_log.JOB_MOVED, **facts))
    if to in _EVENTS and not is_new and job.workload.emits_events:
        events.emit(
            tx, job.org_id, _EVENTS[to], lambda: _event_facts(tx, job), member_id=job.member_id
        )
    if to == "queued" or was_queued:  # Those behind it move up.
        tx.wake(bus.SCHEDULER)
    if to in FINAL_STATES:
        tx.wake(bus.job_topic(job.id))
        if job.workload.serves_requests:
            tx.wake(bus.ENDPOINTS)


def _event_facts(tx: Tx, job: Job) -> dict[str, object]:
    cost_idr, refunded_idr = meters.totals_idr(tx, [job.id])
    return {
        "id": job.id,
        "name": job.spec.name,
        "project": job.spec.project,
        "labels": job.spec.labels,
        "state": job.state,
        "reason": job.reason_code and {"code": job.reason_code, "message": job.reason_message},
        "exit_code": job.exit_code,
        "cost_idr": cost_idr,
        "refunded_idr": refunded_idr,
    }


def restart_wait(tx: Tx, job: Job) -> None:
    job.waiting_since = tx.now
    set_deadline(tx, job, tx.settings.queue_timeout_seconds)


def set_deadline(tx: Tx, job: Job, seconds: float | None) -> None:
    job.deadline_at = None if seconds is None else tx.now + timedelta(seconds=seconds)


def record_event(tx: Tx, job: Job, code: str, message: Message) -> None:
    job.event_count += 1
    facts = {"at": tx.now, "state": job.state, "code": code, "message": message}
    tx.append(JobEvent, job_id=job.id, number=job.event_count, **facts)
