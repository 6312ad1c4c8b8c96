import re
from datetime import datetime
from typing import Annotated

from fastapi import Query
from pydantic import BeforeValidator

from gardu.models import BooksReport, Page, Refund, RefundState, Usage
from gardu.spec.fields import Input, Note
from gardu_server.billing.metering import refunds, usage
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, admin_router, customer_router
from gardu_server.identity.permissions import Permission
from gardu_server.ops import reconciliation

router = customer_router("billing")
admin = admin_router()
_GROUPS = "`day`, `project`, `member`, `job`, `gpu_type`, `label` (all of them) or `label:NAME`."


class DecisionIn(Input):
    approve: bool
    note: Note = ""


def _read_moment(text: str) -> datetime:
    # An unescaped '+' in a query string arrives as a space.
    tidy = re.sub(r"(:[0-9.]+) (\d\d:?\d\d)$", r"\1+\2", text.strip().upper())
    try:
        moment = datetime.fromisoformat(tidy)
    except ValueError:
        raise ValueError("must be like 2027-01-31 or 2027-01-31T08:00:00+07:00") from None
    if not 1970 <= moment.year < 9000:
        raise ValueError("must be between the years 1970 and 9000")
    return moment


Moment = Annotated[datetime | None, BeforeValidator(_read_moment)]


@router.get("/usage")
def get_usage(
    platform: CurrentPlatform,
    caller: CurrentCaller,
    start: Annotated[Moment, Query(alias="from")] = None,
    end: Annotated[Moment, Query(alias="to", description="Not included.")] = None,
    group_by: Annotated[str | None, Query(description=_GROUPS)] = None,
) -> Usage:
    """Exact to the second. Days, and times with no zone, are in the operator's time zone."""
    with platform.read() as tx:
        return usage.report(tx, caller.require(Permission.SEE_ACCOUNT), start, end, group_by)


@router.get("/refunds")
def list_refunds(platform: CurrentPlatform, caller: CurrentCaller, paging: Paging) -> Page[Refund]:
    with platform.read() as tx:
        return page(refunds.list_own(tx, caller, paging), Refund)


@admin.get("/refunds")
def list_all_refunds(
    platform: CurrentPlatform,
    caller: CurrentCaller,
    paging: Paging,
    state: RefundState | None = None,
) -> Page[Refund]:
    with platform.read() as tx:
        return page(refunds.list_all(tx, caller, state, paging), Refund)


@admin.post("/refunds/{refund_id}/decision")
def decide_refund(
    refund_id: str, body: DecisionIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> Refund:
    """Pay or decline the part of a refund that was past the daily cap. Safe to repeat."""
    return idempotency.run(
        Refund, body, lambda tx: refunds.decide(tx, caller, refund_id, body.approve, body.note)
    )


@admin.get("/books")
def check_books(platform: CurrentPlatform, caller: CurrentCaller) -> BooksReport:
    """Recompute every balance and charge. Sound books have no `differences`."""
    with platform.read() as tx:
        return reconciliation.check(tx, caller)
