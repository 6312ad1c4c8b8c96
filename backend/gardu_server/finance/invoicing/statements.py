"""Monthly statements. Each begins where the last one ended, and sums the ledger in between."""

from datetime import timedelta

from sqlalchemy import select

from gardu import models as answers
from gardu.messages import Message
from gardu.models import Party
from gardu_server.billing import ledger
from gardu_server.billing.chart import CHARGES, RETURNS, Kind, wallet_sign
from gardu_server.billing.metering import meters, usage
from gardu_server.core import months
from gardu_server.core.errors import Refusal
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.months import Month
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Platform, Tx
from gardu_server.finance.invoicing import profiles, sales
from gardu_server.finance.models import Statement
from gardu_server.fleet.telemetry import service as telemetry
from gardu_server.identity.permissions import scoped
from gardu_server.notifications import events

# A month's last seconds and its last day of storage are charged a little after its end.
CLOSES_AFTER = timedelta(minutes=5)
_CLOSES_AT_LATEST = timedelta(days=1)
DEDUCTIONS = (Kind.TOP_UP_REVERSAL, Kind.REVERSAL, Kind.EXPIRY, Kind.REPAID, Kind.DEBT_PAID)


class Content(answers.Statement):
    seller: Party
    buyer: Party
    time_zone: str


class _NoStatement(Refusal):
    STATUS, CODE = 404, "not_found"


def get(tx: Tx, org_id: str, month_name: str) -> Content:
    """A month that is not closed yet is given as it stands."""
    wanted, now = months.parse(tx, month_name), months.this_month(tx)
    if closed := tx.get(Statement, (org_id, wanted.name)):
        return Content.model_validate(closed.content)
    last = _last_closed(tx, org_id)
    month = _month_after(tx, org_id, last)
    while month.name <= min(wanted.name, now.name):
        last = _compute(tx, org_id, month, last)
        if month.name == wanted.name:
            return last
        month = _month_after(tx, org_id, last)
    if wanted.name > now.name:
        raise _NoStatement(Message("finance.statement_too_early", month=wanted.name))
    raise _NoStatement(Message("finance.statement_before_wallet", month=wanted.name))


def list_closed(tx: Tx, org_id: str, paging: PageRequest) -> Rows[Content]:
    rows = paginate(tx, scoped(Statement, org_id), Statement.month, paging, newest_first=True)
    return Rows([Content.model_validate(row.content) for row in rows.items], rows.next_cursor)


def close_due(platform: Platform) -> None:
    with platform.read() as tx:
        open_month = months.month_of(tx.now - CLOSES_AFTER, tx.settings.time_zone)
        # Less two days, so that a change of time zone does not make a month end early.
        due = ledger.org_ids(tx, open_before=open_month.start - timedelta(days=2))
    for org_id in due:
        with suppress_and_log("statement", org_id=org_id), platform.write() as tx:
            while _close_next(tx, org_id):
                pass


def _close_next(tx: Tx, org_id: str) -> bool:
    wallet, last = ledger.locked_wallet(tx, org_id), _last_closed(tx, org_id)
    month = _month_after(tx, org_id, last)
    wait = _CLOSES_AT_LATEST if meters.is_behind(tx, org_id, month.end) else CLOSES_AFTER
    if tx.now < month.end + wait:
        return False
    statement = _compute(tx, org_id, month, last)
    statement.is_final, wallet.open_from = True, month.end
    # What was repaid has paid off the oldest use first.
    drawn_since = ledger.sums(tx, org_id, month.end, None).get(Kind.DRAWN, ledger.Sum())
    price_idr = wallet.unbilled_idr - drawn_since.amount_idr
    if price_idr > 0:
        statement.invoice_id = sales.invoice_month(tx, org_id, month.name, price_idr)
    tx.add(Statement(org_id=org_id, month=month.name, content=statement.model_dump(mode="json")))
    if statement.by_kind_idr:
        facts = statement.model_dump(
            include={"month", "usage_idr", "closing_balance_idr", "invoice_id"}
        )
        events.emit(tx, org_id, events.Event.STATEMENT_ISSUED, facts)
    return True


def _last_closed(tx: Tx, org_id: str) -> Content | None:
    newest = select(Statement.content).filter_by(org_id=org_id).order_by(Statement.month.desc())
    content = tx.scalar(newest.limit(1))
    return Content.model_validate(content) if content else None


def _month_after(tx: Tx, org_id: str, last: Content | None) -> Month:
    start = last.ends_at if last else ledger.open_from(tx, org_id) or months.this_month(tx).start
    return months.month_of(start + timedelta(days=2), tx.settings.time_zone)._replace(start=start)


def _compute(tx: Tx, org_id: str, month: Month, last: Content | None) -> Content:
    sums = ledger.sums(tx, org_id, month.start, month.end)
    kinds = [kind for kind in Kind if kind in sums and wallet_sign(kind)]
    signed_idr = {kind: wallet_sign(kind) * sums[kind].amount_idr for kind in kinds}

    def total_idr(*kinds: Kind) -> int:
        return abs(sum(signed_idr.get(kind, 0) for kind in kinds))

    by_gpu_type, by_project = usage.by_type_and_project(tx, org_id, month, telemetry.joules_of)
    opening_idr = last.closing_balance_idr if last else 0
    return Content(
        month=month.name,
        starts_at=month.start,
        ends_at=month.end,
        is_final=False,
        opening_balance_idr=opening_idr,
        top_ups_idr=total_idr(Kind.TOP_UP),
        credits_idr=total_idr(Kind.CREDIT),
        drawn_idr=total_idr(Kind.DRAWN),
        refunds_idr=total_idr(*RETURNS),
        usage_idr=total_idr(*CHARGES),
        deductions_idr=total_idr(*DEDUCTIONS),
        closing_balance_idr=opening_idr + sum(signed_idr.values()),
        by_kind_idr={str(kind): amount_idr for kind, amount_idr in signed_idr.items()},
        by_gpu_type=by_gpu_type,
        by_project=by_project,
        invoice_id=None,
        seller=profiles.seller(tx.settings),
        buyer=profiles.buyer(tx, org_id),
        time_zone=tx.settings.time_zone.key,
    )
