"""A month's rows, a page at a time. No transaction stays open while a slow client reads."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, time, timedelta
from typing import TypeVar

from gardu_server.billing import ledger
from gardu_server.billing.metering import usage
from gardu_server.core.months import Month
from gardu_server.core.platform import Platform, Tx
from gardu_server.fleet.telemetry import service as telemetry

PAGE_ROWS = 2000
_Row = TypeVar("_Row")


def paged(
    platform: Platform, read: Callable[[Tx, _Row | None, int], Sequence[_Row]]
) -> Iterator[_Row]:
    """`read(tx, last, limit)` returns the rows that follow `last`."""
    last = None
    while True:
        with platform.read() as tx:
            rows = read(tx, last, PAGE_ROWS)
        yield from rows
        if len(rows) < PAGE_ROWS:
            return
        last = rows[-1]


def days(platform: Platform, month: Month) -> Iterator[tuple[datetime, datetime]]:
    """The start and end of each of the month's days that has begun."""
    zone = platform.settings.time_zone
    start = month.start.astimezone(zone)
    while start < month.end and start <= platform.clock():
        end = datetime.combine(start.date() + timedelta(days=1), time(), zone)
        yield start, end
        start = end


def attempts(
    platform: Platform, org_id: str, start: datetime, end: datetime
) -> Iterator[usage.AttemptUse]:
    def read(tx: Tx, last: usage.AttemptUse | None, limit: int) -> Sequence[usage.AttemptUse]:
        return usage.by_attempt(tx, org_id, start, end, telemetry.joules_of, last, limit)

    return paged(platform, read)


def entries(
    platform: Platform, org_id: str, start: datetime, end: datetime, kinds: Sequence[str]
) -> Iterator[ledger.Line]:
    return paged(
        platform, lambda tx, last, limit: ledger.lines(tx, org_id, start, end, kinds, last, limit)
    )
