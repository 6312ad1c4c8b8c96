"""Cron lines: reading them, and finding the times that they mean."""

from datetime import UTC, datetime, tzinfo
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from gardu.messages import Message
from gardu.spec.fields import fold_case

_NICKNAMES = {
    "hourly": "0 * * * *",
    "daily": "0 0 * * *",
    "midnight": "0 0 * * *",
    "weekly": "0 0 * * 0",
    "monthly": "0 0 1 * *",
    "yearly": "0 0 1 1 *",
    "annually": "0 0 1 1 *",
}
# The fields in order, each with how many values it has.
_FIELDS = {"minute": 60, "hour": 24, "day": 31, "month": 12, "weekday": 7}


def next_after(line: str, moment: datetime, zone: tzinfo) -> datetime | None:
    """In UTC. None if it never comes."""
    from cronsim import CronSim  # Most specs have no schedule.

    for local in CronSim(line, moment.astimezone(zone)):
        # In the hour that repeats when clocks go back, cronsim may name the first time round.
        if local.astimezone(UTC) > moment:
            return local.astimezone(UTC)
    return None


def has_fixed_time(line: str) -> bool:
    minute, hour, *_ = line.split()
    return not (minute.startswith("*") or hour.startswith("*"))


def in_words(line: str) -> str:
    from cronsim import CronSim

    return CronSim(line, datetime.now(UTC)).explain()


def _checked(text: str) -> str:
    fields = _NICKNAMES.get(text.removeprefix("@"), text).upper().split()
    if len(fields) != len(_FIELDS):
        raise ValueError(Message("schedules.cron_fields"))
    for place, (name, size) in enumerate(_FIELDS.items()):
        alone = ["*"] * len(_FIELDS)
        alone[place] = fields[place]
        if not _occurs(" ".join(alone)):
            raise ValueError(Message(f"schedules.cron_bad_{name}", text=fields[place]))
        # Cron reads `*/90` as every 60 minutes, which costs more than its writer meant.
        steps = [int(term.rpartition("/")[2]) for term in fields[place].split(",") if "/" in term]
        if max(steps, default=0) > size:
            raise ValueError(Message("schedules.cron_step", text=fields[place], most=size))
    line = " ".join(fields)
    if not _occurs(line):
        raise ValueError(Message("schedules.cron_never"))
    return line


def _occurs(line: str) -> bool:
    from cronsim import CronSimError

    try:
        return next_after(line, datetime.now(UTC), UTC) is not None
    except CronSimError:
        return False


CronLine = Annotated[
    str, Field(max_length=200), BeforeValidator(fold_case), AfterValidator(_checked)
]
