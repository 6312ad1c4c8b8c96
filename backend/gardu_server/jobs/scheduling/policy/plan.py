"""One pass of the scheduler."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from gardu_server.fleet.topology import Shape
from gardu_server.jobs.scheduling.policy import no_gpu
from gardu_server.jobs.scheduling.policy.allowances import Allowances
from gardu_server.jobs.scheduling.policy.backfill import Backfill, Partition, PassState
from gardu_server.jobs.scheduling.policy.decisions import Plan, StopReason, WaitReason
from gardu_server.jobs.scheduling.policy.neighbours import (
    Earmark,
    Neighbours,
    Occupant,
    must_leave,
    without,
)
from gardu_server.jobs.scheduling.policy.order import in_order
from gardu_server.jobs.scheduling.policy.preemption import PreemptingBackfill
from gardu_server.jobs.scheduling.policy.snapshot import (
    UNKNOWN,
    Request,
    Reservation,
    Running,
    Snapshot,
)

# A spot job may use earmarked GPUs, since it gives way, unless they are needed sooner.
_SHORTEST_SPOT_RUN_S = 600
_START_UP_S = 60  # A job that must end before a reservation is allowed this long to start.
_Answer = WaitReason | None  # None is a job that has been placed.


def plan(snapshot: Snapshot) -> Plan:
    """Give each waiting job its whole gang or the reason that it waits."""
    allowances = Allowances(snapshot)
    queue = [job for job in snapshot.queue if not job.shape.gpus_per_node]
    running = [run for run in snapshot.running if not run.gpus]
    if not (queue or running):
        return _plan_gpus(snapshot, allowances)
    # GPUs are given out as if the jobs with none did not exist, so those cannot hold any job up.
    with_gpus = replace(
        snapshot,
        queue=[job for job in snapshot.queue if job.shape.gpus_per_node],
        running=[run for run in snapshot.running if run.gpus],
    )
    ready, held = _ready_and_held(replace(snapshot, queue=queue), allowances, ())
    result = _plan_gpus(with_gpus, allowances)
    no_gpu.add_to_plan(with_gpus, result, allowances, running, ready)
    result.waits += held
    return result


def _plan_gpus(snapshot: Snapshot, allowances: Allowances) -> Plan:
    counts_resources = any(job.shape.has_asks for job in snapshot.queue) or any(
        run.millicpus or run.memory_mib for run in snapshot.running
    )
    stops = dict(_stops_beside_reservations(snapshot, counts_resources))
    stops |= _reservation_stops(snapshot)
    result = Plan(stops=stops)
    begun = [found for found in snapshot.reservations if found.start_s <= snapshot.now_s]
    ready, held = _ready_and_held(snapshot, allowances, begun)
    queue = in_order(snapshot, ready)
    state = PassState(snapshot, result, allowances, counts_resources)
    reasons = _fill_reservations(state, begun, queue) if begun else {}
    earmarks = [_earmark_of(found) for found in snapshot.reservations]
    outside = [job for job in queue if job.job_id not in reasons] if reasons else queue
    outsiders = [*snapshot.strays, *_placed(state)]
    whole = Partition(snapshot.free, snapshot.running, earmarks, None, outsiders)
    answers = _assign(state, whole, outside)
    for job in queue:
        reason = reasons[job.job_id] if job.job_id in reasons else next(answers)
        if reason:
            result.waits.append((job, reason))
    result.waits += held
    return result


def _earmark_of(found: Reservation) -> Earmark:
    return Earmark(found.start_s - _START_UP_S, found.end_s, found.allocation, found.org_id)


def _placed(state: PassState) -> list[Running]:
    now_s = state.snapshot.now_s
    return [job.started(now_s, gpus, inside) for job, gpus, inside in state.plan.places]


def _assign(state: PassState, partition: Partition, queue: list[Request]) -> Iterator[_Answer]:
    """An answer for each job: the on-demand ones in one round, and the spot ones in the next."""
    # Waiting spot jobs count too, or one that has just made room would be put straight back.
    graces_s = [job.grace_s for job in queue if job.is_spot]
    graces_s += [run.grace_s for run in partition.running if run.is_spot]
    if graces_s:
        backfill: Backfill = PreemptingBackfill(state, partition, max(graces_s))
    else:
        backfill = Backfill(state, partition)
    if partition.inside is None:
        backfill.earmark_replacements()
    is_spot_round = False
    for job in queue:
        if job.is_spot and not is_spot_round:
            soon_s = state.snapshot.now_s + _SHORTEST_SPOT_RUN_S
            near = [earmark for earmark in backfill.earmarks if earmark.start_s < soon_s]
            left = partition._replace(free=backfill.free, running=backfill.running, earmarks=near)
            backfill, is_spot_round = Backfill(state, left), True
        yield backfill.offer(job)


def _ready_and_held(
    snapshot: Snapshot, allowances: Allowances, begun: Iterable[Reservation]
) -> tuple[list[Request], list[tuple[Request, WaitReason]]]:
    """The jobs that compete for GPUs, and those that could not use any, which block nobody."""
    prepaid_orgs = {found.org_id for found in begun}
    begun_ids = {None, *(found.id for found in begun)}
    allowances.orgs_to_check |= prepaid_orgs
    now_s, room, ready, held = snapshot.now_s, dict(snapshot.sweep_room), [], []
    for job in snapshot.queue:
        reason: _Answer
        if job.after:
            reason = WaitReason.DEPENDENCY
        elif job.not_before_s > now_s:
            reason = WaitReason.BACKOFF
        elif job.reservation_id not in begun_ids:
            reason = WaitReason.RESERVATION
        else:
            reason = allowances.obstacle(job, job.org_id in prepaid_orgs)
        if reason is None and job.sweep_id in room:
            room[job.sweep_id] -= 1
            reason = WaitReason.SWEEP if room[job.sweep_id] < 0 else None
        if reason is None:
            ready.append(job)
        elif reason is WaitReason.MAX_GPUS and _is_owed_its_quota(snapshot, job):
            ready.append(job)
            allowances.orgs_to_check.add(job.org_id)
        else:
            held.append((job, reason))
    return ready, held


def _is_owed_its_quota(snapshot: Snapshot, job: Request) -> bool:
    """Whether its organisation's smaller jobs have kept it from the quota for too long."""
    is_aged = job.waiting_since_s <= snapshot.now_s - snapshot.ageing_s
    return is_aged and job.shape.gpus <= snapshot.allowances[job.org_id].max_gpus


def _fill_reservations(
    state: PassState, begun: Iterable[Reservation], queue: Iterable[Request]
) -> dict[str, _Answer]:
    """Each reservation is a small fleet of its own. Other jobs go on to the whole fleet."""
    snapshot = state.snapshot
    jobs_by_org, runs_by_reservation = defaultdict(list), defaultdict(list)
    for job in queue:
        jobs_by_org[job.org_id].append(job)
    for run in snapshot.running:
        runs_by_reservation[run.reservation_id].append(run)
    reasons: dict[str, _Answer] = {}
    for found in begun:
        mine, left_s = dict(found.allocation), found.end_s - snapshot.now_s
        free = {host: snapshot.free[host] & gpus for host, gpus in found.allocation}
        running = []
        for run in runs_by_reservation[found.id]:
            inside = [(host, gpus & mine[host]) for host, gpus in run.allocation if host in mine]
            running.append(run._replace(allocation=tuple(inside), also_on=run.footprint))
        jobs = []
        for job in jobs_by_org[found.org_id]:
            if job.job_id not in reasons and job.reservation_id in (None, found.id):
                if job.grace_s < left_s:
                    limit_s = min(job.prepaid_limit_s or job.limit_s, left_s)
                    jobs.append(job._replace(limit_s=limit_s))
                elif job.reservation_id:
                    reasons[job.job_id] = WaitReason.RESERVATION
        answers = _assign(
            state, Partition(free, running, (), found, _outsiders(state, found)), jobs
        )
        for job, reason in zip(jobs, answers, strict=True):
            if job.reservation_id and found.missing and reason is WaitReason.CAPACITY:
                reasons[job.job_id] = WaitReason.RESERVATION_SHORT
            elif job.reservation_id or reason in (None, WaitReason.MAKING_ROOM):
                reasons[job.job_id] = reason
    return reasons


def _outsiders(state: PassState, found: Reservation) -> list[Occupant]:
    """The jobs outside it, and the rest of each host: a reservation has only its GPUs' share."""
    snapshot, fleet = state.snapshot, state.snapshot.fleet
    if not (state.counts_resources or fleet.for_one_org):
        return []
    rest = [(h, (1 << fleet.hosts[h].installed_gpus) - 1 & ~gpus) for h, gpus in found.allocation]
    runs = *snapshot.running, *snapshot.strays, *_placed(state)
    others = [run for run in runs if run.reservation_id != found.id]
    return [*others, Earmark(found.start_s, UNKNOWN, tuple(rest), found.org_id)]


def _stops_beside_reservations(
    snapshot: Snapshot, counts_resources: bool
) -> Iterator[tuple[str, StopReason]]:
    """Of jobs that are on none of a reservation's GPUs, and yet would keep its owner from them."""
    fleet, now_s = snapshot.fleet, snapshot.now_s
    if not snapshot.reservations:
        return
    occupants: list[Occupant] = list(snapshot.running)
    occupants += map(_earmark_of, snapshot.reservations)
    neighbours = Neighbours(fleet, occupants, counts_resources=counts_resources)

    def can_move(run: Running) -> bool:
        # An on-demand job only if it started too slowly to end in time, and has done nothing yet.
        is_new = now_s - run.started_s < _START_UP_S
        return not run.reservation_id and (run.is_spot or is_new)

    for found in snapshot.reservations:
        for host, gpus in found.allocation:
            shape = Shape(fleet.hosts[host].gpu_type, 1, gpus.bit_count())
            if not neighbours.in_doubt(shape) >> host & 1:
                continue
            beside = [one for one in neighbours.around(host) if _is_beside(one, found, host, gpus)]
            movable = [one for one in beside if isinstance(one, Running) and can_move(one)]
            movable.sort(key=lambda run: (not run.is_spot, -run.saved_s))
            staying = without(beside, {run.job_id for run in movable})
            for run in must_leave(fleet, found.org_id, shape, host, staying, movable):
                if not run.is_spot:
                    yield run.job_id, StopReason.RESERVATION_BEGINS
                elif now_s + run.grace_s >= found.start_s:
                    yield run.job_id, StopReason.PREEMPTED


def _is_beside(one: Occupant, found: Reservation, host: int, gpus: int) -> bool:
    """Whether it will be there in the reservation's window, on other GPUs than these."""
    if dict(one.allocation).get(host, 0) & gpus:
        return False
    if isinstance(one, Earmark):
        return one.start_s + _START_UP_S < found.end_s and found.start_s < one.end_s
    return not one.is_stopping and one.ends_by_s > found.start_s


def _reservation_stops(snapshot: Snapshot) -> Iterator[tuple[str, StopReason]]:
    """Stop jobs a grace period ahead, so that GPUs change hands on time."""
    now_s = snapshot.now_s
    ends_s = {found.id: found.end_s for found in snapshot.reservations}
    on_host = defaultdict(list)
    for found in snapshot.reservations:
        for host, gpus in found.allocation:
            on_host[host].append((found, gpus))
    for run in snapshot.running:
        if run.reservation_id:
            if not run.is_stopping and now_s + run.grace_s >= ends_s.get(run.reservation_id, now_s):
                yield run.job_id, StopReason.RESERVATION_ENDS
        elif on_host and not run.is_stopping:
            for host, used in run.allocation:
                for found, gpus in on_host.get(host, ()):
                    if not gpus & used or run.ends_by_s <= found.start_s:
                        continue
                    if not run.is_spot:
                        # It started too slowly to end in time: better now, with nothing done.
                        yield run.job_id, StopReason.RESERVATION_BEGINS
                    elif now_s + run.grace_s >= found.start_s:
                        yield run.job_id, StopReason.PREEMPTED
