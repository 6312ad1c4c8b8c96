"""Moves a schedule between active, paused and deleted, and keeps its next time in step."""

from datetime import UTC
from zoneinfo import ZoneInfo

from sqlalchemy import select

from gardu.messages import Message
from gardu.spec import cron
from gardu_server.core.platform import Tx
from gardu_server.identity import accounts
from gardu_server.jobs.schedules.models import Run, Schedule
from gardu_server.jobs.submission.quotes import Quote


def activate(tx: Tx, schedule: Schedule) -> None:
    """A run that is due, and that no worker has come to yet, stays due."""
    schedule.state, schedule.reason_code, schedule.reason_message = "active", None, None
    if schedule.next_run_at is None or schedule.next_run_at > tx.now:
        plan_next_run(tx, schedule)


def follow_time_zone(tx: Tx, schedule: Schedule, old: ZoneInfo, new: ZoneInfo) -> None:
    """As when clocks change: a run at a fixed time of day is neither doubled nor dropped."""
    due_at, last = schedule.next_run_at, last_run(tx, schedule.id)
    if due_at is None or due_at <= tx.now:
        return
    moved_to = max(due_at.astimezone(old).replace(tzinfo=new).astimezone(UTC), tx.now)
    if cron.has_fixed_time(schedule.cron_line) and (last is None or moved_to > last.due_at):
        schedule.next_run_at = moved_to
    else:
        plan_next_run(tx, schedule)


def plan_next_run(tx: Tx, schedule: Schedule) -> None:
    last = last_run(tx, schedule.id)
    # This server's clock may be behind that of the worker which made the last run.
    after = max(tx.now, last.due_at) if last else tx.now
    zone = accounts.time_zone(tx, schedule.org_id)
    schedule.next_run_at = cron.next_after(schedule.cron_line, after, zone)
    if schedule.next_run_at is None:  # It names only an hour that the zone's clocks jump over.
        pause(schedule, "never_due", Message("schedules.never_due", zone=zone.key))


def pause(schedule: Schedule, code: str, message: Message) -> None:
    schedule.state, schedule.next_run_at = "paused", None
    schedule.reason_code, schedule.reason_message = code, message


def delete(schedule: Schedule) -> None:
    """The row stays, as a job's does, so that its id can still be asked about."""
    schedule.state, schedule.next_run_at = "deleted", None
    schedule.reason_code, schedule.reason_message = None, None


def note_quote(schedule: Schedule, offer: Quote) -> None:
    schedule.filled_spec = offer.spec.model_dump(mode="json")
    schedule.estimate = offer.estimate.model_dump(mode="json")


def last_run(tx: Tx, schedule_id: str) -> Run | None:
    runs = select(Run).filter_by(schedule_id=schedule_id)
    return tx.scalar(runs.order_by(Run.number.desc()).limit(1))
