"""An attempt's meter: opened at placement, advanced as it runs, closed with the attempt.

Callers hold the organisation's lock.
"""

import math
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import Select, func, select

from gardu_server.audit import service as audit
from gardu_server.billing import ledger, wallets
from gardu_server.core import bus
from gardu_server.core.platform import Tx
from gardu_server.metering import recent_use, rules, usage
from gardu_server.metering.models import Meter, UsageRecord
from gardu_server.quotas import service as quotas

_SHORTEST_PAUSE_SECONDS = 0.25


class Reading(NamedTuple):
    seconds: int
    gpu_seconds: int
    cost_idr: int
    refunded_idr: int

    @property
    def refunded_seconds(self) -> int:
        return round(self.seconds * self.refunded_idr / self.cost_idr) if self.cost_idr else 0


def open_meter(
    tx: Tx,
    attempt_id: str,
    terms: rules.Terms,
    *,
    org_id: str,
    job_id: str,
    project: str,
    gpu_type: str,
    tier: str,
) -> None:
    meter = Meter(
        attempt_id=attempt_id,
        org_id=org_id,
        job_id=job_id,
        project=project,
        gpu_type=gpu_type,
        tier=tier,
        seconds=0,
        cost_idr=0,
        refunded_idr=0,
        funded_seconds=0,
        **vars(terms),
    )
    meter.funded_seconds = _funding(tx, meter, 0).seconds
    tx.add(meter)
    wallets.set_hold(tx, org_id, attempt_id, terms.cost_idr(meter.funded_seconds))


def start(tx: Tx, attempt_id: str, started_at: datetime) -> None:
    meter = tx.get_one(Meter, attempt_id)
    meter.started_at = started_at
    meter.due_at = started_at + timedelta(seconds=rules.STOP_MARGIN_SECONDS / 2)
    tx.wake(bus.METERING)


def advance(tx: Tx, attempt_id: str, heard_ms: int) -> str | None:
    """Charge up to where every node has been heard, and renew the hold.

    Return the reason code of the limit for which the attempt must now be stopped, if any.
    """
    meter = tx.get_one(Meter, attempt_id)
    if meter.closed_at or not meter.started_at:
        return None
    elapsed_seconds = max((tx.now - meter.started_at).total_seconds(), heard_ms / 1000)
    funding = _funding(tx, meter, math.ceil(elapsed_seconds))
    meter.funded_seconds = funding.seconds
    _charge(tx, meter, meter.started_at, heard_ms // 1000)
    unspent_idr = meter.terms.cost_idr(funding.seconds) - meter.cost_idr
    wallets.set_hold(tx, meter.org_id, attempt_id, max(0, unspent_idr))

    longest_seconds = min(tx.settings.meter_interval_seconds, tx.settings.hold_seconds)
    pause_seconds: float = rules.record_seconds(meter.seconds, longest_seconds)
    spare_seconds = (
        math.inf if funding.stop_at_seconds is None else funding.stop_at_seconds - elapsed_seconds
    )
    if spare_seconds > 0:
        # Look again before the hold is down to the grace period, whatever others take meanwhile.
        held_seconds = funding.seconds - meter.terms.shortest_seconds - elapsed_seconds
        pause_seconds = min(
            pause_seconds, spare_seconds, max(held_seconds, _SHORTEST_PAUSE_SECONDS)
        )
    meter.due_at = tx.now + timedelta(seconds=pause_seconds)
    return funding.limit if spare_seconds <= 0 else None


def close(tx: Tx, attempt_id: str, duration_ms: int) -> None:
    """Charge the rest, rounded up to a second, and release the hold."""
    meter = tx.get_one(Meter, attempt_id)
    if meter.started_at:
        seconds = math.ceil(duration_ms / 1000)
        meter.funded_seconds = _funding(tx, meter, seconds).seconds
        _charge(tx, meter, meter.started_at, seconds)
    wallets.release_hold(tx, attempt_id)
    meter.closed_at, meter.due_at = tx.now, None
    if meter.cost_idr:
        audit.record(
            tx,
            "system",
            "attempt.charged",
            meter.org_id,
            attempt_id,
            job_id=meter.job_id,
            **_reading(meter)._asdict(),
        )


def readings(tx: Tx, job_ids: Collection[str]) -> dict[str, Reading]:
    """By attempt id."""
    found = tx.scalars(select(Meter).where(Meter.job_id.in_(job_ids)))
    return {meter.attempt_id: _reading(meter) for meter in found}


def totals_idr(tx: Tx, job_ids: Collection[str] | Select[str]) -> tuple[int, int]:
    """What the jobs have cost, and how much of that was refunded."""
    sums = select(func.sum(Meter.cost_idr), func.sum(Meter.refunded_idr))
    cost_idr, refunded_idr = tx.execute(sums.where(Meter.job_id.in_(job_ids))).one()
    return int(cost_idr or 0), int(refunded_idr or 0)


def next_due(tx: Tx, limit: int) -> Sequence[tuple[str, datetime]]:
    """The attempts whose meters are to be advanced soonest, and when."""
    query = select(Meter.attempt_id, Meter.due_at).where(Meter.due_at.is_not(None))
    rows = tx.execute(query.order_by(Meter.due_at).limit(limit))
    return [(attempt_id, due_at) for attempt_id, due_at in rows if due_at]


def gpus_in_use(tx: Tx, org_id: str) -> int:
    return int(
        tx.scalar(select(func.sum(Meter.gpus)).filter_by(org_id=org_id, closed_at=None)) or 0
    )


def quota_left_gpu_seconds(tx: Tx, org_id: str, *, for_attempt_id: str = "") -> int | None:
    """This month's quota, less what is used and what other attempts have been promised."""
    limit = quotas.limits_of(tx, org_id).max_gpu_seconds_per_month
    if limit is None:
        return None
    promised = select(func.sum((Meter.funded_seconds - Meter.seconds) * Meter.gpus)).where(
        Meter.org_id == org_id,
        Meter.closed_at.is_(None),
        Meter.funded_seconds > Meter.seconds,
        Meter.attempt_id != for_attempt_id,
    )
    return limit - usage.gpu_seconds_this_month(tx, org_id) - int(tx.scalar(promised) or 0)


def _reading(meter: Meter) -> Reading:
    return Reading(meter.seconds, meter.seconds * meter.gpus, meter.cost_idr, meter.refunded_idr)


def _funding(tx: Tx, meter: Meter, elapsed_seconds: int) -> rules.Funding:
    terms = meter.terms
    available_idr = wallets.funds(tx, meter.org_id, for_attempt_id=meter.attempt_id).available_idr
    quota_seconds = quota_left_gpu_seconds(tx, meter.org_id, for_attempt_id=meter.attempt_id)
    if quota_seconds is not None:
        # A quota that is lowered stops the attempt, but does not make its grace period free.
        promised_seconds = min(meter.funded_seconds, elapsed_seconds + terms.grace_seconds)
        quota_seconds = max(meter.seconds + quota_seconds // meter.gpus, promised_seconds)
    return rules.fund(
        terms,
        elapsed_seconds + tx.settings.hold_seconds + terms.grace_seconds,
        wallet_idr=meter.cost_idr + available_idr,
        quota_seconds=quota_seconds,
        written_off_idr=meter.refunded_idr,
    )


def _charge(tx: Tx, meter: Meter, started_at: datetime, through_seconds: int) -> None:
    terms = meter.terms
    if through_seconds > meter.seconds:
        recent_use.add(tx, meter, (through_seconds - meter.seconds) * meter.gpus)
    for first, end, period in rules.spans(started_at, meter.seconds, through_seconds):
        # From the running total, so that how the time is cut never changes the sum.
        cost_idr = terms.cost_idr(end) - meter.cost_idr
        funded_idr = max(0, terms.cost_idr(meter.funded_seconds) - meter.cost_idr)
        overrun_idr = max(0, cost_idr - funded_idr)
        gpu_seconds = (end - first) * meter.gpus
        tx.add(
            UsageRecord(
                attempt_id=meter.attempt_id,
                first_second=first,
                end_second=end,
                org_id=meter.org_id,
                period=period,
                gpu_seconds=gpu_seconds,
                cost_idr=cost_idr,
                written_off_idr=overrun_idr,
            )
        )
        # The write-off goes first, so that the wallet is never negative.
        _post(tx, meter, ledger.Kind.WRITE_OFF, overrun_idr, first, "Ran past a limit; not charged")
        _post(
            tx,
            meter,
            ledger.Kind.USAGE,
            cost_idr,
            first,
            f"{gpu_seconds} GPU-seconds of {meter.gpu_type}",
        )
        meter.seconds = end
        meter.cost_idr += cost_idr
        meter.refunded_idr += overrun_idr


def _post(tx: Tx, meter: Meter, kind: ledger.Kind, amount_idr: int, second: int, note: str) -> None:
    if amount_idr:
        ledger.post(
            tx,
            meter.org_id,
            kind,
            amount_idr,
            cause=f"{kind}:{meter.attempt_id}:{second}",
            note=note,
            job_id=meter.job_id,
            attempt_id=meter.attempt_id,
        )
