"""For `check-books`: recomputes every wallet from the ledger, and every meter from its records."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import defer

from gardu_server.billing import wallets
from gardu_server.billing.chart import ACCOUNTS, Account, Kind, side, wallet_sign
from gardu_server.billing.metering.models import Meter, Refund, UsageRecord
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


class AttemptFacts(NamedTuple):
    """What a customer would recompute a charge from."""

    gpus: int
    price_idr_per_gpu_hour: int
    duration: timedelta
    is_closed: bool
    cpu_idr_per_hour: int


@dataclass
class _Recorded:
    seconds: int = 0
    gpu_seconds: int = 0
    cost_idr: int = 0
    returned_idr: int = 0
    has_gap: bool = False


def recompute(tx: Tx, attempts: Mapping[str, AttemptFacts]) -> LedgerTotals:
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
    totals.differences += _compare_meters(tx, totals, attempts)
    return totals


def _compare_meters(
    tx: Tx, totals: LedgerTotals, attempts: Mapping[str, AttemptFacts]
) -> Iterator[str]:
    recorded, unmetered = _sum_records(tx), dict(attempts)
    for meter in tx.scalars(select(Meter).execution_options(yield_per=1000)):
        records = recorded.get(meter.attempt_id, _Recorded())
        for text in _compare_meter(meter, unmetered.pop(meter.attempt_id), records, totals):
            yield f"{meter.attempt_id} of {meter.job_id}: {text}"
    strays = {*unmetered, *totals.charged_idr, *totals.returned_idr, *totals.held_attempt_ids}
    yield from (f"{attempt_id}: has no meter" for attempt_id in sorted(strays))


def _sum_records(tx: Tx) -> dict[str, _Recorded]:
    sums: dict[str, _Recorded] = {}
    in_order = select(UsageRecord).order_by(UsageRecord.attempt_id, UsageRecord.first_second)
    for record in tx.scalars(in_order.execution_options(yield_per=1000)):
        total = sums.setdefault(record.attempt_id, _Recorded())
        total.has_gap |= record.first_second != total.seconds
        total.seconds = record.end_second
        total.gpu_seconds += record.gpu_seconds
        total.cost_idr += record.cost_idr
        total.returned_idr += record.written_off_idr
    for attempt_id, paid_idr in tx.execute(select(Refund.attempt_id, Refund.paid_idr)):
        sums.setdefault(attempt_id, _Recorded()).returned_idr += paid_idr
    return sums


def _compare_meter(
    meter: Meter, run: AttemptFacts, recorded: _Recorded, totals: LedgerTotals
) -> Iterator[str]:
    """Take the attempt's share out of `totals`, and yield what does not match."""
    seconds = math.ceil(run.duration.total_seconds()) if run.is_closed else meter.seconds
    # Written out again on purpose: a fault in the meter's own arithmetic must show up here.
    cost_idr = seconds * (run.gpus * run.price_idr_per_gpu_hour + run.cpu_idr_per_hour) // 3600
    checks = {
        "seconds on the meter": (meter.seconds, seconds),
        "GPUs on the meter": (meter.gpus, run.gpus),
        "price on the meter": (meter.price_idr_per_gpu_hour, run.price_idr_per_gpu_hour),
        "GPU-seconds in the usage records": (recorded.gpu_seconds, seconds * run.gpus),
        "cost on the meter": (meter.cost_idr, cost_idr),
        "cost in the usage records": (recorded.cost_idr, cost_idr),
        "cost in the ledger": (totals.charged_idr.pop(meter.attempt_id, 0), cost_idr),
        "refund on the meter": (meter.refunded_idr, totals.returned_idr.pop(meter.attempt_id, 0)),
        "refund in the records": (recorded.returned_idr, meter.refunded_idr),
        "number of holds": (
            int(meter.attempt_id in totals.held_attempt_ids),
            int(not run.is_closed),
        ),
    }
    totals.held_attempt_ids.discard(meter.attempt_id)
    for name, (found, expected) in checks.items():
        if found != expected:
            yield f"{name} is {found}, but should be {expected}"
    if recorded.has_gap:
        yield "the usage records skip or repeat some seconds"
    if meter.refunded_idr > cost_idr:
        yield "the refund is more than the cost"
