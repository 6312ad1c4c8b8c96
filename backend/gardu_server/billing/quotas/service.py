"""Keeps the limits. Submission, placement and metering each enforce their own."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, fields

from sqlalchemy import bindparam, select

from gardu_server.billing.models import Quota
from gardu_server.core import bus
from gardu_server.core.platform import Tx
from gardu_server.identity import audit
from gardu_server.identity.permissions import Caller, lock_org, org_for_admin


@dataclass(frozen=True)
class Limits:
    max_gpus: int | None = None
    max_queued_jobs: int | None = None
    max_gpu_hours_per_month: float | None = None
    max_storage_gb: float | None = None

    @property
    def max_gpu_seconds_per_month(self) -> int | None:
        hours = self.max_gpu_hours_per_month
        return None if hours is None else round(hours * 3600)


_OF_ORGS = select(Quota).where(Quota.org_id.in_(bindparam("org_ids", expanding=True)))
_OF_ORG = select(Quota).filter_by(org_id=bindparam("org_id"))


def limits_in(quota: Quota | None) -> Limits:
    if quota is None:
        return Limits()
    return Limits(*(getattr(quota, field.name) for field in fields(Limits)))


def limits_of(tx: Tx, org_id: str) -> Limits:
    return limits_in(tx.scalar(_OF_ORG, {"org_id": org_id}))


def limits_by_org(tx: Tx, org_ids: Collection[str]) -> dict[str, Limits]:
    found = {quota.org_id: quota for quota in tx.scalars(_OF_ORGS, {"org_ids": list(org_ids)})}
    return {org_id: limits_in(found.get(org_id)) for org_id in org_ids}


def set_limits(tx: Tx, caller: Caller, org_id: str, limits: Limits) -> None:
    lock_org(tx, org_for_admin(tx, caller, org_id))
    before = limits_of(tx, org_id)
    tx.merge(Quota(org_id=org_id, **asdict(limits)))
    audit.record(
        tx, caller.actor, "quota.set", org_id, org_id, before=asdict(before), after=asdict(limits)
    )
    tx.wake(bus.SCHEDULER)
