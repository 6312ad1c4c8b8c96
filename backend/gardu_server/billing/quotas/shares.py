"""Limits on the GPUs of one type or one project."""

from collections import defaultdict
from collections.abc import Collection
from typing import Literal, Self, cast

from pydantic import Field, model_validator
from sqlalchemy import bindparam, delete, select

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.spec.fields import Count, Input, Slug
from gardu_server.billing.models import Share
from gardu_server.core import bus
from gardu_server.core.errors import QuotaExceeded
from gardu_server.core.platform import Tx
from gardu_server.identity import accounts, audit
from gardu_server.identity.permissions import Caller, lock_org, org_for_admin

Name = tuple[Literal["gpu_type", "project"], str]
_SHARES = (
    select(Share.org_id, Share.kind, Share.name, Share.max_gpus)
    .where(Share.org_id.in_(bindparam("org_ids", expanding=True)))
    .order_by(Share.kind, Share.name)
)


class Scope(Input):
    gpu_type: Slug | None = None
    project: Slug | None = None

    @model_validator(mode="after")
    def _not_both(self) -> Self:
        if self.gpu_type and self.project:
            raise FieldError("project", Message("billing.type_and_project"))
        return self

    def named(self, tx: Tx, org_id: str) -> Name | None:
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


def of_job(gpu_type: str, project: str) -> tuple[Name, Name]:
    return ("gpu_type", gpu_type), ("project", project)


def limits_by_org(tx: Tx, org_ids: Collection[str]) -> dict[str, dict[Name, int]]:
    """Only of those that have any."""
    found: dict[str, dict[Name, int]] = defaultdict(dict)
    rows = tx.execute(_SHARES, {"org_ids": list(org_ids)}) if org_ids else ()
    for org_id, kind, name, max_gpus in rows:
        found[org_id][cast(Name, (kind, name))] = max_gpus
    return found


def limits_of(tx: Tx, org_id: str) -> dict[Name, int]:
    return limits_by_org(tx, [org_id])[org_id]


def require_room(tx: Tx, org_id: str, gpu_type: str, project: str, gpus: int) -> None:
    """Refuse what could never run."""
    limits = limits_of(tx, org_id)
    for share in of_job(gpu_type, project):
        if gpus > limits.get(share, gpus):
            facts = {"gpus": gpus, "name": share[1], "limit": limits[share]}
            raise QuotaExceeded(Message("billing.over_share", **facts))


def set_limit(tx: Tx, caller: Caller, org_id: str, wanted: ShareIn) -> None:
    lock_org(tx, org_for_admin(tx, caller, org_id))
    kind, name = share = cast(Name, wanted.named(tx, org_id))
    change = {kind: name, "before": limits_of(tx, org_id).get(share), "after": wanted.max_gpus}
    tx.change(delete(Share).filter_by(org_id=org_id, kind=kind, name=name))
    if wanted.max_gpus is not None:
        tx.add(Share(org_id=org_id, kind=kind, name=name, max_gpus=wanted.max_gpus))
    audit.record(tx, caller.actor, "quota.set", org_id, org_id, **change)
    tx.wake(bus.SCHEDULER)
