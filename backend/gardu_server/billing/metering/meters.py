"""An attempt's meter: opened at placement, advanced as it runs, closed with the attempt.

Callers hold the organisation's lock.
"""

import json
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import Select, bindparam, func, select, update
from sqlalchemy.orm import joinedload

from gardu.messages import Message
from gardu_server.billing import ledger, quotas, wallets
from gardu_server.billing.chart import Kind
from gardu_server.billing.metering import rules, spending, usage
from gardu_server.billing.metering.models import Meter, UsageRecord
from gardu_server.billing.models import Budget, Hold
from gardu_server.core import bus
from gardu_server.core.errors import BudgetExceeded, Suspended
from gardu_server.core.platform import Tx
from gardu_server.identity import audit

_SHORTEST_PAUSE_SECONDS = 0.25
_METERS = (
    select(Meter)
    .where(Meter.attempt_id.in_(bindparam("ids", expanding=True)))
    .options(joinedload(Meter.hold))
)
_GPUS_IN_USE = select(func.sum(Meter.gpus)).filter_by(org_id=bindparam("org_id"), closed_at=None)
_OF_JOBS = select(Meter).where(Meter.job_id.in_(bindparam("job_ids", expanding=True)))


class Reading(NamedTuple):
    seconds: int
    gpu_seconds: int
    cost_idr: int
    refunded_idr: int

    @property
    def refunded_seconds(self) -> int:
        return round(self.seconds * self.refunded_idr / self.cost_idr) if self.cost_idr else 0


class Subject(NamedTuple):
    """Whose use a meter counts, and of what."""

    org_id: str
    job_id: str
    job_name: str
    project: str
    member_id: str
    labels: Mapping[str, str]
    gpu_type: str
    region: str
    tier: str
    list_price_idr_per_gpu_hour: int
    millicpus: int  # Of a job with no GPU, as is the next.
    list_cpu_idr_per_hour: int


def open_meter(tx: Tx, attempt_id: str, terms: rules.Terms, subject: Subject) -> None:
    labels = json.dumps(subject.labels, sort_keys=True, ensure_ascii=False)
    meter = Meter(
        attempt_id=attempt_id,
        seconds=0,
        cost_idr=0,
        refunded_idr=0,
        funded_seconds=0,
        **subject._asdict() | {"labels": labels},
        **vars(terms),
    )
    meter.hold = Hold(attempt_id=attempt_id, org_id=meter.org_id, amount_idr=0)
    meter.funded_seconds = _funding(tx, meter, _allowance(tx, meter), 0).seconds
    tx.add(meter)
    _set_hold(tx, meter, terms.cost_idr(meter.funded_seconds))


def preload(tx: Tx, attempt_ids: Sequence[str], *, any_closes: bool) -> None:
    """For a batch of one organisation's attempts that are about to start or close.

    Each of these reads, if it came later, would flush the batch half done.
    """
    found = tx.scalars(_METERS, {"ids": attempt_ids}).all()
    tx.keep(found)
    if found and any_closes:
        _allowance(tx, found[0])
        usage.preload_recent(tx, found[0].org_id)


def start(tx: Tx, attempt_id: str, started_at: datetime) -> None:
    meter = tx.get_one(Meter, attempt_id)
    meter.started_at = started_at
    meter.due_at = started_at + timedelta(seconds=rules.STOP_MARGIN_SECONDS / 2)


def advance(tx: Tx, attempt_id: str, heard_ms: int) -> str | None:
    """Charge up to where every node has been heard, and renew the hold.

    Return the reason code of the limit for which the attempt must now be stopped, if any.
    """
    meter = tx.get_one(Meter, attempt_id)
    if meter.closed_at or not meter.started_at:
        return None
    elapsed_seconds = max((tx.now - meter.started_at).total_seconds(), heard_ms / 1000)
    allowance = _allowance(tx, meter)
    funding = _funding(tx, meter, allowance, math.ceil(elapsed_seconds))
    meter.funded_seconds = funding.seconds
    _charge(tx, meter, allowance, meter.started_at, heard_ms // 1000)
    unspent_idr = meter.terms.cost_idr(funding.seconds) - meter.cost_idr
    _set_hold(tx, meter, max(0, unspent_idr))

    longest_seconds = min(tx.settings.meter_interval_seconds, tx.settings.hold_seconds)
    pause_seconds: float = rules.record_seconds(meter.seconds, longest_seconds)
    spare_seconds = (
        math.inf if funding.stop_at_seconds is None else funding.stop_at_seconds - elapsed_seconds
    )
    if spare_seconds > 0:
        # Check again before the hold is down to the grace period, whatever others take meanwhile.
        held_seconds = funding.seconds - meter.terms.shortest_seconds - elapsed_seconds
        pause_seconds = min(
            pause_seconds, spare_seconds, max(held_seconds, _SHORTEST_PAUSE_SECONDS)
        )
    meter.due_at = tx.now + timedelta(seconds=pause_seconds)
    if allowance.funds.suspension:
        return Suspended.CODE
    if spare_seconds > 0:
        return None
    if funding.limit == BudgetExceeded.CODE:
        left_idr = budgets_left_idr(tx, meter.org_id, allowance.budgets, for_attempt_id=attempt_id)
        spending.alert_used_up(tx, min(left_idr, key=left_idr.__getitem__))
    return funding.limit


def is_past_funding(tx: Tx, attempt_id: str) -> bool:
    meter = tx.get_one(Meter, attempt_id)
    if meter.started_at is None:
        return False
    return (tx.now - meter.started_at).total_seconds() >= meter.funded_seconds


def recheck_limits(tx: Tx, org_id: str) -> None:
    """Have the organisation's meters check their limits now."""
    open_meters = update(Meter).filter_by(org_id=org_id, closed_at=None)
    tx.change(open_meters.where(Meter.due_at.is_not(None)).values(due_at=tx.now))
    tx.wake(bus.METERING)


def is_behind(tx: Tx, org_id: str, moment: datetime) -> bool:
    """Whether any second before this time may yet be charged."""
    return any(
        meter.started_at and meter.started_at + timedelta(seconds=meter.seconds) < moment
        for meter in _open(tx, org_id)
    )


def close(tx: Tx, attempt_id: str, duration_ms: int) -> None:
    """Charge the rest, rounded up to a second, and release the hold."""
    meter = tx.get_one(Meter, attempt_id)
    if meter.started_at:
        seconds, allowance = math.ceil(duration_ms / 1000), _allowance(tx, meter)
        meter.funded_seconds = _funding(tx, meter, allowance, seconds).seconds
        _charge(tx, meter, allowance, meter.started_at, seconds)
        hold_idr = rules.first_hold_idr(meter.terms, tx.settings.hold_seconds)
        spending.alert_if_too_low(tx, allowance.budgets, hold_idr)
    _set_hold(tx, meter, 0)
    meter.closed_at, meter.due_at, meter.hold = tx.now, None, None
    if meter.cost_idr:
        facts = {"job_id": meter.job_id, **_reading(meter)._asdict()}
        audit.record(tx, "system", "attempt.charged", meter.org_id, attempt_id, **facts)


def readings(tx: Tx, job_ids: Collection[str]) -> dict[str, Reading]:
    """By attempt id."""
    found = tx.scalars(_OF_JOBS, {"job_ids": list(job_ids)})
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
    return int(tx.rows(_GPUS_IN_USE, {"org_id": org_id}).scalar() or 0)


def millicpus_in_use(tx: Tx, org_id: str) -> int:
    """By its jobs with no GPU."""
    query = select(func.sum(Meter.millicpus)).filter_by(org_id=org_id, closed_at=None)
    return int(tx.scalar(query) or 0)


def gpus_by_share(tx: Tx, org_id: str) -> Counter[quotas.ShareName]:
    query = select(Meter.gpu_type, Meter.project, func.sum(Meter.gpus))
    query = query.filter_by(org_id=org_id, closed_at=None).group_by(Meter.gpu_type, Meter.project)
    used = Counter[quotas.ShareName]()
    for gpu_type, project, gpus in tx.execute(query):
        used.update(dict.fromkeys(quotas.shares_of_job(gpu_type, project), int(gpus)))
    return used


def quota_left_gpu_seconds(
    tx: Tx, org_id: str, limits: quotas.Limits, *, for_attempt_id: str = ""
) -> int | None:
    """This month's quota, less what is used and what other attempts have been promised."""
    limit = limits.max_gpu_seconds_per_month
    if limit is None:
        return None
    promised = select(func.sum((Meter.funded_seconds - Meter.seconds) * Meter.gpus)).where(
        Meter.org_id == org_id,
        Meter.closed_at.is_(None),
        Meter.funded_seconds > Meter.seconds,
        Meter.attempt_id != for_attempt_id,
    )
    return limit - usage.gpu_seconds_this_month(tx, org_id) - int(tx.scalar(promised) or 0)


def budgets_left_idr(
    tx: Tx, org_id: str, budgets: Sequence[Budget], *, for_attempt_id: str = ""
) -> dict[Budget, int]:
    """Of those with a hard stop: what is neither spent nor promised to other attempts."""
    left_idr = {budget: spending.unspent_idr(tx, budget) for budget in budgets if budget.hard_stop}
    for meter in _open(tx, org_id) if left_idr else ():
        promised_idr = max(0, meter.terms.cost_idr(meter.funded_seconds) - meter.cost_idr)
        for budget in left_idr:
            if meter.attempt_id != for_attempt_id and budget.covers(meter.project, meter.member_id):
                left_idr[budget] -= promised_idr
    return {budget: max(0, amount_idr) for budget, amount_idr in left_idr.items()}


def _open(tx: Tx, org_id: str) -> Sequence[Meter]:
    return tx.scalars(select(Meter).filter_by(org_id=org_id, closed_at=None)).all()


def _reading(meter: Meter) -> Reading:
    return Reading(meter.seconds, meter.seconds * meter.gpus, meter.cost_idr, meter.refunded_idr)


class _Allowance(NamedTuple):
    """All that limits what an attempt may spend, apart from its job's own terms."""

    funds: wallets.Funds  # With the attempt's own hold as available.
    budgets: list[Budget]
    limits: quotas.Limits


def _allowance(tx: Tx, meter: Meter) -> _Allowance:
    wallet, funds = ledger.locked_wallet(tx, meter.org_id), wallets.funds(tx, meter.org_id)
    own_idr = meter.hold.amount_idr if meter.hold else 0
    return _Allowance(
        funds._replace(held_idr=funds.held_idr - own_idr),
        [budget for budget in wallet.budgets if budget.covers(meter.project, meter.member_id)],
        quotas.limits_in(wallet.quota),
    )


def _set_hold(tx: Tx, meter: Meter, amount_idr: int) -> None:
    if meter.hold:
        wallets.set_hold(tx, meter.hold, amount_idr)


def _funding(tx: Tx, meter: Meter, allowance: _Allowance, elapsed_seconds: int) -> rules.Funding:
    terms = meter.terms
    # A lowered quota or budget stops the attempt, but does not make its grace period free.
    promised_seconds = min(meter.funded_seconds, elapsed_seconds + terms.grace_seconds)
    quota_seconds = quota_left_gpu_seconds(
        tx, meter.org_id, allowance.limits, for_attempt_id=meter.attempt_id
    )
    if not meter.gpus:
        quota_seconds = None
    elif quota_seconds is not None:
        quota_seconds = max(meter.seconds + quota_seconds // meter.gpus, promised_seconds)
    left_idr = budgets_left_idr(
        tx, meter.org_id, allowance.budgets, for_attempt_id=meter.attempt_id
    )
    budget_idr = meter.cost_idr + min(left_idr.values()) if left_idr else None
    budget_seconds = terms.seconds_for(budget_idr)
    return rules.fund(
        terms,
        elapsed_seconds + tx.settings.hold_seconds + terms.grace_seconds,
        wallet_idr=meter.cost_idr + allowance.funds.available_idr,
        quota_seconds=quota_seconds,
        budget_seconds=None if budget_seconds is None else max(budget_seconds, promised_seconds),
        written_off_idr=meter.refunded_idr,
    )


def _charge(
    tx: Tx, meter: Meter, allowance: _Allowance, started_at: datetime, through_seconds: int
) -> None:
    terms = meter.terms
    if meter.gpus and through_seconds > meter.seconds:
        usage.add_recent(tx, meter, (through_seconds - meter.seconds) * meter.gpus)
    for first, end, period in rules.spans(started_at, meter.seconds, through_seconds):
        # From the running total, so that how the time is cut never changes the sum.
        cost_idr = terms.cost_idr(end) - meter.cost_idr
        funded_idr = max(0, terms.cost_idr(meter.funded_seconds) - meter.cost_idr)
        record = UsageRecord(
            attempt_id=meter.attempt_id,
            first_second=first,
            end_second=end,
            org_id=meter.org_id,
            period=period,
            gpu_seconds=(end - first) * meter.gpus,
            cost_idr=cost_idr,
            written_off_idr=max(0, cost_idr - funded_idr),
        )
        tx.add(record)
        at = started_at + timedelta(seconds=first)
        _post(tx, meter, record, at)
        spending.add(tx, allowance.budgets, cost_idr - record.written_off_idr, at)
        meter.seconds = end
        meter.cost_idr += cost_idr
        meter.refunded_idr += record.written_off_idr


def _usage_note(meter: Meter, record: UsageRecord) -> Message:
    if meter.gpus:
        gpu_seconds = record.gpu_seconds
        return Message("billing.note_usage", gpu_seconds=gpu_seconds, gpu_type=meter.gpu_type)
    seconds = record.end_second - record.first_second
    return Message("billing.note_usage_no_gpu", seconds=seconds, price_idr=meter.cpu_idr_per_hour)


def _post(tx: Tx, meter: Meter, record: UsageRecord, at: datetime) -> None:
    org_id, subject = meter.org_id, f"{meter.attempt_id}:{record.first_second}"
    details = ledger.Details(job_id=meter.job_id, attempt_id=meter.attempt_id, counts_at=at)
    # The write-off goes first, so that the wallet is never negative.
    if overrun_idr := record.written_off_idr:
        details["note"] = Message("billing.note_overrun")
        cause = f"write_off:{subject}"
        ledger.post(
            tx, org_id, Kind.WRITE_OFF, overrun_idr, cause, promo_idr=overrun_idr, **details
        )
    if record.cost_idr:
        details["note"] = _usage_note(meter, record)
        meter.paid_idr += wallets.charge(
            tx, org_id, Kind.USAGE, record.cost_idr, f"usage:{subject}", **details
        )
