"""Months, cut at midnight in the operator's time zone."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, time, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from gardu.messages import Message
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Platform, Tx

_MAX_YEARS_AHEAD = 10


class Month(NamedTuple):
    name: str  # Such as 2027-01.
    start: datetime
    end: datetime


def month_of(moment: datetime, zone: ZoneInfo) -> Month:
    local = moment.astimezone(zone)
    start = datetime(local.year, local.month, 1, tzinfo=zone)
    end = (start + timedelta(days=31)).replace(day=1)
    return Month(f"{start:%Y-%m}", start.astimezone(UTC), end.astimezone(UTC))


def this_month(tx: Tx) -> Month:
    return month_of(tx.now, tx.settings.time_zone)


def days(platform: Platform, month: Month) -> Iterator[tuple[datetime, datetime]]:
    """The start and end of each of the month's days that has begun."""
    zone = platform.settings.time_zone
    start = month.start.astimezone(zone)
    while start < month.end and start <= platform.clock():
        end = datetime.combine(start.date() + timedelta(days=1), time(), zone)
        yield start, end
        start = end


def parse(tx: Tx, text: str | None) -> Month:
    """A month as someone typed it; this month if absent."""
    if text is None or text.strip().lower() == "current":
        return this_month(tx)
    tidy = text.strip()
    parts = re.fullmatch(r"(?P<year>2[0-9]{3})[-/.](?P<month>0?[1-9]|1[0-2])", tidy)
    parts = parts or re.fullmatch(r"(?P<month>0?[1-9]|1[0-2])[-/.](?P<year>2[0-9]{3})", tidy)
    if parts is None:
        raise Invalid("month", Message("core.not_a_month", text=tidy[:40]))
    zone = tx.settings.time_zone
    return month_of(datetime(int(parts["year"]), int(parts["month"]), 1, tzinfo=zone), zone)


def future_time(tx: Tx, field: str, moment: datetime | None) -> datetime:
    """A time that someone typed: now if absent, and the operator's if it has no zone."""
    if moment is None:
        return tx.now
    if moment.year > tx.now.year + _MAX_YEARS_AHEAD:
        raise Invalid(field, Message("core.too_far_ahead", years=_MAX_YEARS_AHEAD))
    moment = moment.replace(tzinfo=moment.tzinfo or tx.settings.time_zone)
    if moment < tx.now:
        raise Invalid(field, Message("core.in_the_past"))
    return moment.astimezone(UTC)
