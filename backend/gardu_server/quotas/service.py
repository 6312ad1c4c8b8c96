"""Keeps the limits. Submission, placement and metering each enforce their own."""

from dataclasses import asdict, dataclass, fields

from gardu_server.accounts.access import Caller, lock_org, org_for_admin
from gardu_server.audit import service as audit
from gardu_server.core import bus
from gardu_server.core.platform import Tx
from gardu_server.quotas.models import Quota


@dataclass(frozen=True)
class Limits:
    max_gpus: int | None = None
    max_queued_jobs: int | None = None
    max_gpu_hours_per_month: float | None = None

    @property
    def max_gpu_seconds_per_month(self) -> int | None:
        hours = self.max_gpu_hours_per_month
        return None if hours is None else round(hours * 3600)


def limits_of(tx: Tx, org_id: str) -> Limits:
    known = tx.info.setdefault("limits", {})  # A placement asks several times.
    if org_id not in known:
        row = tx.get(Quota, org_id)
        known[org_id] = Limits(*(getattr(row, field.name, None) for field in fields(Limits)))
    limits: Limits = known[org_id]
    return limits


def set_limits(tx: Tx, caller: Caller, org_id: str, limits: Limits) -> None:
    lock_org(tx, org_for_admin(tx, caller, org_id))
    before = limits_of(tx, org_id)
    tx.merge(Quota(org_id=org_id, **asdict(limits)))
    tx.info["limits"][org_id] = limits
    audit.record(
        tx, caller.actor, "quota.set", org_id, org_id, before=asdict(before), after=asdict(limits)
    )
    tx.wake(bus.SCHEDULER)
