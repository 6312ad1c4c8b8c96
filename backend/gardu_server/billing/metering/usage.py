"""Sums of usage records, exact to the second, and each organisation's recent use."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator
from sqlalchemy import (
    ColumnElement,
    Float,
    Select,
    SQLColumnExpression,
    bindparam,
    func,
    literal,
    select,
)

from gardu.messages import Message
from gardu.models import Usage, UsageGroup
from gardu_server.billing.metering.models import Meter, RecentUse, Refund, UsageRecord
from gardu_server.billing.metering.rules import PERIOD_SECONDS, decayed, fresh_weight
from gardu_server.core.errors import Invalid
from gardu_server.core.months import Month, this_month
from gardu_server.core.paging import AnyRow, in_batches
from gardu_server.core.platform import Platform, Tx
from gardu_server.identity import accounts

# SQL for the energy of the attempt with that id. The fleet measures it, so callers pass it in.
JoulesOf = Callable[[SQLColumnExpression[str]], SQLColumnExpression[float | None]]
_COLUMNS: dict[str, tuple[Any, ...]] = {
    "job": (Meter.job_id, Meter.job_name),
    "project": (Meter.project,),
    "member": (Meter.member_id,),
    "gpu_type": (Meter.gpu_type,),
    "label": (Meter.labels,),
}
_SUMS = [
    func.sum(column).label(column.key)
    for column in (UsageRecord.gpu_seconds, UsageRecord.cost_idr, UsageRecord.written_off_idr)
]
_JOULES_PER_KWH = 3_600_000
_PERIODS_PER_DAY = 86400 // PERIOD_SECONDS
_FAR_FUTURE = datetime(9000, 1, 1, tzinfo=UTC)
_RECENT = select(RecentUse.org_id, RecentUse.gpu_type, RecentUse.tier, RecentUse.gpus, RecentUse.at)
_RECENT_OF_ORG = select(RecentUse).filter_by(org_id=bindparam("org_id"))


class _Part(NamedTuple):
    key: tuple[Any, ...]  # The group's columns, or else the period.
    gpu_seconds: int = 0
    cost_idr: int = 0
    refunded_idr: int = 0
    energy_joules: float | None = None


class _Selection(NamedTuple):
    """The use of one organisation, or of some of its jobs, in [start, end)."""

    org_id: str
    start: datetime
    end: datetime
    joules_of: JoulesOf | None = None
    job_ids: Select[str] | None = None

    def rows_of(self, table: type[UsageRecord | Refund]) -> ColumnElement[bool]:
        if self.job_ids is None:
            return table.org_id == self.org_id
        attempts = select(Meter.attempt_id).filter_by(org_id=self.org_id).correlate(None)
        return table.attempt_id.in_(attempts.where(Meter.job_id.in_(self.job_ids)))


def _parse_time(text: str) -> datetime:
    # An unescaped '+' in a query string arrives as a space.
    tidy = re.sub(r"(:[0-9.]+) (\d\d:?\d\d)$", r"\1+\2", text.strip().upper())
    try:
        moment = datetime.fromisoformat(tidy)
    except ValueError:
        raise ValueError(Message("billing.not_a_time")) from None
    if not 1970 <= moment.year < 9000:
        raise ValueError(Message("billing.time_out_of_range"))
    return moment


TimeBound = Annotated[datetime | None, BeforeValidator(_parse_time)]


def period_of(moment: datetime) -> int:
    return int(moment.timestamp() // PERIOD_SECONDS)


def day_of(period: int, zone: tzinfo) -> str:
    return datetime.fromtimestamp(period * PERIOD_SECONDS, zone).date().isoformat()


def within(start: datetime, end: datetime) -> tuple[ColumnElement[bool], ...]:
    """For times on a quarter hour, as every midnight is."""
    return UsageRecord.period >= period_of(start), UsageRecord.period < period_of(end)


def gpu_seconds_this_month(tx: Tx, org_id: str) -> int:
    used = select(func.sum(UsageRecord.gpu_seconds)).where(
        UsageRecord.org_id == org_id, UsageRecord.period >= period_of(this_month(tx).start)
    )
    return int(tx.scalar(used) or 0)


def gpu_seconds_by_type(tx: Tx, month: Month) -> dict[str, int]:
    """Of every organisation."""
    query = select(Meter.gpu_type, func.sum(UsageRecord.gpu_seconds)).join_from(UsageRecord, Meter)
    query = query.where(Meter.gpus > 0, *within(month.start, month.end))
    rows = tx.execute(query.group_by(Meter.gpu_type))
    return {gpu_type: int(gpu_seconds) for gpu_type, gpu_seconds in rows}


def spent_idr(tx: Tx, org_id: str, month: Month, project: str | None, member_id: str | None) -> int:
    """Less refunds."""
    parts = _parts(tx, _Selection(org_id, month.start, month.end), (Meter.project, Meter.member_id))
    return sum(
        part.cost_idr - part.refunded_idr
        for part in parts
        if project in (None, part.key[0]) and member_id in (None, part.key[1])
    )


def cost_of_jobs_idr(
    tx: Tx, org_id: str, job_ids: Select[str], start: datetime, end: datetime
) -> int:
    parts = _parts(tx, _Selection(org_id, start, end, job_ids=job_ids), (Meter.gpu_type,))
    return sum(part.cost_idr for part in parts)


def by_attempt(
    platform: Platform, org_id: str, start: datetime, end: datetime, joules_of: JoulesOf
) -> Iterator[AnyRow]:
    """A day's use: each attempt's meter, and its sums for that day."""
    attempt_id = UsageRecord.attempt_id
    seconds = func.sum(UsageRecord.end_second - UsageRecord.first_second).label("seconds")
    used = select(attempt_id, seconds, *_SUMS)
    used = used.where(UsageRecord.org_id == org_id, *within(start, end))

    def after(last: AnyRow | None, limit: int) -> Select[*tuple[Any, ...]]:
        later = used.where(attempt_id > (last.attempt_id if last else ""))
        sums = later.group_by(attempt_id).order_by(attempt_id).limit(limit).subquery()
        energy_kwh = sums.c.gpu_seconds * _joules_per_gpu_second(joules_of) / _JOULES_PER_KWH
        query = select(sums, Meter, energy_kwh.label("energy_kwh"))
        return query.join(Meter, Meter.attempt_id == sums.c.attempt_id).order_by(sums.c.attempt_id)

    return in_batches(platform, after)


def report(
    tx: Tx,
    org_id: str,
    start: datetime | None,
    end: datetime | None,
    group_by: str | None,
    joules_of: JoulesOf | None = None,
) -> Usage:
    """Usage in [start, end). A time with no zone is in the operator's."""
    zone = tx.settings.time_zone
    start, end = (
        moment if moment.tzinfo else moment.replace(tzinfo=zone)
        for moment in (start or datetime.fromtimestamp(0, UTC), end or _FAR_FUTURE)
    )
    if start > end:
        raise Invalid("from", Message("billing.from_after_to"))
    kind, _, label = (group_by or "").partition(":")
    kind, label = kind.strip().lower(), label.strip()
    if kind not in ("", "day", *_COLUMNS) or (label and kind != "label"):
        raise Invalid("group_by", Message("billing.unknown_grouping", groups=list(_COLUMNS)))
    columns = () if kind == "day" else _COLUMNS[kind or "gpu_type"]
    parts = _parts(tx, _Selection(org_id, start, end, joules_of), columns)
    names = accounts.member_names(tx, org_id) if kind == "member" else {}
    groups: dict[str, list[_Part]] = defaultdict(list)
    for part in parts if kind else ():
        key = part.key[0]
        if kind == "day":
            key = day_of(key, zone)
        elif kind == "label":
            key = json.loads(key).get(label, "") if label else describe_labels(key)
        elif kind == "job":
            names[key] = part.key[1]
        groups[key].append(part)
    return Usage(**_total(parts), groups=_groups(groups, names))


def by_type_and_project(
    tx: Tx, org_id: str, month: Month, joules_of: JoulesOf
) -> list[list[UsageGroup]]:
    """Both from one reading of the records."""
    both: list[dict[str, list[_Part]]] = [defaultdict(list), defaultdict(list)]
    selection = _Selection(org_id, month.start, month.end, joules_of)
    for part in _parts(tx, selection, (Meter.gpu_type, Meter.project)):
        for groups, key in zip(both, part.key, strict=True):
            groups[key].append(part)
    return [_groups(groups, {}) for groups in both]


def describe_labels(labels_json: str) -> str:
    return ", ".join(f"{name}={value}" for name, value in json.loads(labels_json).items())


def preload_recent(tx: Tx, org_id: str) -> None:
    tx.keep(tx.scalars(_RECENT_OF_ORG, {"org_id": org_id}))


def add_recent(tx: Tx, meter: Meter, gpu_seconds: int) -> None:
    """The caller holds the organisation's lock."""
    if meter.tier == "reserved":  # Those GPUs were nobody else's to have.
        return
    key = {"org_id": meter.org_id, "gpu_type": meter.gpu_type, "tier": meter.tier}
    use = tx.get(RecentUse, key) or RecentUse(**key, gpus=0, at=tx.now)
    use.gpus = decayed(use.gpus, (tx.now - use.at).total_seconds()) + fresh_weight(gpu_seconds)
    use.at = tx.now
    tx.add(use)


def recent_gpus_by_account(tx: Tx) -> dict[tuple[str, str, bool], float]:
    """By organisation, GPU type, and whether the tier is spot."""
    now = tx.now
    return {
        (org_id, gpu_type, tier == "spot"): decayed(gpus, (now - at).total_seconds())
        for org_id, gpu_type, tier, gpus, at in tx.rows(_RECENT)
    }


def _joules_per_gpu_second(joules_of: JoulesOf | None) -> ColumnElement[Any]:
    """An attempt's energy is spread evenly over its seconds."""
    if joules_of is None:
        return literal(None).cast(Float)
    return joules_of(Meter.attempt_id) / func.nullif(Meter.seconds * Meter.gpus, 0)


def _groups(parts: dict[str, list[_Part]], names: dict[str, str]) -> list[UsageGroup]:
    return [UsageGroup(key=key, name=names.get(key), **_total(parts[key])) for key in sorted(parts)]


def _total(parts: list[_Part]) -> dict[str, Any]:
    gpu_seconds = sum(part.gpu_seconds for part in parts)
    joules = [part.energy_joules for part in parts if part.energy_joules is not None]
    return {
        "gpu_seconds": gpu_seconds,
        "gpu_hours": gpu_seconds / 3600,
        "cost_idr": sum(part.cost_idr for part in parts),
        "refunded_idr": sum(part.refunded_idr for part in parts),
        "energy_kwh": sum(joules) / _JOULES_PER_KWH if joules else None,
    }


def _parts(tx: Tx, selection: _Selection, columns: Sequence[Any]) -> list[_Part]:
    finders = _whole_periods, _edge_periods, _refunds
    return [part for find in finders for part in find(tx, selection, columns)]


def _whole_periods(tx: Tx, selection: _Selection, columns: Sequence[Any]) -> Iterator[_Part]:
    start, end = selection.start, selection.end
    inside = UsageRecord.period > period_of(start), UsageRecord.period < period_of(end)
    chosen = selection.rows_of(UsageRecord), *inside
    # Summed before the join, which then has a row for each attempt and not for each minute.
    grain: list[SQLColumnExpression[Any]] = [UsageRecord.attempt_id]
    if not columns:
        grain.append(_day_of_period(tx, chosen).label("day"))
    sums = select(*grain, *_SUMS).where(*chosen).group_by(*grain).subquery()
    keys = columns or [sums.c.day]
    amounts = sums.c.gpu_seconds, sums.c.cost_idr, sums.c.written_off_idr
    energy = sums.c.gpu_seconds * _joules_per_gpu_second(selection.joules_of)
    query = select(*keys, *map(func.sum, amounts), func.sum(energy))
    query = query.join_from(sums, Meter, Meter.attempt_id == sums.c.attempt_id).group_by(*keys)
    for *key, gpu_seconds, cost_idr, written_off_idr, joules in tx.execute(query):
        totals = int(gpu_seconds), int(cost_idr), int(written_off_idr)
        yield _Part(tuple(key), *totals, joules and float(joules))


def _day_of_period(tx: Tx, chosen: Sequence[ColumnElement[bool]]) -> SQLColumnExpression[int]:
    """The first period of each record's day; or its own, if the clocks change in the range."""
    span = select(func.min(UsageRecord.period), func.max(UsageRecord.period)).where(*chosen)
    first, last = (period or 0 for period in tx.execute(span).one())
    offsets = {
        datetime.fromtimestamp(period * PERIOD_SECONDS, tx.settings.time_zone).utcoffset()
        for period in (*range(first, last, _PERIODS_PER_DAY), last)
    }
    if len(offsets) > 1:
        return UsageRecord.period
    offset = (offsets.pop() or timedelta()) // timedelta(seconds=PERIOD_SECONDS)
    # Written into the SQL, so that PostgreSQL sees the same expression in GROUP BY.
    shift, day = (literal(number, literal_execute=True) for number in (offset, _PERIODS_PER_DAY))
    return UsageRecord.period - (UsageRecord.period + shift) % day


def _edge_periods(tx: Tx, selection: _Selection, columns: Sequence[Any]) -> Iterator[_Part]:
    """The two quarter hours that the range cuts through, with their records split by the second."""
    start, end = selection.start, selection.end
    query = (
        select(UsageRecord, Meter, _joules_per_gpu_second(selection.joules_of))
        .join(Meter)
        .where(selection.rows_of(UsageRecord))
        .where(UsageRecord.period.in_([period_of(start), period_of(end)]))
    )
    for record, meter, joules_per_gpu_second in tx.execute(query):
        origin = meter.started_at or start
        first = max(record.first_second, math.ceil((start - origin).total_seconds()))
        cut = min(record.end_second, math.ceil((end - origin).total_seconds()))
        if first < cut:
            gpu_seconds = (cut - first) * meter.gpus
            yield _Part(
                tuple(getattr(meter, column.key) for column in columns) or (record.period,),
                gpu_seconds,
                meter.terms.cost_idr(cut) - meter.terms.cost_idr(first),
                record.written_off_idr if cut == record.end_second else 0,
                joules_per_gpu_second and gpu_seconds * float(joules_per_gpu_second),
            )


def _refunds(tx: Tx, selection: _Selection, columns: Sequence[Any]) -> Iterator[_Part]:
    """For the faults in the range, whenever they were paid."""
    query = select(Refund.created_at, Refund.paid_idr, *columns).join_from(Refund, Meter)
    query = query.where(selection.rows_of(Refund), Refund.paid_idr > 0)
    query = query.where(Refund.created_at >= selection.start, Refund.created_at < selection.end)
    for created_at, paid_idr, *key in tx.execute(query):
        yield _Part(tuple(key) or (period_of(created_at),), refunded_idr=paid_idr)
