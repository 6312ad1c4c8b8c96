"""Plans on a snapshot, and applies each decision after checking it again under the lock."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from gardu_server.core import bus, metrics
from gardu_server.core.leases import Lease
from gardu_server.core.loop import running_loop, surviving
from gardu_server.core.platform import Platform, Tx
from gardu_server.fleet import inventory
from gardu_server.jobs import attempts, census, outcomes, queue
from gardu_server.metering import meters
from gardu_server.quotas import service as quotas
from gardu_server.reservations import calendar, seating
from gardu_server.scheduling import survey
from gardu_server.scheduling.policy import budgets
from gardu_server.scheduling.policy.bits import numbers_in
from gardu_server.scheduling.policy.forecast import forecast
from gardu_server.scheduling.policy.plan import plan
from gardu_server.scheduling.policy.snapshot import Cause, Place, Plan, Snapshot, Why
from gardu_server.scheduling.policy.topology import LEVEL_NAMES, Shape

_LEADER_TERM_SECONDS = 5
# More is left to a pass that follows at once, on a fresh snapshot and a renewed lease.
_MOST_PLACES = 100
_MOST_EXPLANATIONS = 1000
_OUTCOMES = {
    Cause.PREEMPTED: outcomes.SPOT_PREEMPTED,
    Cause.RESERVATION_BEGINS: outcomes.RESERVED,
    Cause.RESERVATION_ENDS: outcomes.RESERVATION_ENDED,
}


@contextmanager
def running(platform: Platform) -> Iterator[None]:
    lease = Lease("scheduler", _LEADER_TERM_SECONDS)

    def step() -> None:
        metrics.IS_LEADER.set(leads := lease.lead(platform))
        if leads:
            schedule(platform)

    try:
        with running_loop(platform, bus.SCHEDULER, step, period_seconds=1):
            yield
    finally:
        with surviving("scheduler"), platform.write() as tx:
            lease.release(tx)


def schedule(platform: Platform) -> None:
    with platform.read() as tx:
        if not (census.has_work(tx) or calendar.live(tx)):
            return
        seen = survey.take(tx)
    is_short = any(found.missing for found in seen.snapshot.reservations)
    if is_short and seating.replace_lost_nodes(platform):
        with platform.read() as tx:
            seen = survey.take(tx)
    decided = plan(seen.snapshot)
    # Placements go first: nobody's start should wait for another job's explanation.
    for place in decided.places[:_MOST_PLACES]:
        with surviving("scheduler", job_id=place.job.job_id), platform.write() as tx:
            # If the world has moved on, the rest of the plan may be stale too.
            if not _place(tx, seen.snapshot, place) or len(decided.places) > _MOST_PLACES:
                tx.wake(bus.SCHEDULER)
    for job_id, cause in decided.stops.items():
        with surviving("scheduler", job_id=job_id), platform.write() as tx:
            attempt = attempts.lock(tx, seen.attempt_ids[job_id])
            if attempt.reason_code is None and attempt.ended_at is None:
                attempts.stop(tx, attempt, _OUTCOMES[cause])
            tx.wake(bus.SCHEDULER)
    if decided.waits:
        _fail_stranded(platform, seen.snapshot)
        _explain(platform, seen, decided)


def _place(tx: Tx, snapshot: Snapshot, place: Place) -> bool:
    wanted, inside = place.job, place.reservation_id
    job = queue.lock_if_waiting(tx, wanted.org_id, wanted.job_id)
    # A pass of another leader may have placed it, and its attempt ended, since the snapshot.
    if job is None or not census.is_unchanged(job, wanted, tx.settings.hold_seconds):
        return False
    is_limited = quotas.limits_of(tx, job.org_id).max_gpus is not None
    in_use = {job.org_id: meters.gpus_in_use(tx, job.org_id) if is_limited else 0}
    allowance = survey.allowances(tx, in_use)[job.org_id]
    [wanted] = survey.against_shares(tx, survey.against_budgets(tx, [wanted]))
    if budgets.obstacle(wanted, allowance, is_prepaid=bool(inside)):
        return False
    if job.sweep_id and census.sweep_room(tx, [job.sweep_id]).get(job.sweep_id, 1) <= 0:
        return False
    if calendar.on_fleet(calendar.live(tx), snapshot.fleet) != list(snapshot.reservations):
        return False
    devices = {snapshot.fleet.hosts[host].id: numbers_in(gpus) for host, gpus in place.seats}
    if gang := inventory.if_still_free(tx, job.gpu_type, devices):
        attempts.place(tx, job, gang, inside)
    return bool(gang)


def _fail_stranded(platform: Platform, snapshot: Snapshot) -> None:
    live_ids = {None, *(found.id for found in snapshot.reservations)}
    for job in [job for job in snapshot.queue if job.reservation_id not in live_ids][:_MOST_PLACES]:
        with surviving("scheduler", job_id=job.job_id), platform.write() as tx:
            queue.fail_without_reservation(tx, job.org_id, job.job_id)


def _explain(platform: Platform, seen: survey.Survey, decided: Plan) -> None:
    places: dict[str, queue.Places] = defaultdict(dict)
    changed = []
    foreseen = forecast(seen.snapshot, decided)
    for (job, why), (position, start_s) in zip(decided.waits, foreseen, strict=True):
        places[job.org_id][job.job_id] = [position, _whole_seconds(start_s, seen.snapshot.now_s)]
        standing = queue.Standing(*_reason(why, job.shape), decided.promised.get(job.job_id))
        if standing != seen.standings[job.job_id]:
            changed.append((job, standing))
    standings: dict[str, dict[str, queue.Standing]] = defaultdict(dict)
    for job, standing in changed[:_MOST_EXPLANATIONS]:
        standings[job.org_id][job.job_id] = standing
    with platform.read() as tx:
        told = queue.places_by_org(tx, places)
    for org_id in places:
        if org_id in standings or places[org_id] != told.get(org_id):
            with surviving("scheduler", org_id=org_id), platform.write() as tx:
                queue.explain(tx, org_id, standings[org_id], places[org_id])
                if len(changed) > _MOST_EXPLANATIONS:
                    tx.wake(bus.SCHEDULER)


def _whole_seconds(start_s: float, now_s: float) -> int | None:
    """None past a century, which limits of a year can add up to and no date should show."""
    return math.ceil(start_s) if start_s < now_s + 100 * 365 * 86400 else None


@lru_cache(maxsize=4096)
def _reason(why: Why, shape: Shape) -> tuple[str, str]:
    code, message = why.value
    return code, message.format(shape=shape, level=LEVEL_NAMES[shape.topology])
