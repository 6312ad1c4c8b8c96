"""The leader: plans on a snapshot, has it carried out, and tells each waiting job why."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from gardu.messages import Message, sentences
from gardu_server.core import bus, metrics
from gardu_server.core.leases import Lease
from gardu_server.core.loop import running_loop, suppress_and_log
from gardu_server.core.platform import Platform
from gardu_server.fleet.topology import Shape
from gardu_server.jobs import attempts, outcomes, states
from gardu_server.jobs.ending import stopping
from gardu_server.jobs.scheduling import booking, calendar, placing, queue, snapshot_reader
from gardu_server.jobs.scheduling.policy.decisions import Plan, StopReason, WaitReason
from gardu_server.jobs.scheduling.policy.forecast import forecast
from gardu_server.jobs.scheduling.policy.plan import plan
from gardu_server.jobs.scheduling.policy.snapshot import Snapshot

_LEADER_TERM_SECONDS = 5
# More is left to a pass that follows at once, on a fresh snapshot and a renewed lease.
_MOST_PLACES = 100
_MOST_EXPLANATIONS = 1000
# Placing ten jobs together costs little more than placing one, so a busy leader lets them gather.
_REST_PER_SECOND_OF_WORK, _LONGEST_REST_SECONDS = 3, 1
_EXPLAINING_SHARE = 0.05  # The most of the leader's time that it may take.
_FURTHEST_ESTIMATE_S = 100 * 365 * 86400  # Limits of a year can add up to more than a date holds.
_FOR_A_PLACE = WaitReason.CAPACITY, WaitReason.SET_ASIDE, WaitReason.RESOURCES, WaitReason.TOPOLOGY
_OUTCOMES = {
    StopReason.PREEMPTED: outcomes.SPOT_PREEMPTED,
    StopReason.RESERVATION_BEGINS: outcomes.RESERVED,
    StopReason.RESERVATION_ENDS: outcomes.RESERVATION_ENDED,
}
_GIVING_WAY = {
    StopReason.GIVES_WAY: outcomes.GAVE_WAY,
    StopReason.GIVES_WAY_TO_OWN: outcomes.GAVE_WAY_TO_OWN,
}


@contextmanager
def running(platform: Platform) -> Iterator[None]:
    lease = Lease("scheduler", _LEADER_TERM_SECONDS)
    next_explanation_at = 0.0

    def step() -> float | None:
        """Every submit and every end asks for a pass. A rest lets one pass serve many."""
        nonlocal next_explanation_at
        leads = False
        try:
            leads = lease.lead(platform)
        finally:
            metrics.IS_LEADER.set(leads)
        began_at = time.monotonic()
        planned = _make_plan(platform) if leads else None
        must_explain = planned is not None and _carry_out(platform, *planned)
        applied_at = time.monotonic()
        if planned and must_explain and applied_at >= next_explanation_at:
            _explain(platform, *planned)
            must_explain = False
            pause_seconds = (time.monotonic() - applied_at) / _EXPLAINING_SHARE
            next_explanation_at = applied_at + min(pause_seconds, 5)
        time.sleep(min((applied_at - began_at) * _REST_PER_SECOND_OF_WORK, _LONGEST_REST_SECONDS))
        return max(0, next_explanation_at - time.monotonic()) if must_explain else None

    try:
        with running_loop(platform, bus.SCHEDULER, step, period_seconds=1):
            yield
    finally:
        with suppress_and_log("scheduler"), platform.write() as tx:
            lease.release(tx)


def schedule(platform: Platform) -> None:
    """One whole pass."""
    planned = _make_plan(platform)
    if planned and _carry_out(platform, *planned):
        _explain(platform, *planned)


def _make_plan(platform: Platform) -> tuple[snapshot_reader.Loaded, Plan] | None:
    with platform.read() as tx:
        if not (snapshot_reader.has_work(tx) or calendar.live(tx)):
            return None
        loaded = snapshot_reader.take(tx)
    is_short = any(found.missing for found in loaded.snapshot.reservations)
    if is_short and booking.replace_lost_nodes(platform):
        with platform.read() as tx:
            loaded = snapshot_reader.take(tx)
    return loaded, plan(loaded.snapshot)


def _carry_out(platform: Platform, loaded: snapshot_reader.Loaded, decided: Plan) -> bool:
    """Return whether any job is left waiting."""
    placing.apply(platform, loaded.snapshot, decided.places[:_MOST_PLACES])
    if len(decided.places) > _MOST_PLACES:
        platform.bus.publish([bus.SCHEDULER])
    for job_id, cause in decided.stops.items():
        with suppress_and_log("scheduler", job_id=job_id), platform.write() as tx:
            attempt = attempts.lock(tx, loaded.attempt_ids[job_id])
            if cause in _GIVING_WAY:  # The plan names it until it has gone.
                stopping.give_way(tx, attempt, _GIVING_WAY[cause])
                continue
            if attempt.stop_grace_seconds is None and attempt.ended_at is None:
                stopping.stop(tx, attempt, _OUTCOMES[cause])
            tx.wake(bus.SCHEDULER)
    return bool(decided.waits)


def _fail_stranded(platform: Platform, snapshot: Snapshot) -> None:
    """Fail the jobs whose reservation has ended."""
    live_ids = {None, *(found.id for found in snapshot.reservations)}
    stranded = [job for job in snapshot.queue if job.reservation_id not in live_ids]
    ended = outcomes.RESERVATION_ENDED
    for job in stranded[:_MOST_PLACES]:
        with suppress_and_log("scheduler", job_id=job.job_id), platform.write() as tx:
            for row in queue.lock_waiting(tx, job.org_id, [job.job_id]).values():
                states.move(tx, row, "failed", ended.code, ended.message, is_reason=True)


def _explain(platform: Platform, loaded: snapshot_reader.Loaded, decided: Plan) -> None:
    _fail_stranded(platform, loaded.snapshot)
    places: dict[str, queue.Places] = defaultdict(dict)
    statuses: dict[str, dict[str, queue.WaitStatus]] = defaultdict(dict)
    changed = 0
    forecasts = forecast(loaded.snapshot, decided)
    for (job, reason), (position, start_s) in zip(decided.waits, forecasts, strict=True):
        is_near = start_s < loaded.snapshot.now_s + _FURTHEST_ESTIMATE_S
        places[job.org_id][job.job_id] = [position, math.ceil(start_s) if is_near else None]
        status = queue.WaitStatus(*_describe(reason, job.shape), decided.promised.get(job.job_id))
        if status != loaded.statuses[job.job_id]:
            changed += 1
            if changed <= _MOST_EXPLANATIONS:
                statuses[job.org_id][job.job_id] = status
    with platform.read() as tx:
        stored = queue.places_by_org(tx, places)
    for org_id in places:
        if org_id in statuses or places[org_id] != stored.get(org_id):
            with suppress_and_log("scheduler", org_id=org_id), platform.write() as tx:
                queue.explain(tx, org_id, statuses[org_id], places[org_id])
                if changed > _MOST_EXPLANATIONS:
                    tx.wake(bus.SCHEDULER)


@lru_cache(maxsize=4096)
def _describe(reason: WaitReason, shape: Shape) -> tuple[str, Message]:
    """Cached, since a long queue has few different reasons. None names another organisation."""
    code, name = reason.value
    if reason is WaitReason.TOPOLOGY:
        name += f"_{shape.topology}"
    message = Message(f"jobs.wait_{name}", shape=str(shape))
    if reason in (*_FOR_A_PLACE, WaitReason.SPARE) and (needs := _needs_of(shape)):
        message = sentences(message, *needs)
    return code, message


def _needs_of(shape: Shape) -> list[Message]:
    """What it wants of a node besides GPUs."""
    needs = []
    if shape.mount_id is not None:
        needs.append(Message("jobs.bound_to_mount"))
    if shape.millicpus and shape.gpus:
        needs.append(Message("jobs.asks_cpus", cpus=shape.millicpus / 1000))
    if shape.memory_mib:
        needs.append(Message("jobs.asks_memory", size=shape.memory_mib * 2**20))
    if shape.needs_network:
        needs.append(Message("jobs.needs_network"))
    return needs
