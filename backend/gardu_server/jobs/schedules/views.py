"""Schedules and their runs as the API shows them."""

from collections.abc import Sequence

from sqlalchemy import select

from gardu import models as answers
from gardu.messages import Message
from gardu_server.core.platform import Tx
from gardu_server.core.translation import translate
from gardu_server.identity import accounts
from gardu_server.jobs import views as job_views
from gardu_server.jobs.models import Job
from gardu_server.jobs.schedules import states
from gardu_server.jobs.schedules.models import Run, Schedule


def describe(tx: Tx, schedule: Schedule) -> answers.Schedule:
    last = states.last_run(tx, schedule.id)
    status = {
        "schedule": schedule.cron_line,
        "time_zone": accounts.time_zone(tx, schedule.org_id).key,
        "reason": _reason(schedule),
        "last_run": describe_runs(tx, [last])[0] if last else None,
    }
    return answers.Schedule.model_validate(vars(schedule) | status)


def describe_runs(tx: Tx, runs: Sequence[Run]) -> list[answers.ScheduledRun]:
    query = select(Job.id, Job.state).where(Job.id.in_([run.job_id for run in runs]))
    job_states: dict[str | None, str] = dict(tx.execute(query).all())
    return [
        answers.ScheduledRun.model_validate(
            vars(run) | {"reason": _reason(run), "job_state": job_states.get(run.job_id)}
        )
        for run in runs
    ]


def as_job(tx: Tx, schedule: Schedule) -> answers.Job:
    """For the routes of jobs: one that is queued until its schedule is deleted."""
    code, message = schedule.reason_code, schedule.reason_message
    if schedule.next_run_at:
        local = schedule.next_run_at.astimezone(accounts.time_zone(tx, schedule.org_id))
        at = f"{local:%Y-%m-%d %H:%M %Z}"
        code, message = "scheduled", Message("schedules.next_run", at=at, id=schedule.id)
    estimate = schedule.estimate
    unsaved = Job(
        id=schedule.id,
        org_id=schedule.org_id,
        member_id=schedule.member_id,
        schedule_id=schedule.id,
        stored_spec=schedule.filled_spec | {"schedule": schedule.cron_line},
        nodes=schedule.filled_spec["nodes"],
        gpus_per_node=schedule.filled_spec["gpus_per_node"],
        price_idr_per_gpu_hour=estimate["price_idr_per_gpu_hour"],
        cpu_idr_per_hour=0 if estimate["gpus"] else estimate["price_idr_per_hour"],
        state="cancelled" if schedule.state == "deleted" else "queued",
        reason_code=code,
        reason_message=message,
        created_at=schedule.created_at,
    )
    return job_views.describe(tx, [unsaved])[0]


def _reason(row: Schedule | Run) -> answers.Reason | None:
    if row.reason_code is None or row.reason_message is None:
        return None
    return answers.Reason(code=row.reason_code, message=translate(row.reason_message))
