"""The bill for shared models. Tokens times a price per million are millionths of a rupiah."""

from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Annotated, NamedTuple

from pydantic import Field
from sqlalchemy import select

from gardu.messages import Message
from gardu.spec.fields import Rupiah
from gardu_server.billing import wallets
from gardu_server.billing.chart import Kind
from gardu_server.billing.metering.rules import PERIOD_SECONDS
from gardu_server.billing.reconciliation import LedgerTotals
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Platform, Tx
from gardu_server.identity.permissions import Caller, Permission, lock_org, scoped
from gardu_server.serving.models import TokenAccount, TokenRecord

MICRO = 10**6
Price = Annotated[Rupiah, Field(le=10**8)]
_BETWEEN_ENTRIES = timedelta(minutes=1)


class Tariff(NamedTuple):
    model: str
    input_price_idr_per_million: int
    output_price_idr_per_million: int

    def cost_micro_idr(self, input_tokens: int, output_tokens: int) -> int:
        read_micro_idr = input_tokens * self.input_price_idr_per_million
        return read_micro_idr + output_tokens * self.output_price_idr_per_million


def record(tx: Tx, org_id: str, tariff: Tariff, used: Counter[str]) -> None:
    """Without the organisation's lock, which `_collect` takes after the account's."""
    tx.insert_if_absent(TokenAccount, org_id=org_id)
    account = tx.get_one(TokenAccount, org_id, with_for_update=True)
    started_s = int(tx.now.timestamp()) // PERIOD_SECONDS * PERIOD_SECONDS
    key = {"org_id": org_id, "id": " ".join([f"{started_s:012}", *map(str, tariff)])}
    row = tx.get(TokenRecord, key) or TokenRecord(
        **key, **tariff._asdict(), started_at=datetime.fromtimestamp(started_s, UTC)
    )
    for name in ("requests", "input_tokens", "output_tokens"):
        setattr(row, name, (getattr(row, name) or 0) + used[name])
    tx.add(row)
    account.owed_micro_idr += tariff.cost_micro_idr(used["input_tokens"], used["output_tokens"])
    _set_due(tx, account)


def budgets_micro_idr(tx: Tx, funds: Mapping[str, wallets.Funds]) -> dict[str, int]:
    """What each may still spend."""
    query = select(TokenAccount.org_id, TokenAccount.owed_micro_idr)
    owed = dict(tx.execute(query.where(TokenAccount.org_id.in_(funds))).all())
    return {org_id: funds[org_id].available_idr * MICRO - owed.get(org_id, 0) for org_id in funds}


def list_usage(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[TokenRecord]:
    query = scoped(TokenRecord, caller.require(Permission.SEE_ACCOUNT))
    return paginate(tx, query, TokenRecord.id, paging, newest_first=True)


def collect_due(platform: Platform) -> None:
    with platform.read() as tx:
        query = select(TokenAccount.org_id).where(TokenAccount.due_at <= tx.now)
        due = tx.scalars(query.order_by(TokenAccount.due_at).limit(500)).all()
    for org_id in due:
        with suppress_and_log("token bill", org_id=org_id), platform.write() as tx:
            _collect(tx, tx.get_one(TokenAccount, org_id, with_for_update=True))


def _collect(tx: Tx, account: TokenAccount) -> None:
    """Whole rupiah, and never from money that running jobs hold. The rest carries over."""
    org_id = account.org_id
    lock_org(tx, org_id)
    if amount_idr := min(account.owed_micro_idr // MICRO, wallets.funds(tx, org_id).available_idr):
        cause = f"tokens:{org_id}:{account.paid_idr}"
        note = Message("billing.note_tokens")
        wallets.charge(tx, org_id, Kind.TOKENS, amount_idr, cause, note=note)
        account.owed_micro_idr -= amount_idr * MICRO
        account.paid_idr += amount_idr
    account.collected_at = tx.now
    _set_due(tx, account)


def _set_due(tx: Tx, account: TokenAccount) -> None:
    due_at = account.collected_at + _BETWEEN_ENTRIES if account.collected_at else tx.now
    account.due_at = due_at if account.owed_micro_idr >= MICRO else None


def compare(tx: Tx, totals: LedgerTotals) -> Iterator[str]:
    """For `check-books`."""
    used_micro_idr = Counter[str]()
    for row in tx.scalars(select(TokenRecord).execution_options(yield_per=1000)):
        used_micro_idr[row.org_id] += row.cost_micro_idr
    owed = dict(tx.execute(select(TokenAccount.org_id, TokenAccount.owed_micro_idr)).all())
    paid_idr = totals.of_kind_idr(Kind.TOKENS)
    for org_id in sorted({*used_micro_idr, *owed, *paid_idr}):
        billed = paid_idr[org_id] * MICRO + owed.get(org_id, 0)
        if billed != (used := used_micro_idr[org_id]):
            yield f"{org_id}: tokens come to {used} millionths of a rupiah, and {billed} are billed"
