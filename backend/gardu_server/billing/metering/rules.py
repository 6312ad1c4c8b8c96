"""The arithmetic of the charge and of holds. Pure functions on whole seconds and whole rupiah."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

# Every time zone's midnight falls on a quarter hour, so no record spans two days.
PERIOD_SECONDS = 900
# The kill that ends a grace period takes a moment, and the last second is rounded up.
STOP_MARGIN_SECONDS = 1
_HALF_LIFE_SECONDS = 86400  # Of recent use, for fair share.


@dataclass(frozen=True)
class Terms:
    """What one attempt pays, and what the job's own limits still allow it."""

    gpus: int
    price_idr_per_gpu_hour: int
    grace_seconds: int
    runtime_left_seconds: int | None = None
    cost_left_idr: int | None = None
    cpu_idr_per_hour: int = 0  # The whole price of a job with no GPU.

    @property
    def idr_per_hour(self) -> int:
        return self.gpus * self.price_idr_per_gpu_hour + self.cpu_idr_per_hour

    def cost_idr(self, seconds: int) -> int:
        return seconds * self.idr_per_hour // 3600

    def seconds_for(self, amount_idr: int | None) -> int | None:
        """The longest time that costs no more than the amount, or None if there is no end."""
        if amount_idr is None or self.idr_per_hour == 0:
            return None
        return ((amount_idr + 1) * 3600 - 1) // self.idr_per_hour

    @property
    def shortest_seconds(self) -> int:
        """What it takes to start and then be stopped gracefully."""
        return self.grace_seconds + STOP_MARGIN_SECONDS

    @property
    def longest_seconds(self) -> int | None:
        """How long the job's own limits let the attempt keep its GPUs."""
        ends = [self.seconds_for(self.cost_left_idr)]
        if self.runtime_left_seconds is not None:
            ends.append(self.runtime_left_seconds + self.grace_seconds)
        return min((end for end in ends if end is not None), default=None)

    @property
    def max_cost_idr(self) -> int | None:
        limits_idr = [self.cost_left_idr]
        if self.runtime_left_seconds is not None:
            limits_idr.append(self.cost_idr(self.runtime_left_seconds + self.grace_seconds))
        return min((limit for limit in limits_idr if limit is not None), default=None)

    @property
    def spent_limit(self) -> str | None:
        """The job's own limit, if any, that leaves no room for this attempt."""
        if self.runtime_left_seconds is not None and self.runtime_left_seconds <= 0:
            return "max_runtime"
        least_idr = self.cost_idr(self.shortest_seconds)
        if self.cost_left_idr is not None and self.cost_left_idr < least_idr:
            return "max_cost"
        return None


class Funding(NamedTuple):
    seconds: int  # The attempt is paid for through this second.
    stop_at_seconds: int | None  # When SIGTERM is due, unless there is more by then.
    limit: str | None  # The reason code of what sets that time.


def fund(
    terms: Terms,
    wanted_seconds: int,
    *,
    wallet_idr: int | None = None,
    quota_seconds: int | None = None,
    budget_seconds: int | None = None,
    written_off_idr: int = 0,
) -> Funding:
    """How far an attempt may go. Every amount and time counts from the attempt's start."""
    cost_left_idr = None if terms.cost_left_idr is None else terms.cost_left_idr + written_off_idr
    ends = {
        "max_cost": terms.seconds_for(cost_left_idr),
        "insufficient_funds": terms.seconds_for(wallet_idr),
        "quota_exceeded": quota_seconds,
        "budget_exceeded": budget_seconds,
    }
    # SIGTERM comes at max_runtime itself, but a grace period ahead of the end of the money.
    limits = [
        (end, end - terms.shortest_seconds, code) for code, end in ends.items() if end is not None
    ]
    if (runtime := terms.runtime_left_seconds) is not None:
        limits.insert(0, (runtime + terms.grace_seconds, runtime, "max_runtime"))
    if not limits:
        return Funding(wanted_seconds, None, None)
    _, stop_at_seconds, code = min(limits, key=lambda limit: limit[1])
    return Funding(min(wanted_seconds, *(limit[0] for limit in limits)), stop_at_seconds, code)


def first_hold_idr(terms: Terms, hold_seconds: int) -> int:
    """What the wallet must have available for an attempt to be placed."""
    return terms.cost_idr(fund(terms, hold_seconds + terms.grace_seconds).seconds)


def lasts_seconds(amount_idr: int, runs: Sequence[tuple[Terms, int]]) -> int | None:
    """How long it pays for attempts that have run so many seconds; None if to their own ends."""
    ends = sorted(
        (max(0, (terms.longest_seconds or math.inf) - seconds), terms.idr_per_hour)
        for terms, seconds in runs
        if terms.idr_per_hour
    )
    left, at_seconds = max(0, amount_idr) * 3600, 0  # In rupiah-seconds an hour, so it is whole.
    idr_per_hour = sum(rate for _, rate in ends)
    for end_seconds, rate in ends:
        if (end_seconds - at_seconds) * idr_per_hour > left + 3600 * len(ends):  # Each rounds down.
            return at_seconds + max(0, left) // idr_per_hour
        left -= (int(end_seconds) - at_seconds) * idr_per_hour
        at_seconds, idr_per_hour = int(end_seconds), idr_per_hour - rate
    return None


def lost_seconds(seconds: int, snapshot_ms: int | None, cap_seconds: int) -> int:
    """The time since the last complete checkpoint's snapshot. Its own second counts as lost."""
    return max(0, min(seconds - (snapshot_ms or 0) // 1000, cap_seconds))


def record_seconds(metered_seconds: int, longest_seconds: int) -> int:
    """The next record's length: a second at first, so that cost shows at once, then longer."""
    return max(1, min(metered_seconds // 10, longest_seconds))


def spans(started_at: datetime, first: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Cut the seconds [first, end) into (first, end, period). A second counts where it begins."""
    origin = int(started_at.timestamp())
    while first < end:
        period = (origin + first) // PERIOD_SECONDS
        cut = min(end, (period + 1) * PERIOD_SECONDS - origin)
        yield first, cut, period
        first = cut


def decayed(recent_gpus: float, elapsed_s: float) -> float:
    """An organisation's recent use is a moving average of the GPUs that it had."""
    return recent_gpus * math.exp2(-max(0, elapsed_s) / _HALF_LIFE_SECONDS)


def fresh_weight(gpu_seconds: float) -> float:
    """What use that has only just happened adds to that average."""
    return gpu_seconds * math.log(2) / _HALF_LIFE_SECONDS
