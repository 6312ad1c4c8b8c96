"""What a customer does with schedules."""

from zoneinfo import ZoneInfo

from sqlalchemy import Select, func, select

from gardu import models as answers
from gardu.messages import Message
from gardu.spec.job import JobSpec
from gardu_server.core.errors import Conflict
from gardu_server.core.ids import new_id
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.identity import accounts, audit
from gardu_server.identity.permissions import Caller, Permission, get_scoped, lock_org, scoped
from gardu_server.jobs.schedules import states, views
from gardu_server.jobs.schedules.models import Run, Schedule
from gardu_server.jobs.submission import admission

MAX_SCHEDULES = 100
_PAUSED = "paused", Message("schedules.paused")


def save(tx: Tx, caller: Caller, spec: JobSpec) -> answers.Job:
    """Create a schedule, or replace the one of that name. It must be able to run today."""
    org_id = caller.require(Permission.RUN_JOBS)
    offer, _ = admission.admit(tx, caller, spec)
    schedule = tx.scalar(_undeleted(org_id).filter_by(name=spec.name))
    if schedule is None:
        _require_room(tx, org_id)
        schedule = Schedule(
            id=new_id("schedule"),
            org_id=org_id,
            name=spec.name,
            created_at=tx.now,
            replaced_at=None,
            last_job_id=_last_job_of_deleted(tx, org_id, spec.name),
        )
    elif "name" not in spec.model_fields_set:  # Two specs with no name need not be the same job.
        raise Conflict(Message("schedules.needs_name", name=spec.name))
    else:
        _require_own(caller, schedule)
        schedule.replaced_at = tx.now
    schedule.spec = spec.model_dump(mode="json", exclude_unset=True)
    states.note_quote(schedule, offer)
    _activate_for(tx, caller, schedule)
    tx.add(schedule)
    _audit(tx, caller, "replaced" if schedule.replaced_at else "created", schedule)
    return views.as_job(tx, schedule)


def get(tx: Tx, caller: Caller, schedule_id: str) -> answers.Schedule:
    return views.describe(tx, _find(tx, caller, schedule_id))


def get_as_job(tx: Tx, caller: Caller, schedule_id: str) -> answers.Job:
    return views.as_job(tx, _find(tx, caller, schedule_id))


def list_schedules(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[answers.Schedule]:
    rows = paginate(tx, _undeleted(caller.require(Permission.SEE_JOBS)), Schedule.id, paging)
    return Rows([views.describe(tx, schedule) for schedule in rows.items], rows.next_cursor)


def list_runs(
    tx: Tx, caller: Caller, schedule_id: str, paging: PageRequest
) -> Rows[answers.ScheduledRun]:
    query = select(Run).filter_by(schedule_id=_find(tx, caller, schedule_id).id)
    rows = paginate(tx, query, Run.number, paging, newest_first=True)
    return Rows(views.describe_runs(tx, rows.items), rows.next_cursor)


def pause(tx: Tx, caller: Caller, schedule_id: str) -> answers.Schedule:
    schedule = _lock(tx, caller, schedule_id)
    if schedule.state == "active":
        states.pause(schedule, *_PAUSED)
        _audit(tx, caller, "paused", schedule)
    return views.describe(tx, schedule)


def resume(tx: Tx, caller: Caller, schedule_id: str) -> answers.Schedule:
    schedule = _lock(tx, caller, schedule_id)
    if schedule.state == "deleted":
        raise Conflict(Message("schedules.is_deleted"))
    if schedule.state == "paused" or schedule.key_id != caller.actor:
        _activate_for(tx, caller, schedule)
        _audit(tx, caller, "resumed", schedule)
    return views.describe(tx, schedule)


def delete(tx: Tx, caller: Caller, schedule_id: str) -> answers.Schedule:
    schedule = _lock(tx, caller, schedule_id)
    if schedule.state != "deleted":
        states.delete(schedule)
        _audit(tx, caller, "deleted", schedule)
    return views.describe(tx, schedule)


def time_zone(tx: Tx, caller: Caller) -> answers.TimeZone:
    zone = accounts.time_zone(tx, caller.require(Permission.SEE_ACCOUNT))
    return answers.TimeZone(time_zone=zone.key)


def set_time_zone(tx: Tx, caller: Caller, zone: ZoneInfo) -> answers.TimeZone:
    org_id = lock_org(tx, caller.require(Permission.MANAGE))
    old_zone = accounts.time_zone(tx, org_id)
    accounts.set_time_zone(tx, caller, zone)
    for schedule in tx.scalars(scoped(Schedule, org_id).filter_by(state="active")).all():
        states.follow_time_zone(tx, schedule, old_zone, zone)
    return time_zone(tx, caller)


def require_code_unused(tx: Tx, org_id: str, code_id: str) -> None:
    using = _undeleted(org_id).where(Schedule.spec["code"].as_string() == code_id)
    if schedule := tx.scalar(using.limit(1)):
        raise Conflict(Message("schedules.needs_code", name=schedule.name), code="in_use")


def replay(tx: Tx, action: str, schedule_id: str) -> None:
    """In a restored database, for a change that was made after its backup."""
    schedule = tx.get(Schedule, schedule_id)
    if schedule is None or schedule.state == "deleted":
        return
    if action == "schedule.deleted":
        states.delete(schedule)
    elif action == "schedule.replaced":
        states.pause(schedule, "out_of_date", Message("schedules.out_of_date"))
    elif action == "schedule.paused" and schedule.state == "active":
        states.pause(schedule, *_PAUSED)
    elif action == "schedule.resumed" and schedule.reason_code == "paused":
        states.activate(tx, schedule)


def _undeleted(org_id: str) -> Select[Schedule]:
    return scoped(Schedule, org_id).where(Schedule.state != "deleted")


def _last_job_of_deleted(tx: Tx, org_id: str, name: str) -> str | None:
    """It may still be running, and the new schedule's first run must not overlap it."""
    deleted = select(Schedule.last_job_id).filter_by(org_id=org_id, name=name)
    return tx.scalar(deleted.order_by(Schedule.id.desc()).limit(1))


def _find(tx: Tx, caller: Caller, schedule_id: str) -> Schedule:
    org_id = caller.require(Permission.SEE_JOBS)
    return get_scoped(tx, Schedule, org_id, Message("schedules.noun"), id=schedule_id)


def _lock(tx: Tx, caller: Caller, schedule_id: str) -> Schedule:
    lock_org(tx, caller.require(Permission.RUN_JOBS))
    schedule = _find(tx, caller, schedule_id)
    _require_own(caller, schedule)
    return schedule


def _require_own(caller: Caller, schedule: Schedule) -> None:
    if schedule.member_id != caller.member_id:
        caller.require(Permission.MANAGE)


def _require_room(tx: Tx, org_id: str) -> None:
    count = select(func.count()).select_from(_undeleted(org_id).subquery())
    if tx.scalars(count).one() >= MAX_SCHEDULES:
        raise Conflict(Message("schedules.too_many", limit=MAX_SCHEDULES))


def _activate_for(tx: Tx, caller: Caller, schedule: Schedule) -> None:
    schedule.member_id, schedule.key_id = str(caller.member_id), caller.actor
    states.activate(tx, schedule)


def _audit(tx: Tx, caller: Caller, change: str, schedule: Schedule) -> None:
    details = {"name": schedule.name, "schedule": schedule.cron_line}
    audit.record(tx, caller.actor, f"schedule.{change}", schedule.org_id, schedule.id, **details)
