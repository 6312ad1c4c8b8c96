"""Recomputes every wallet from the ledger."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from sqlalchemy import select
from sqlalchemy.orm import defer

from gardu_server.billing import wallets
from gardu_server.billing.chart import ACCOUNTS, Account, Kind, side, wallet_sign
from gardu_server.billing.models import Entry, Grant, Hold, Wallet
from gardu_server.core.platform import Tx


@dataclass
class LedgerTotals:
    wallets: int = 0
    entries: int = 0
    charged_idr: Counter[str] = field(default_factory=Counter)  # By attempt.
    returned_idr: Counter[str] = field(default_factory=Counter)
    reservations_idr: dict[str, tuple[str, int]] = field(default_factory=dict)  # By cause.
    # By organisation, and then by kind.
    by_kind_idr: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    invoiced_idr: dict[str, int] = field(default_factory=dict)  # As each wallet has it.
    held_attempt_ids: set[str] = field(default_factory=set)
    differences: list[str] = field(default_factory=list)

    def of_kind_idr(self, kind: Kind) -> Counter[str]:
        """By organisation."""
        return +Counter({org_id: sums[kind] for org_id, sums in self.by_kind_idr.items()})

    def debit_idr(self, org_id: str, account: Account) -> int:
        return sum(side(kind, account) * idr for kind, idr in self.by_kind_idr[org_id].items())


def recompute(tx: Tx) -> LedgerTotals:
    totals = LedgerTotals()
    balances_idr, promo_idr, counts = Counter[str](), Counter[str](), Counter[str]()
    drifted: set[str] = set()
    in_order = select(Entry).options(defer(Entry.note)).order_by(Entry.org_id, Entry.number)
    for entry in tx.scalars(in_order.execution_options(yield_per=1000)):
        org_id = entry.org_id
        counts[org_id] += 1
        if ACCOUNTS.get(entry.kind) != (entry.debit, entry.credit):
            totals.differences.append(f"{entry.id}: wrong accounts for a {entry.kind} entry")
            continue
        balances_idr[org_id] += wallet_sign(entry.kind) * entry.amount_idr
        promo_idr[org_id] += wallet_sign(entry.kind) * entry.promo_idr
        expected = counts[org_id], balances_idr[org_id]
        if (entry.number, entry.balance_after_idr) != expected and org_id not in drifted:
            drifted.add(org_id)
            totals.differences.append(f"{org_id}: the running balance first breaks at {entry.id}")
        totals.by_kind_idr[org_id][entry.kind] += entry.amount_idr
        if entry.kind == Kind.USAGE:
            totals.charged_idr[entry.attempt_id or entry.id] += entry.amount_idr
        elif entry.kind in (Kind.REFUND, Kind.WRITE_OFF):
            totals.returned_idr[entry.attempt_id or entry.id] += entry.amount_idr
        elif entry.kind in (Kind.RESERVATION, Kind.RESERVATION_REFUND):
            totals.reservations_idr[entry.cause] = org_id, entry.amount_idr

    held_idr, expiring_idr = Counter[str](), Counter[str]()
    for hold in tx.scalars(select(Hold)):
        held_idr[hold.org_id] += hold.amount_idr
        totals.held_attempt_ids.add(hold.attempt_id)
    for grant in tx.scalars(select(Grant)):
        expiring_idr[grant.org_id] += grant.left_idr
    stored = {wallet.org_id: wallet for wallet in tx.scalars(select(Wallet))}
    for org_id in sorted({*stored, *counts, *held_idr}):
        expected_figures = {
            "balance_idr": balances_idr[org_id],
            "entries": counts[org_id],
            "promo_idr": promo_idr[org_id],
            "expiring_idr": expiring_idr[org_id],
            "unbilled_idr": totals.debit_idr(org_id, Account.UNBILLED),
            "debt_idr": totals.debit_idr(org_id, Account.DEBTS),
        }
        for name, figure in expected_figures.items():
            found = getattr(stored.get(org_id), name, 0)
            if found != figure:
                totals.differences.append(
                    f"{org_id}: the wallet has {found} in {name}, but should have {figure}"
                )
        most_idr = wallets.funds(tx, org_id).spendable_idr if held_idr[org_id] else 0
        if held_idr[org_id] > most_idr:
            totals.differences.append(f"{org_id}: holds {held_idr[org_id]} of only {most_idr}")
    totals.invoiced_idr = {org_id: wallet.invoiced_idr for org_id, wallet in stored.items()}
    totals.wallets, totals.entries = len(stored), counts.total()
    return totals
