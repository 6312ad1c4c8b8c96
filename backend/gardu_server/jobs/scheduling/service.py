"""The leader: plans on a snapshot, has it carried out, and tells each waiting job why."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from gardu_server.core import bus, metrics
from gardu_server.core.leases import Lease
from gardu_server.core.loop import running_loop, suppress_and_log
from gardu_server.core.platform import Platform
from gardu_server.fleet.topology import LEVEL_NAMES, Shape
from gardu_server.jobs import attempts, outcomes
from gardu_server.jobs.reservations import calendar, capacity
from gardu_server.jobs.scheduling import job_reader, placing, queue, snapshot_reader
from gardu_server.jobs.scheduling.policy.forecast import forecast
from gardu_server.jobs.scheduling.policy.plan import plan
from gardu_server.jobs.scheduling.policy.snapshot import Plan, Snapshot, StopReason, WaitReason

_LEADER_TERM_SECONDS = 5
# More is left to a pass that follows at once, on a fresh snapshot and a renewed lease.
_MOST_PLACES = 100
_MOST_EXPLANATIONS = 1000
# Of the time, at most.
_PLANNING_SHARE, _EXPLAINING_SHARE = 0.2, 0.05
_OUTCOMES = {
    StopReason.PREEMPTED: outcomes.SPOT_PREEMPTED,
    StopReason.RESERVATION_BEGINS: outcomes.RESERVED,
    StopReason.RESERVATION_ENDS: outcomes.RESERVATION_ENDED,
}


@contextmanager
def running(platform: Platform) -> Iterator[None]:
    lease = Lease("scheduler", _LEADER_TERM_SECONDS)

    explains_at = 0.0

    def step() -> float | None:
        """Every submit and every end asks for a pass. A rest lets one pass serve many."""
        nonlocal explains_at
        leads = False
        try:
            leads = lease.lead(platform)
        finally:
            metrics.IS_LEADER.set(leads)
        began = time.monotonic()
        made = _make_plan(platform) if leads else None
        planning_seconds = time.monotonic() - began
        left = _carry_out(platform, *made) if made else None
        planned = time.monotonic()
        if left and planned >= explains_at:
            _tend_waiting(platform, *left)
            left, explains_at = (
                None,
                planned + min((time.monotonic() - planned) / _EXPLAINING_SHARE, 5),
            )
        rest_seconds = began + planning_seconds / _PLANNING_SHARE - planned
        time.sleep(min(max(0, rest_seconds), 1))
        return max(0, explains_at - time.monotonic()) if left else None

    try:
        with running_loop(platform, bus.SCHEDULER, step, period_seconds=1):
            yield
    finally:
        with suppress_and_log("scheduler"), platform.write() as tx:
            lease.release(tx)


def schedule(platform: Platform) -> None:
    """One whole pass."""
    made = _make_plan(platform)
    if made and _carry_out(platform, *made):
        _tend_waiting(platform, *made)


def _make_plan(platform: Platform) -> tuple[snapshot_reader.Loaded, Plan] | None:
    with platform.read() as tx:
        if not (job_reader.has_work(tx) or calendar.live(tx)):
            return None
        seen = snapshot_reader.take(tx)
    is_short = any(found.missing for found in seen.snapshot.reservations)
    if is_short and capacity.replace_lost_nodes(platform):
        with platform.read() as tx:
            seen = snapshot_reader.take(tx)
    return seen, plan(seen.snapshot)


def _carry_out(
    platform: Platform, seen: snapshot_reader.Loaded, decided: Plan
) -> tuple[snapshot_reader.Loaded, Plan] | None:
    """Return what it was given, if any job is left waiting."""
    placing.apply(platform, seen.snapshot, decided.places[:_MOST_PLACES])
    if len(decided.places) > _MOST_PLACES:
        platform.bus.publish([bus.SCHEDULER])
    for job_id, cause in decided.stops.items():
        with suppress_and_log("scheduler", job_id=job_id), platform.write() as tx:
            attempt = attempts.lock(tx, seen.attempt_ids[job_id])
            if attempt.reason_code is None and attempt.ended_at is None:
                attempts.stop(tx, attempt, _OUTCOMES[cause])
            tx.wake(bus.SCHEDULER)
    return (seen, decided) if decided.waits else None


def _tend_waiting(platform: Platform, seen: snapshot_reader.Loaded, decided: Plan) -> None:
    _fail_stranded(platform, seen.snapshot)
    _explain(platform, seen, decided)


def _fail_stranded(platform: Platform, snapshot: Snapshot) -> None:
    live_ids = {None, *(found.id for found in snapshot.reservations)}
    for job in [job for job in snapshot.queue if job.reservation_id not in live_ids][:_MOST_PLACES]:
        with suppress_and_log("scheduler", job_id=job.job_id), platform.write() as tx:
            queue.fail_without_reservation(tx, job.org_id, job.job_id)


def _explain(platform: Platform, seen: snapshot_reader.Loaded, decided: Plan) -> None:
    places: dict[str, queue.Places] = defaultdict(dict)
    changed = []
    foreseen = forecast(seen.snapshot, decided)
    for (job, why), (position, start_s) in zip(decided.waits, foreseen, strict=True):
        places[job.org_id][job.job_id] = [position, _whole_seconds(start_s, seen.snapshot.now_s)]
        standing = queue.WaitStatus(*_reason(why, job.shape), decided.promised.get(job.job_id))
        if standing != seen.standings[job.job_id]:
            changed.append((job, standing))
    standings: dict[str, dict[str, queue.WaitStatus]] = defaultdict(dict)
    for job, standing in changed[:_MOST_EXPLANATIONS]:
        standings[job.org_id][job.job_id] = standing
    with platform.read() as tx:
        told = queue.places_by_org(tx, places)
    for org_id in places:
        if org_id in standings or places[org_id] != told.get(org_id):
            with suppress_and_log("scheduler", org_id=org_id), platform.write() as tx:
                queue.explain(tx, org_id, standings[org_id], places[org_id])
                if len(changed) > _MOST_EXPLANATIONS:
                    tx.wake(bus.SCHEDULER)


def _whole_seconds(start_s: float, now_s: float) -> int | None:
    """None past a century, which limits of a year can add up to and no date should show."""
    return math.ceil(start_s) if start_s < now_s + 100 * 365 * 86400 else None


@lru_cache(maxsize=4096)
def _reason(why: WaitReason, shape: Shape) -> tuple[str, str]:
    code, message = why.value
    if shape.mount_id is not None and why in (
        WaitReason.CAPACITY,
        WaitReason.SET_ASIDE,
        WaitReason.TOPOLOGY,
    ):
        message += " It runs only on nodes with the shared folder that holds its checkpoints."
        message += " To start afresh elsewhere, cancel it and submit it again."
    return code, message.format(shape=shape, level=LEVEL_NAMES[shape.topology])
