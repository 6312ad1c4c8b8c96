"""Balances, holds and admin credits."""

from collections import Counter
from collections.abc import Collection

from sqlalchemy import BindParameter, bindparam, delete, func, select

from gardu import models as answers
from gardu.money import MAX_IDR, format_idr
from gardu_server.accounts.access import Caller, May, get_scoped, lock_org, org_for_admin, scoped
from gardu_server.audit import service as audit
from gardu_server.billing import ledger
from gardu_server.billing.models import Entry, Hold, Wallet
from gardu_server.core import bus
from gardu_server.core.errors import Conflict, Invalid
from gardu_server.core.ids import new_id
from gardu_server.core.paging import Rows, Window, page_of
from gardu_server.core.platform import Tx

# Built once: every start asks several times, and building it costs more than running it.
_TOTALS = select(
    select(Wallet.balance_idr).filter_by(org_id=bindparam("org_id")).scalar_subquery(),
    select(func.sum(Hold.amount_idr))
    .where(Hold.org_id == bindparam("org_id"), Hold.attempt_id != bindparam("attempt_id"))
    .scalar_subquery(),
)
_OF_ORGS: BindParameter[list[str]] = bindparam("org_ids", expanding=True)
_AVAILABLE = (
    select(Wallet.org_id, Wallet.balance_idr)
    .where(Wallet.org_id.in_(_OF_ORGS))
    .union_all(select(Hold.org_id, -Hold.amount_idr).where(Hold.org_id.in_(_OF_ORGS)))
)


def available_idr_by_org(tx: Tx, org_ids: Collection[str]) -> Counter[str]:
    available_idr = Counter[str]()
    for org_id, amount_idr in tx.execute(_AVAILABLE, {"org_ids": list(org_ids)}):
        available_idr[org_id] += amount_idr
    return available_idr


def funds(tx: Tx, org_id: str, *, for_attempt_id: str = "") -> answers.Wallet:
    """The wallet. For an attempt, its own hold counts as available."""
    totals = tx.execute(_TOTALS, {"org_id": org_id, "attempt_id": for_attempt_id}).one()
    balance_idr, held_idr = (int(total or 0) for total in totals)
    return answers.Wallet(
        balance_idr=balance_idr, held_idr=held_idr, available_idr=balance_idr - held_idr
    )


def set_hold(tx: Tx, org_id: str, attempt_id: str, amount_idr: int) -> None:
    lock_org(tx, org_id)
    if amount_idr > funds(tx, org_id, for_attempt_id=attempt_id).available_idr:
        raise ledger.LedgerError(f"the hold for {attempt_id} is more than the wallet has")
    tx.merge(Hold(attempt_id=attempt_id, org_id=org_id, amount_idr=amount_idr))


def release_hold(tx: Tx, attempt_id: str) -> None:
    tx.change(delete(Hold).filter_by(attempt_id=attempt_id))


def show_own(tx: Tx, caller: Caller) -> answers.Wallet:
    return funds(tx, caller.require(May.SEE_ACCOUNT))


def list_entries(tx: Tx, caller: Caller, window: Window) -> Rows[answers.WalletEntry]:
    query = scoped(Entry, caller.require(May.SEE_ACCOUNT))
    rows = page_of(tx, query, Entry.number, window, newest_first=True)
    return Rows([_view(entry) for entry in rows.items], rows.next_cursor)


def credit(tx: Tx, caller: Caller, org_id: str, amount_idr: int, note: str) -> answers.WalletEntry:
    lock_org(tx, org_for_admin(tx, caller, org_id))
    if funds(tx, org_id).balance_idr + amount_idr > MAX_IDR:
        raise Invalid("amount_idr", f"would take the wallet past {format_idr(MAX_IDR)}")
    entry = ledger.post(
        tx, org_id, ledger.Kind.CREDIT, amount_idr, cause=new_id("credit"), note=note
    )
    audit.record(
        tx, caller.actor, "wallet.credited", org_id, entry.id, amount_idr=amount_idr, note=note
    )
    tx.wake(bus.SCHEDULER, bus.ENDPOINTS)
    return _view(entry)


def reverse_credit(
    tx: Tx, caller: Caller, org_id: str, entry_id: str, note: str
) -> answers.WalletEntry:
    lock_org(tx, org_for_admin(tx, caller, org_id))
    mistake = get_scoped(tx, Entry, org_id, "credit", id=entry_id, kind=ledger.Kind.CREDIT)
    cause, amount_idr = f"reversal:{mistake.id}", mistake.amount_idr
    if earlier := ledger.find(tx, cause):
        return _view(earlier)
    if (available_idr := funds(tx, org_id).available_idr) < amount_idr:
        raise Conflict(
            f"Only {format_idr(available_idr)} is available, less than the credit of "
            f"{format_idr(amount_idr)}: the rest is spent or held by running jobs."
        )
    entry = ledger.post(tx, org_id, ledger.Kind.REVERSAL, amount_idr, cause=cause, note=note)
    audit.record(
        tx,
        caller.actor,
        "wallet.credit_reversed",
        org_id,
        mistake.id,
        amount_idr=amount_idr,
        note=note,
    )
    return _view(entry)


def _view(entry: Entry) -> answers.WalletEntry:
    view = answers.WalletEntry.model_validate(entry)
    view.amount_idr = ledger.signed_idr(entry)
    return view
