"""Submits the jobs that are due. Every worker does this, and none needs a lease.

One transaction, under the organisation's lock, writes the run, its job and the next time.
"""

from datetime import datetime, timedelta

from pydantic import ValidationError
from sqlalchemy import delete, select

from gardu.messages import Message
from gardu.spec import cron
from gardu.spec.fields import first_problem
from gardu.spec.job import JobSpec
from gardu_server.core.errors import Invalid, Refusal
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.recovery import timelines, unconfirmed
from gardu_server.identity import accounts, audit, keys
from gardu_server.identity.permissions import SYSTEM, Caller, Permission, get_locked
from gardu_server.jobs.models import Job
from gardu_server.jobs.schedules import states
from gardu_server.jobs.schedules.models import Run, Schedule
from gardu_server.jobs.submission import admission
from gardu_server.notifications import events
from gardu_server.notifications.events import Event

KEPT_RUNS = 1000
_LATE_AFTER = timedelta(seconds=30)  # Later than this, no worker was running at the time.


def fire_due(platform: Platform) -> float:
    """Return the seconds to the next whole minute, before which nothing falls due."""
    with platform.read() as tx:
        due = select(Schedule.id).where(Schedule.next_run_at <= tx.now)
        schedule_ids = tx.scalars(due.order_by(Schedule.next_run_at, Schedule.id)).all()
    if schedule_ids and timelines.is_in_charge(platform):  # Or the original runs them.
        for schedule_id in schedule_ids:
            with suppress_and_log("schedule", schedule_id=schedule_id), platform.write() as tx:
                fire(tx, schedule_id)
    return 60 - platform.clock().timestamp() % 60


def fire(tx: Tx, schedule_id: str) -> None:
    schedule = get_locked(tx, Schedule, Message("schedules.noun"), schedule_id)
    due_at = schedule.next_run_at
    if due_at is None or due_at > tx.now:
        return  # Another worker, or a pause, came first.
    unfinished = select(Job.id).filter_by(id=schedule.last_job_id, finished_at=None)
    if job_id := tx.scalar(unfinished):
        if tx.now - due_at > _LATE_AFTER and not _is_due_again(tx, schedule):
            return  # The outage may have held up that job, or the news of its end.
        _skip(tx, schedule, due_at, "overlap", Message("schedules.overlap", job_id=job_id))
    else:
        _run(tx, schedule, due_at)
    if schedule.state == "active":
        states.plan_next_run(tx, schedule)
        _merge_missed(tx, schedule, due_at)


def _is_due_again(tx: Tx, schedule: Schedule) -> bool:
    zone = accounts.time_zone(tx, schedule.org_id)
    due_at = cron.next_after(schedule.cron_line, tx.now - _LATE_AFTER, zone)
    return due_at is not None and due_at <= tx.now


def _run(tx: Tx, schedule: Schedule, due_at: datetime) -> None:
    role = accounts.role_of(tx, schedule.member_id)
    caller = Caller(schedule.key_id, role or "", schedule.org_id, schedule.member_id)
    if reason := _lost_right(tx, caller):
        _refuse(tx, schedule, due_at, *reason, tell_member_id=None)
        states.pause(schedule, *reason)
        audit.record(tx, SYSTEM.actor, "schedule.paused", schedule.org_id, schedule.id)
        return
    try:
        unconfirmed.refuse(tx, schedule.member_id, schedule.key_id)
        offer, after = admission.admit(tx, caller, _spec_of_run(schedule))
    except Refusal as refusal:
        _refuse(tx, schedule, due_at, refusal.code, refusal.message, schedule.member_id)
        return
    job = admission.enqueue(tx, caller, offer, after, schedule_id=schedule.id)
    schedule.last_job_id = job.id
    states.note_quote(schedule, offer)
    _record(tx, schedule, due_at, outcome="submitted", job_id=job.id)


def _lost_right(tx: Tx, caller: Caller) -> tuple[str, Message] | None:
    if not caller.may(Permission.RUN_JOBS):
        return "member_not_allowed", Message("schedules.member_not_allowed")
    if keys.was_revoked(tx, caller.actor):  # Or a leaked key would go on spending.
        return "key_revoked", Message("schedules.key_revoked")
    return None


def _spec_of_run(schedule: Schedule) -> JobSpec:
    try:
        return JobSpec.model_validate(schedule.spec | {"schedule": None})
    except ValidationError as error:  # The rules may have changed since it was saved.
        problem = first_problem(error)
        raise Invalid(problem.field, problem.problem) from None


def _merge_missed(tx: Tx, schedule: Schedule, due_at: datetime) -> None:
    """One record stands for all the times between this run's and the next one's."""
    zone = accounts.time_zone(tx, schedule.org_id)
    missed_at = cron.next_after(schedule.cron_line, due_at, zone)
    if missed_at and schedule.next_run_at and missed_at < schedule.next_run_at:
        until = f"{tx.now.astimezone(zone):%Y-%m-%d %H:%M %Z}"
        _skip(tx, schedule, missed_at, "merged", Message("schedules.merged", until=until))


def _skip(tx: Tx, schedule: Schedule, due_at: datetime, code: str, message: Message) -> None:
    _record(tx, schedule, due_at, outcome="skipped", reason_code=code, reason_message=message)
    facts = _facts(schedule, due_at, code, message)
    events.emit(tx, schedule.org_id, Event.SCHEDULE_SKIPPED, facts)


def _refuse(
    tx: Tx,
    schedule: Schedule,
    due_at: datetime,
    code: str,
    message: Message,
    tell_member_id: str | None,
) -> None:
    """With no member to tell, the owners are told. A repeat is mailed once a day."""
    last, zone = states.last_run(tx, schedule.id), accounts.time_zone(tx, schedule.org_id)
    is_repeat = (
        last is not None
        and last.reason_code == code
        and last.due_at.astimezone(zone).date() == due_at.astimezone(zone).date()
    )
    _record(tx, schedule, due_at, outcome="refused", reason_code=code, reason_message=message)
    events.emit(
        tx,
        schedule.org_id,
        Event.SCHEDULE_REFUSED,
        _facts(schedule, due_at, code, message),
        member_id=tell_member_id,
        by_mail=not is_repeat,
    )


def _facts(schedule: Schedule, due_at: datetime, code: str, message: Message) -> events.Facts:
    at = due_at.isoformat().replace("+00:00", "Z")
    reason = {"code": code, "message": message}
    return {"id": schedule.id, "name": schedule.name, "at": at, "reason": reason}


def _record(tx: Tx, schedule: Schedule, due_at: datetime, **columns: object) -> None:
    last = states.last_run(tx, schedule.id)
    number = last.number + 1 if last else 1
    tx.add(Run(schedule_id=schedule.id, due_at=due_at, number=number, **columns))
    own = delete(Run).filter_by(schedule_id=schedule.id)
    tx.change(own.where(Run.number <= number - KEPT_RUNS))
