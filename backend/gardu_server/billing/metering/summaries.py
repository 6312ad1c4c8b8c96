"""A month's GPU time for the dashboard: whole days and no energy, so quicker than a report."""

from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import Select, func, literal, select, union_all

from gardu_server.billing.metering.models import Meter, Refund, UsageRecord
from gardu_server.billing.metering.usage import day_of, describe_labels, period_of, within
from gardu_server.core.months import Month
from gardu_server.core.platform import Tx
from gardu_server.identity import accounts

GROUPS = {
    "project": Meter.project,
    "member": Meter.member_id,
    "gpu_type": Meter.gpu_type,
    "label": Meter.labels,
    "job": Meter.job_id,
}
_PAID_IDR = UsageRecord.cost_idr - UsageRecord.written_off_idr


class Days(NamedTuple):
    spent_idr: Counter[str]  # By date, less refunds.
    gpu_seconds: int


class Group(NamedTuple):
    name: str
    gpu_seconds: int
    spent_idr: int


def by_day(tx: Tx, org_id: str | None, month: Month) -> Days:
    """With no organisation, of all."""
    sums = func.sum(_PAID_IDR), func.sum(UsageRecord.gpu_seconds)
    used = _used(org_id, month, UsageRecord.period, *sums).group_by(UsageRecord.period)
    refunded = _refunded(org_id, month, Refund.created_at, Refund.paid_idr)
    zone, spent_idr, gpu_seconds = tx.settings.time_zone, Counter[str](), 0
    for period, paid_idr, seconds in tx.execute(used):
        spent_idr[day_of(period, zone)] += int(paid_idr)
        gpu_seconds += int(seconds)
    for created_at, refunded_idr in tx.execute(refunded):
        spent_idr[day_of(period_of(created_at), zone)] -= refunded_idr
    return Days(spent_idr, gpu_seconds)


def largest(tx: Tx, org_id: str, month: Month, group_by: str, limit: int) -> list[Group]:
    parts = union_all(
        _used(org_id, month, UsageRecord.attempt_id, UsageRecord.gpu_seconds, _PAID_IDR),
        _refunded(org_id, month, Refund.attempt_id, literal(0), -Refund.paid_idr),
    ).subquery()
    attempt_id, gpu_seconds, paid_idr = parts.c
    key, spent_idr = GROUPS[group_by], func.sum(paid_idr)
    query = select(key, func.sum(gpu_seconds), spent_idr).join_from(
        parts, Meter, Meter.attempt_id == attempt_id
    )
    rows = tx.execute(query.group_by(key).order_by(spent_idr.desc(), key).limit(limit)).all()
    names = {}
    if group_by == "member":
        names = accounts.member_names(tx, org_id)
    elif group_by == "job":
        names = job_names(tx, org_id, [row[0] for row in rows])
    elif group_by == "label":
        names = {row[0]: describe_labels(row[0]) for row in rows}
    return [Group(names.get(key, key), int(seconds), int(idr)) for key, seconds, idr in rows]


def job_names(tx: Tx, org_id: str, job_ids: Collection[str | None]) -> dict[str, str]:
    query = select(Meter.job_id, Meter.job_name, Meter.org_id).where(Meter.job_id.in_(job_ids))
    return {job_id: name for job_id, name, owner_id in tx.execute(query) if owner_id == org_id}


def _used(org_id: str | None, month: Month, *columns: Any) -> Select[*tuple[Any, ...]]:
    query = select(*columns).where(*within(month.start, month.end))
    return query.where(UsageRecord.org_id == org_id) if org_id else query


def _refunded(org_id: str | None, month: Month, *columns: Any) -> Select[*tuple[Any, ...]]:
    query = select(*columns).where(Refund.created_at >= month.start, Refund.created_at < month.end)
    return query.where(Refund.org_id == org_id) if org_id else query
