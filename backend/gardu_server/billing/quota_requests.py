"""A customer asks for a higher limit, and an admin decides."""

from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator
from sqlalchemy import func, select

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.models import QuotaLimit
from gardu.spec.fields import Hours, Input, Note, fold_case
from gardu_server.billing import quotas
from gardu_server.billing.models import QuotaRequest
from gardu_server.core.errors import Conflict, Invalid
from gardu_server.core.ids import new_id
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.identity import accounts, audit
from gardu_server.identity.permissions import Caller, Permission, get_locked, lock_org, scoped

MAX_PENDING = 20
_COUNTED = "max_gpus", "max_queued_jobs"


class RequestIn(quotas.Scope):
    limit: Annotated[QuotaLimit, BeforeValidator(fold_case)] = "max_gpus"
    value: Hours = Field(description="The new limit, not the rise.")
    reason: Note = ""

    @model_validator(mode="after")
    def _suits_the_limit(self) -> Self:
        if self.limit in _COUNTED and not self.value.is_integer():
            raise FieldError("value", Message("billing.not_whole"))
        if self.limit != "max_gpus" and (self.gpu_type or self.project):
            raise FieldError("limit", Message("billing.share_is_gpus"))
        return self


class DecisionIn(Input):
    approve: bool
    note: Note = ""


def create(tx: Tx, caller: Caller, wanted: RequestIn) -> QuotaRequest:
    org_id = lock_org(tx, caller.require(Permission.RUN_JOBS))
    request = QuotaRequest(
        id=new_id("qrq"), org_id=org_id, member_id=caller.member_id, **dict(wanted)
    )
    request.state, request.note, request.created_at = "pending", "", tx.now
    request.project = wanted.project and accounts.project_name(tx, org_id, wanted.project)
    current = current_limit(tx, request)
    if current is None:
        raise Invalid("limit", Message("billing.limit_not_set"))
    if wanted.value <= current:
        raise Invalid("value", Message("billing.not_above_limit", limit=current))
    pending = tx.scalars(scoped(QuotaRequest, org_id).filter_by(state="pending")).all()
    if any(_subject(other) == _subject(request) for other in pending):
        raise Conflict(Message("billing.request_exists"))
    if len(pending) >= MAX_PENDING:
        raise Conflict(Message("billing.too_many_requests", limit=MAX_PENDING))
    tx.add(request)
    audit.record(tx, caller.actor, "quota.requested", org_id, request.id, value=wanted.value)
    return request


def current_limit(tx: Tx, request: QuotaRequest) -> float | None:
    scope = quotas.Scope(gpu_type=request.gpu_type, project=request.project)
    if share := scope.named(tx, request.org_id):
        return quotas.shares_of(tx, request.org_id).get(share)
    limit: float | None = getattr(quotas.limits_of(tx, request.org_id), request.limit)
    return limit


def list_own(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[QuotaRequest]:
    query = scoped(QuotaRequest, caller.require(Permission.SEE_ACCOUNT))
    return paginate(tx, query, QuotaRequest.id, paging, newest_first=True)


def list_all(tx: Tx, caller: Caller, pending: bool, paging: PageRequest) -> Rows[QuotaRequest]:
    caller.require_admin()
    query = select(QuotaRequest).filter_by(state="pending") if pending else select(QuotaRequest)
    return paginate(tx, query, QuotaRequest.id, paging, newest_first=True)


def count_pending(tx: Tx) -> int:
    return tx.scalar(select(func.count(QuotaRequest.id)).filter_by(state="pending")) or 0


def decide(tx: Tx, caller: Caller, request_id: str, approve: bool, note: str) -> QuotaRequest:
    caller.require_admin()
    request = get_locked(tx, QuotaRequest, Message("billing.noun_request"), request_id)
    state = "approved" if approve else "declined"
    if request.state == state:
        return request
    if request.state != "pending":
        raise Conflict(Message("billing.request_decided"))
    # An admin may have raised or lifted it since, and approving must not lower it again.
    current = current_limit(tx, request) if approve else None
    if current is not None and current < request.value:
        _raise_limit(tx, caller, request)
    request.state, request.note, request.decided_at = state, note, tx.now
    audit.record(tx, caller.actor, f"quota.{state}", request.org_id, request.id, note=note)
    return request


def _subject(request: QuotaRequest) -> tuple[str | None, ...]:
    return request.limit, request.gpu_type, request.project


def _raise_limit(tx: Tx, caller: Caller, request: QuotaRequest) -> None:
    value: Any = int(request.value) if request.limit in _COUNTED else request.value
    if request.gpu_type or request.project:
        share = quotas.ShareIn(gpu_type=request.gpu_type, project=request.project, max_gpus=value)
        quotas.set_share(tx, caller, request.org_id, share)
    else:
        limits = replace(quotas.limits_of(tx, request.org_id), **{request.limit: value})
        quotas.set_limits(tx, caller, request.org_id, limits)
