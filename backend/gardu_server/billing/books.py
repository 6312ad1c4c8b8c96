"""Recomputes every wallet from the ledger."""

from collections import Counter
from dataclasses import dataclass, field

from sqlalchemy import select

from gardu_server.billing import ledger
from gardu_server.billing.models import Entry, Hold, Wallet
from gardu_server.core.platform import Tx


@dataclass
class LedgerTotals:
    wallets: int = 0
    entries: int = 0
    charged_idr: Counter[str] = field(default_factory=Counter)  # By attempt.
    returned_idr: Counter[str] = field(default_factory=Counter)
    reservations_idr: dict[str, tuple[str, int]] = field(default_factory=dict)  # By cause.
    storage_idr: Counter[str] = field(default_factory=Counter)  # By organisation.
    tokens_idr: Counter[str] = field(default_factory=Counter)
    held_attempt_ids: set[str] = field(default_factory=set)
    differences: list[str] = field(default_factory=list)


def recompute(tx: Tx) -> LedgerTotals:
    totals = LedgerTotals()
    balances_idr, counts = Counter[str](), Counter[str]()
    drifted: set[str] = set()
    in_order = select(Entry).order_by(Entry.org_id, Entry.number).execution_options(yield_per=1000)
    for entry in tx.scalars(in_order):
        org_id = entry.org_id
        counts[org_id] += 1
        balances_idr[org_id] += ledger.signed_idr(entry)
        if ledger.ACCOUNTS.get(entry.kind) != (entry.debit, entry.credit):
            totals.differences.append(f"{entry.id}: wrong accounts for a {entry.kind} entry")
        expected = counts[org_id], balances_idr[org_id]
        if (entry.number, entry.balance_after_idr) != expected and org_id not in drifted:
            drifted.add(org_id)
            totals.differences.append(f"{org_id}: the running balance first breaks at {entry.id}")
        if entry.kind == ledger.Kind.USAGE:
            totals.charged_idr[entry.attempt_id or entry.id] += entry.amount_idr
        elif entry.kind in (ledger.Kind.REFUND, ledger.Kind.WRITE_OFF):
            totals.returned_idr[entry.attempt_id or entry.id] += entry.amount_idr
        elif entry.kind in (ledger.Kind.RESERVATION, ledger.Kind.RESERVATION_REFUND):
            totals.reservations_idr[entry.cause] = org_id, entry.amount_idr
        elif entry.kind == ledger.Kind.STORAGE:
            totals.storage_idr[org_id] += entry.amount_idr
        elif entry.kind == ledger.Kind.TOKENS:
            totals.tokens_idr[org_id] += entry.amount_idr

    held_idr = Counter[str]()
    for hold in tx.scalars(select(Hold)):
        held_idr[hold.org_id] += hold.amount_idr
        totals.held_attempt_ids.add(hold.attempt_id)
    stored = {w.org_id: (w.balance_idr, w.entries) for w in tx.scalars(select(Wallet))}
    for org_id in sorted({*stored, *counts, *held_idr}):
        balance_idr, count = stored.get(org_id, (0, 0))
        if (balance_idr, count) != (balances_idr[org_id], counts[org_id]):
            totals.differences.append(
                f"{org_id}: the wallet has {balance_idr} in {count} entries, "
                f"but the ledger has {balances_idr[org_id]} in {counts[org_id]}"
            )
        if held_idr[org_id] > balance_idr:
            totals.differences.append(f"{org_id}: holds {held_idr[org_id]} of only {balance_idr}")
    totals.wallets, totals.entries = len(stored), counts.total()
    return totals
