"""For `check-books`: compares each meter with its attempt, its usage records and the ledger."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import select

from gardu_server.billing.metering.models import Meter, Refund, UsageRecord
from gardu_server.billing.reconciliation import LedgerTotals
from gardu_server.core.platform import Tx


class AttemptFacts(NamedTuple):
    """What a customer would recompute a charge from."""

    gpus: int
    price_idr_per_gpu_hour: int
    duration: timedelta
    is_closed: bool


@dataclass
class _Recorded:
    seconds: int = 0
    gpu_seconds: int = 0
    cost_idr: int = 0
    returned_idr: int = 0
    has_gap: bool = False


def compare(tx: Tx, totals: LedgerTotals, attempts: Mapping[str, AttemptFacts]) -> Iterator[str]:
    recorded, unmetered = _sum_records(tx), dict(attempts)
    for meter in tx.scalars(select(Meter).execution_options(yield_per=1000)):
        records = recorded.get(meter.attempt_id, _Recorded())
        for text in _compare(meter, unmetered.pop(meter.attempt_id), records, totals):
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


def _compare(
    meter: Meter, run: AttemptFacts, recorded: _Recorded, totals: LedgerTotals
) -> Iterator[str]:
    """Take the attempt's share out of `totals`, and yield what does not match."""
    seconds = math.ceil(run.duration.total_seconds()) if run.is_closed else meter.seconds
    # Written out again on purpose: a fault in the meter's own arithmetic must show up here.
    cost_idr = seconds * run.gpus * run.price_idr_per_gpu_hour // 3600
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
