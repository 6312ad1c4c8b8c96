"""An organisation's limits, and its shares: limits on the GPUs of one type or one project.

Submission, placement and metering each enforce their own.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import asdict, dataclass, fields
from typing import Literal, NamedTuple, Self, cast

from pydantic import Field, model_validator
from sqlalchemy import Text, bindparam, delete, select

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.spec.fields import Count, Input, Slug
from gardu_server.billing.models import Budget, Quota, Share
from gardu_server.core import bus
from gardu_server.core.errors import QuotaExceeded
from gardu_server.core.platform import Tx
from gardu_server.identity import accounts, audit
from gardu_server.identity.permissions import Caller, lock_org, org_for_admin

ShareName = tuple[Literal["gpu_type", "project"], str]
_SHARES = (
    select(Share.org_id, Share.kind, Share.name, Share.max_gpus)
    .where(Share.org_id.in_(bindparam("org_ids", expanding=True)))
    .order_by(Share.kind, Share.name)
)


@dataclass(frozen=True)
class Limits:
    max_gpus: int | None = None
    max_queued_jobs: int | None = None
    max_gpu_hours_per_month: float | None = None
    max_storage_gb: float | None = None
    max_cpus: int | None = None

    def cpus_allowed(self, tx: Tx) -> int:
        """For jobs with no GPU, which no other limit would bound. So it always has a value."""
        return tx.settings.default_max_cpus if self.max_cpus is None else self.max_cpus

    def require_cpus(self, tx: Tx, millicpus: int) -> None:
        most = self.cpus_allowed(tx)
        if millicpus > 1000 * most:
            raise QuotaExceeded(Message("jobs.over_max_cpus", cpus=millicpus / 1000, most=most))

    @property
    def max_gpu_seconds_per_month(self) -> int | None:
        hours = self.max_gpu_hours_per_month
        return None if hours is None else round(hours * 3600)


class Caps(NamedTuple):
    """An organisation's limits, and which of the rarer caps it has for a check to read."""

    limits: Limits
    has_shares: bool
    has_hard_stops: bool  # Among its budgets.


_LIMIT_COLUMNS = [getattr(Quota, field.name) for field in fields(Limits)]
_LIMITS = select(Quota.org_id, *_LIMIT_COLUMNS).where(
    Quota.org_id.in_(bindparam("org_ids", expanding=True))
)
_ORG = select(bindparam("org_id", type_=Text).label("id")).subquery()  # It may have no quota's row.
_CAPS = select(
    select(Share).filter_by(org_id=_ORG.c.id).exists(),
    select(Budget).filter_by(org_id=_ORG.c.id, hard_stop=True).exists(),
    *_LIMIT_COLUMNS,
).outerjoin_from(_ORG, Quota, Quota.org_id == _ORG.c.id)


def caps_of(tx: Tx, org_id: str) -> Caps:
    has_shares, has_hard_stops, *limits = tx.rows(_CAPS, {"org_id": org_id}).one()
    return Caps(Limits(*limits), has_shares, has_hard_stops)


def limits_in(quota: Quota | None) -> Limits:
    if quota is None:
        return Limits()
    return Limits(*(getattr(quota, field.name) for field in fields(Limits)))


def limits_of(tx: Tx, org_id: str) -> Limits:
    return caps_of(tx, org_id).limits


def limits_by_org(tx: Tx, org_ids: Collection[str]) -> dict[str, Limits]:
    rows = tx.rows(_LIMITS, {"org_ids": list(org_ids)})
    return dict.fromkeys(org_ids, Limits()) | {org_id: Limits(*limits) for org_id, *limits in rows}


def set_limits(tx: Tx, caller: Caller, org_id: str, limits: Limits) -> None:
    lock_org(tx, org_for_admin(tx, caller, org_id))
    before = limits_of(tx, org_id)
    tx.merge(Quota(org_id=org_id, **asdict(limits)))
    audit.record(
        tx, caller.actor, "quota.set", org_id, org_id, before=asdict(before), after=asdict(limits)
    )
    tx.wake(bus.SCHEDULER)


class Scope(Input):
    gpu_type: Slug | None = None
    project: Slug | None = None

    @model_validator(mode="after")
    def _not_both(self) -> Self:
        if self.gpu_type and self.project:
            raise FieldError("project", Message("billing.type_and_project"))
        return self

    def named(self, tx: Tx, org_id: str) -> ShareName | None:
        if self.project:
            return "project", accounts.project_name(tx, org_id, self.project)
        return ("gpu_type", self.gpu_type) if self.gpu_type else None


class ShareIn(Scope):
    max_gpus: Count | None = Field(None, description="Null or absent is no limit.")

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if not (self.gpu_type or self.project):
            raise FieldError("gpu_type", Message("billing.type_or_project"))
        return self


def shares_of_job(gpu_type: str, project: str) -> tuple[ShareName, ShareName]:
    return ("gpu_type", gpu_type), ("project", project)


def shares_by_org(tx: Tx, org_ids: Collection[str]) -> dict[str, dict[ShareName, int]]:
    """Only of those that have any."""
    found: dict[str, dict[ShareName, int]] = defaultdict(dict)
    rows = tx.rows(_SHARES, {"org_ids": list(org_ids)}) if org_ids else ()
    for org_id, kind, name, max_gpus in rows:
        found[org_id][cast(ShareName, (kind, name))] = max_gpus
    return found


def shares_of(tx: Tx, org_id: str) -> dict[ShareName, int]:
    return shares_by_org(tx, [org_id])[org_id]


def require_share(tx: Tx, org_id: str, gpu_type: str, project: str, gpus: int) -> None:
    """Refuse what could never run."""
    limits = shares_of(tx, org_id)
    for share in shares_of_job(gpu_type, project):
        if gpus > limits.get(share, gpus):
            facts = {"gpus": gpus, "name": share[1], "limit": limits[share]}
            raise QuotaExceeded(Message("billing.over_share", **facts))


def set_share(tx: Tx, caller: Caller, org_id: str, wanted: ShareIn) -> None:
    lock_org(tx, org_for_admin(tx, caller, org_id))
    kind, name = share = cast(ShareName, wanted.named(tx, org_id))
    change = {kind: name, "before": shares_of(tx, org_id).get(share), "after": wanted.max_gpus}
    tx.change(delete(Share).filter_by(org_id=org_id, kind=kind, name=name))
    if wanted.max_gpus is not None:
        tx.add(Share(org_id=org_id, kind=kind, name=name, max_gpus=wanted.max_gpus))
    audit.record(tx, caller.actor, "quota.set", org_id, org_id, **change)
    tx.wake(bus.SCHEDULER)
