"""Commands for schedules. `gardu run` makes one."""

from datetime import datetime
from typing import Annotated
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import typer
from typer import Argument

from gardu.cli.common import Limit, connect
from gardu.cli.output import AsJson, print_json, show, show_list
from gardu.cli.views import describe_price
from gardu.client.customer import Client
from gardu.errors import ApiError
from gardu.models import SCHEDULE_PREFIX, Job, Schedule, ScheduledRun
from gardu.terminal import print_rows, tell

app = typer.Typer(no_args_is_help=True, help="Jobs that run at set times. `gardu run` makes one.")
Which = Annotated[str, Argument(metavar="SCHEDULE", help="The schedule's name or id.")]


@app.command("ls")
def list_schedules(as_json: AsJson = False) -> None:
    """List schedules."""
    show_list(
        connect().schedules,
        as_json,
        "id name state schedule next last",
        next=lambda one: _in_zone(one.next_run_at, one),
        last=lambda one: one.last_run and _outcome(one.last_run),
    )


@app.command("show")
def show_schedule(which: Which, limit: Limit = 20, as_json: AsJson = False) -> None:
    """Show a schedule and its last runs."""
    client = connect()
    schedule = client.schedules.get(_id_of(client, which))
    if as_json:
        print_json(schedule)
        return
    facts = [
        ("Schedule", f"{schedule.id} ({schedule.name})"),
        ("State", schedule.state),
        ("Reason", schedule.reason and schedule.reason.message),
        ("When", _when(schedule)),
        ("Next run", _in_zone(schedule.next_run_at, schedule)),
        ("Each run", describe_price(schedule.estimate)),
    ]
    print_rows(fact for fact in facts if fact[1] is not None)
    print()
    _show_runs(client, schedule, limit, as_json=False)


@app.command()
def runs(which: Which, limit: Limit = 20, as_json: AsJson = False) -> None:
    """List a schedule's runs, newest first, with those that were skipped or refused."""
    client = connect()
    _show_runs(client, client.schedules.get(_id_of(client, which)), limit, as_json)


@app.command()
def pause(which: Which, as_json: AsJson = False) -> None:
    """Start no more runs until it is resumed. A job that it has submitted goes on."""
    client = connect()
    _show_state(client.schedules.pause(_id_of(client, which)), as_json)


@app.command()
def resume(which: Which, as_json: AsJson = False) -> None:
    """Run it again from its next time on, in your name."""
    client = connect()
    _show_state(client.schedules.resume(_id_of(client, which)), as_json)


@app.command("rm")
def delete(which: Which, as_json: AsJson = False) -> None:
    """Delete a schedule. A job that it has submitted goes on."""
    client = connect()
    _show_state(client.schedules.delete(_id_of(client, which)), as_json)


@app.command("time-zone")
def time_zone(
    zone: Annotated[
        str | None, Argument(help="WIB, WITA, WIT, or a name such as Europe/Amsterdam.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show or set the time zone of all the organisation's schedules."""
    schedules = connect().schedules
    found = schedules.time_zone() if zone is None else schedules.set_time_zone(zone)
    show(found, as_json, found.time_zone)


def announce(client: Client, submitted: Job, as_json: bool) -> None:
    """What `gardu run` prints for a spec that has a `schedule`."""
    schedule = client.schedules.get(submitted.id)
    verb = "Replaced" if schedule.replaced_at else "Created"
    tell(f"{verb} the schedule {schedule.name}: {_when(schedule)}")
    if schedule.reason:
        tell(schedule.reason.message)
    else:
        tell(f"Next run: {_in_zone(schedule.next_run_at, schedule)}")
    tell(f"Each run: {describe_price(schedule.estimate)}")
    show(submitted, as_json, submitted.id)


def _id_of(client: Client, which: str) -> str:
    for schedule in client.schedules:
        if schedule.name == which:
            return schedule.id
    if which.startswith(SCHEDULE_PREFIX):
        return which
    raise ApiError(404, "not_found", f"no schedule is named {which!r}; see 'gardu schedule ls'")


def _show_runs(client: Client, schedule: Schedule, limit: int, as_json: bool) -> None:
    show_list(
        client.schedules.runs(schedule.id, limit=limit),
        as_json,
        "due outcome job_id reason",
        due=lambda run: _in_zone(run.due_at, schedule),
        outcome=_outcome,
        reason=lambda run: run.reason and run.reason.message.partition("\n")[0],
    )


def _show_state(schedule: Schedule, as_json: bool) -> None:
    text = f"{schedule.name} is {schedule.state}"
    if schedule.next_run_at:
        text += f", and next runs at {_in_zone(schedule.next_run_at, schedule)}"
    show(schedule, as_json, text)


def _outcome(run: ScheduledRun) -> str:
    return run.job_state or run.outcome


def _when(schedule: Schedule) -> str:
    from gardu.spec.cron import in_words

    return f"{schedule.schedule} ({in_words(schedule.schedule)}), in {schedule.time_zone}"


def _in_zone(moment: datetime | None, schedule: Schedule) -> str | None:
    if moment is None:
        return None
    try:
        local = moment.astimezone(ZoneInfo(schedule.time_zone))
    except ZoneInfoNotFoundError:  # Windows has no list of zones.
        local = moment.astimezone()
    return f"{local:%Y-%m-%d %H:%M %Z}"
