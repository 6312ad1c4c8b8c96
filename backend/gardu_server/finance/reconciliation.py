"""For `check-books`: checks documents, statements and top-ups against the ledger."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from sqlalchemy import func, select

from gardu_server.billing import ledger
from gardu_server.billing.chart import Account, Kind
from gardu_server.billing.reconciliation import LedgerTotals
from gardu_server.core.platform import Tx
from gardu_server.finance.invoicing import documents
from gardu_server.finance.invoicing.statements import Content
from gardu_server.finance.models import Document, Payment, Sale, Statement, TopUp

_SIGNS = {"invoice": 1, "credit_note": -1, "receipt": 0}


def compare(tx: Tx, totals: LedgerTotals) -> Iterator[str]:
    yield from _numbers(tx)
    yield from _sales(tx, totals)
    yield from _statements(tx)
    yield from _top_ups(tx, totals)


def _numbers(tx: Tx) -> Iterator[str]:
    series = select(Document.kind, Document.year, func.count(), func.max(Document.sequence))
    for kind, year, count, last in tx.execute(series.group_by(Document.kind, Document.year)):
        if count != last:
            yield f"the {kind} numbers of {year} run to {last}, but there are {count}"


def _sales(tx: Tx, totals: LedgerTotals) -> Iterator[str]:
    documented: dict[str, Counter[str]] = defaultdict(Counter)
    for document in tx.scalars(select(Document).execution_options(yield_per=1000)):
        content, sign = document.content, _SIGNS[document.kind]
        documented[document.org_id]["PPN"] += sign * content["ppn_idr"]
        documented[document.org_id]["sales"] += sign * content["price_idr"]
    for sale in tx.scalars(select(Sale).where(Sale.is_open)):
        documented[sale.org_id]["receivables"] += documents.remaining(sale).payable_idr
        documented[sale.org_id]["credit in use"] += documents.remaining(sale).price_idr
    for org_id in sorted({*documented, *totals.by_kind_idr}):
        posted = totals.by_kind_idr[org_id]
        undone_idr = posted[Kind.TOP_UP_REVERSAL] + posted[Kind.DEBT] + posted[Kind.ALLOWANCE]
        posted_idr = {
            "PPN": posted[Kind.PPN] - posted[Kind.PPN_RETURN],
            "sales": posted[Kind.TOP_UP] + posted[Kind.INVOICED] - undone_idr,
            "receivables": totals.debit_idr(org_id, Account.RECEIVABLE),
            "credit in use": totals.invoiced_idr.get(org_id, 0),
        }
        for name, amount_idr in posted_idr.items():
            found_idr = documented[org_id][name]
            if amount_idr != found_idr:
                yield f"{org_id}: {name} is {amount_idr} in the books, and {found_idr} on paper"


def _statements(tx: Tx) -> Iterator[str]:
    closing_idr = Counter[str]()
    in_order = select(Statement).order_by(Statement.org_id, Statement.month)
    for row in tx.scalars(in_order).all():
        stated = Content.model_validate(row.content)
        sums = ledger.sums(tx, row.org_id, stated.starts_at, stated.ends_at)
        opening_idr = closing_idr[row.org_id]
        closing_idr[row.org_id] += ledger.wallet_change(sums).amount_idr
        expected_idr = opening_idr, closing_idr[row.org_id]
        if (stated.opening_balance_idr, stated.closing_balance_idr) != expected_idr:
            yield f"{row.org_id}: the statement for {row.month} differs from the ledger"


def _top_ups(tx: Tx, totals: LedgerTotals) -> Iterator[str]:
    by_gateway = select(Payment.top_up_id, func.count(Payment.sale_id)).group_by(Payment.top_up_id)
    times_paid, paid_idr = dict(tx.execute(by_gateway).all()), Counter[str]()
    # One that was paid in the sandbox has no sale.
    sold = select(TopUp).where(TopUp.state == "paid", TopUp.sale_id.is_not(None))
    for top_up in tx.scalars(sold.execution_options(yield_per=1000)):
        paid_idr[top_up.org_id] += top_up.levy["price_idr"] * times_paid.get(top_up.id, 1)
    posted_idr = totals.of_kind_idr(Kind.TOP_UP)
    for org_id in sorted({*paid_idr, *posted_idr}):
        if paid_idr[org_id] != posted_idr[org_id]:
            yield f"{org_id}: top-ups come to {paid_idr[org_id]}; {posted_idr[org_id]} is posted"
