"""What becomes of a job when its attempt has closed: a refund, another try, or its end."""

from datetime import timedelta

from sqlalchemy import func, select

from gardu.messages import Message, lines, sentences
from gardu_server.billing.metering import meters, refunds
from gardu_server.core.platform import Tx
from gardu_server.fleet import inventory, provisioning
from gardu_server.fleet.topology import ANY_MOUNT
from gardu_server.jobs import outcomes, states
from gardu_server.jobs.ending import undelivered
from gardu_server.jobs.models import Attempt, Job
from gardu_server.jobs.outcomes import Blame
from gardu_server.storage.volumes import checkpoints, mounts, writers

_FIRST_BACKOFF_SECONDS = 10
_LONGEST_BACKOFF_SECONDS = 300
_LONGEST_WAIT_SECONDS = 900  # Between two tries of a provider that is full.
# This much saved work renews the budget of restarts: a run of weeks will meet many faults.
_HEALTHY_MS = 3600 * 1000


def conclude(tx: Tx, attempt: Attempt) -> None:
    job = attempt.job
    has_reported = attempt.milestones.snapshot_ms is not None
    has_saved = has_reported or any(node.has_checkpoints for node in attempt.nodes)
    if has_saved and not attempt.stores_checkpoints:
        job.mount_id = attempt.mount_id or ANY_MOUNT  # Later attempts and resumes need that mount.
    # A lost node may have saved without saying so.
    may_have_saved = job.mount_id is not None or any(node.is_cut_off for node in attempt.nodes)
    if may_have_saved and attempt.started_at and not attempt.stores_checkpoints:
        mounts.add(tx, job.org_id, job.id, attempt.mount_id)
        if attempt.reason_code or not checkpoints.of_job(tx, job.id):
            mounts.request_scan(tx, job.id, attempt.mount_id)
    if job.volume_ids:
        writers.end_attempt(tx, attempt.id)
    if all(node.finished_well for node in attempt.nodes):
        # It finished by itself before any stop reached it, and the work is paid for.
        attempt.reason_code = attempt.reason_message = attempt.blame = None
        job.exit_code = 0
        states.move(tx, job, "succeeded", "succeeded", Message("jobs.succeeded"))
        return
    code, message = attempt.reason_code or "", _reason(tx, attempt)
    if attempt.blame in (Blame.PLATFORM, Blame.OPERATOR):
        _refund(tx, attempt, code)
    reading = meters.readings(tx, [job.id])[attempt.id]
    if job.runtime_left_seconds is not None:
        job.runtime_left_seconds -= reading.seconds
    if job.cost_left_idr is not None:
        job.cost_left_idr -= reading.cost_idr - reading.refunded_idr
    if job.mount_id is not None or checkpoints.region_of(tx, job.id):
        # Its checkpoints are there, and no other region can read them.
        job.region = job.region or inventory.region_of(tx, attempt.nodes[0].node_id)
    if job.exit_code is None:
        job.exit_code = attempt.exit_code
    if _is_cancelled(attempt):
        states.move(tx, job, "cancelled", "cancelled", message, is_reason=True)
    elif not _take_another_try(tx, job, attempt):
        if attempt.blame == Blame.PLATFORM:
            message = sentences(message, Message("jobs.restart_limit", times=job.restart_count))
        states.move(tx, job, "failed", code, message, is_reason=True)
    elif limit := job.terms.spent_limit:
        reached = outcomes.limit_reached(limit).message
        message = Message("jobs.stopped_by_limit", limit=reached, earlier=message)
        states.move(tx, job, "failed", limit, message, is_reason=True)
    else:
        message = Message("jobs.trying_again", reason=message)
        states.move(tx, job, "queued", code, message, is_reason=True)


def _is_cancelled(attempt: Attempt) -> bool:
    return attempt.job.cancel_requested and not attempt.was_kept


def _reason(tx: Tx, attempt: Attempt) -> Message:
    message = outcomes.CANCELLED.message if _is_cancelled(attempt) else attempt.reason_message
    reminder = undelivered.reminder(tx, attempt.id)
    if message and not reminder:
        return message
    # A message of several lines ends with the job's own last lines.
    join = lines if "\n" in str(message) else sentences
    return join(message, reminder)


def _refund(tx: Tx, attempt: Attempt, cause: str) -> None:
    serving_ms = attempt.nodes[0].serving_ms
    refund = refunds.grant(tx, attempt.id, cause, attempt.milestones.snapshot_ms, serving_ms)
    if refund is None:
        return
    facts = {"amount_idr": refund.paid_idr, "seconds": refund.seconds}
    message = Message("jobs.refunded_work", **facts)
    if serving_ms is not None:
        message = Message("jobs.refunded_start_up", **facts)
    if waiting_idr := refund.amount_idr - refund.paid_idr:
        message = sentences(message, Message("jobs.refund_over_cap", amount_idr=waiting_idr))
    states.record_event(tx, attempt.job, "refunded", message)


def _take_another_try(tx: Tx, job: Job, attempt: Attempt) -> bool:
    """Whether the job goes back to the queue. If so, this counts the try and sets its pause."""
    if (attempt.useful_work(attempt.heard_ms).snapshot_ms or 0) >= _HEALTHY_MS:
        job.restart_count = 0
    if attempt.blame == Blame.JOB and job.retry_count < job.spec.retries:
        job.retry_count += 1
        job.waiting_since = tx.now
        return True
    if attempt.reason_code == provisioning.NO_CAPACITY:
        return _wait_for_room(tx, job)
    if attempt.blame == Blame.TERMS:
        return not (job.reservation_id and attempt.reason_code == outcomes.RESERVATION_ENDED.code)
    if attempt.blame == Blame.PLATFORM and job.restart_count < tx.settings.max_restarts:
        if job.restart_count:
            seconds = _FIRST_BACKOFF_SECONDS << (job.restart_count - 1)
            job.not_before = tx.now + timedelta(seconds=min(seconds, _LONGEST_BACKOFF_SECONDS))
        job.restart_count += 1
    elif attempt.blame != Blame.OPERATOR:
        return False
    if attempt.reason_code == outcomes.PREEMPTED.code:
        # It gave way on purpose, so it must not take the same GPUs straight back.
        job.not_before = tx.now + timedelta(seconds=_FIRST_BACKOFF_SECONDS)
    else:
        job.is_restarting = True
    return True


def _wait_for_room(tx: Tx, job: Job) -> bool:
    """A full provider uses up no restarts: only the queue's timeout ends the wait."""
    pause_seconds = min(_FIRST_BACKOFF_SECONDS * job.attempt_count**2, _LONGEST_WAIT_SECONDS)
    job.not_before = tx.now + timedelta(seconds=pause_seconds)
    ran_until = tx.scalar(select(func.max(Attempt.ended_at)).filter_by(job_id=job.id))
    waited = tx.now - max(job.waiting_since, ran_until or job.waiting_since)
    return waited.total_seconds() < tx.settings.queue_timeout_seconds
