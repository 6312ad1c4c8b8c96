"""Sums of usage records, exact to the second."""

import math
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from sqlalchemy import func, select

from gardu.models import Usage, UsageGroup
from gardu_server.accounts.access import Caller, May
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx
from gardu_server.metering import refunds
from gardu_server.metering.models import Meter, UsageRecord
from gardu_server.metering.rules import PERIOD_SECONDS

GroupBy = Literal["day", "job", "project", "gpu_type"]
_GROUP_COLUMNS = {"job": Meter.job_id, "project": Meter.project, "gpu_type": Meter.gpu_type}
_FAR_FUTURE = datetime(9000, 1, 1, tzinfo=UTC)


class _Part(NamedTuple):
    key: str | int
    gpu_seconds: int
    cost_idr: int
    written_off_idr: int


def _period_of(moment: datetime) -> int:
    return int(moment.timestamp() // PERIOD_SECONDS)


def gpu_seconds_this_month(tx: Tx, org_id: str) -> int:
    local_now = tx.now.astimezone(tx.settings.time_zone)
    month = local_now.replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    used = select(func.sum(UsageRecord.gpu_seconds)).where(
        UsageRecord.org_id == org_id, UsageRecord.period >= _period_of(month)
    )
    return int(tx.scalar(used) or 0)


def report(
    tx: Tx, caller: Caller, start: datetime | None, end: datetime | None, group_by: GroupBy | None
) -> Usage:
    """Usage in [start, end). A time with no zone is in the operator's."""
    org_id = caller.require(May.SEE_ACCOUNT)
    zone = tx.settings.time_zone
    start, end = (
        moment if moment.tzinfo else moment.replace(tzinfo=zone)
        for moment in (start or datetime.fromtimestamp(0, UTC), end or _FAR_FUTURE)
    )
    if start > end:
        raise Invalid("from", "is later than 'to'")
    parts = [
        *_whole_periods(tx, org_id, start, end, group_by),
        *_edge_periods(tx, org_id, start, end, group_by),
    ]
    groups: dict[str, list[_Part]] = defaultdict(list)
    for part in parts if group_by else ():
        if isinstance(part.key, int):
            day = datetime.fromtimestamp(part.key * PERIOD_SECONDS, zone).date()
            groups[day.isoformat()].append(part)
        else:
            groups[part.key].append(part)
    written_off_idr = sum(part.written_off_idr for part in parts)
    return Usage(
        **_total("", parts).model_dump(exclude={"key"}),
        refunded_idr=written_off_idr + refunds.paid_between_idr(tx, org_id, start, end),
        groups=[_total(key, groups[key]) for key in sorted(groups)],
    )


def _total(key: str, parts: list[_Part]) -> UsageGroup:
    gpu_seconds, cost_idr = sum(p.gpu_seconds for p in parts), sum(p.cost_idr for p in parts)
    return UsageGroup(
        key=key, gpu_seconds=gpu_seconds, gpu_hours=gpu_seconds / 3600, cost_idr=cost_idr
    )


def _whole_periods(
    tx: Tx, org_id: str, start: datetime, end: datetime, group_by: GroupBy | None
) -> Iterator[_Part]:
    key: Any = _GROUP_COLUMNS.get(group_by or "", UsageRecord.period)
    amounts = (UsageRecord.gpu_seconds, UsageRecord.cost_idr, UsageRecord.written_off_idr)
    query = (
        select(key, *map(func.sum, amounts))
        .join_from(UsageRecord, Meter)
        .where(UsageRecord.org_id == org_id)
        .where(UsageRecord.period > _period_of(start), UsageRecord.period < _period_of(end))
        .group_by(key)
    )
    for group, *sums in tx.execute(query):
        yield _Part(group, *map(int, sums))


def _edge_periods(
    tx: Tx, org_id: str, start: datetime, end: datetime, group_by: GroupBy | None
) -> Iterator[_Part]:
    """The two quarter hours that the range cuts through, with their records split by the second."""
    query = (
        select(UsageRecord, Meter)
        .join(Meter)
        .where(UsageRecord.org_id == org_id)
        .where(UsageRecord.period.in_([_period_of(start), _period_of(end)]))
    )
    column = _GROUP_COLUMNS.get(group_by or "")
    for record, meter in tx.execute(query):
        origin = meter.started_at or start
        first = max(record.first_second, math.ceil((start - origin).total_seconds()))
        cut = min(record.end_second, math.ceil((end - origin).total_seconds()))
        if first < cut:
            yield _Part(
                getattr(meter, column.key) if column else record.period,
                (cut - first) * meter.gpus,
                meter.terms.cost_idr(cut) - meter.terms.cost_idr(first),
                record.written_off_idr if cut == record.end_second else 0,
            )
