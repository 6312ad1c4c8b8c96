"""One pass of the scheduler."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from gardu_server.jobs.scheduling.policy.board import Span
from gardu_server.jobs.scheduling.policy.budgets import Budgets
from gardu_server.jobs.scheduling.policy.clearing import PreemptingRound
from gardu_server.jobs.scheduling.policy.order import in_order
from gardu_server.jobs.scheduling.policy.rounds import FURTHEST_PROMISE_S, Ground, Pass, Round
from gardu_server.jobs.scheduling.policy.snapshot import (
    Cause,
    Plan,
    Request,
    Reservation,
    Snapshot,
    Why,
)

# A spot job may use GPUs that are spoken for, since it gives way, unless they are needed sooner.
_SHORTEST_SPOT_RUN_S = 600
_START_UP_S = 60  # A job that must end before a reservation is allowed this long to start.


def plan(snapshot: Snapshot) -> Plan:
    """Give each waiting job its whole gang or the reason that it waits."""
    result, budgets = Plan(stops=dict(_reservation_stops(snapshot))), Budgets(snapshot)
    begun = [found for found in snapshot.reservations if found.start_s <= snapshot.now_s]
    ready, held = _sort_out(snapshot, budgets, begun)
    queue = in_order(snapshot, ready)
    whole = Pass(snapshot, result, budgets)
    whys = _fill_reservations(whole, begun, queue) if begun else {}
    spans = [Span(r.start_s - _START_UP_S, r.end_s, r.seats) for r in snapshot.reservations]
    outside = [job for job in queue if job.job_id not in whys] if whys else queue
    answers = _deal(whole, Ground(snapshot.free, snapshot.running, spans), outside)
    for job in queue:
        if why := whys[job.job_id] if job.job_id in whys else next(answers):
            result.waits.append((job, why))
    result.waits += held
    return result


def _deal(whole: Pass, ground: Ground, queue: Sequence[Request]) -> Iterator[Why | None]:
    """An answer for each job: the on-demand ones in one round, and the spot ones in the next."""
    # Waiting spot jobs count too, or one that has just made room would be put straight back.
    graces_s = [job.grace_s for job in queue if job.is_spot]
    graces_s += [run.grace_s for run in ground.running if run.is_spot]
    turn = PreemptingRound(whole, ground, max(graces_s)) if graces_s else Round(whole, ground)
    if ground.inside is None:
        _keep_replacements(whole.snapshot, turn)
    is_spots_turn = False
    for job in queue:
        if job.is_spot and not is_spots_turn:
            soon_s = whole.snapshot.now_s + _SHORTEST_SPOT_RUN_S
            near = [span for span in turn.spans if span.start_s < soon_s]
            turn = Round(whole, Ground(turn.free, turn.running, near, ground.inside))
            is_spots_turn = True
        yield turn.offer(job)


def _keep_replacements(snapshot: Snapshot, turn: Round) -> None:
    """On a busy fleet, no node would ever come free for a reservation that has lost one."""
    now_s, fleet = snapshot.now_s, snapshot.fleet
    for found in snapshot.reservations:
        if found.missing and found.start_s < now_s + FURTHEST_PROMISE_S:
            area = fleet.area(found.missing) & fleet.beside(host for host, _ in found.seats)
            turn.keep(
                Request(found.id, "", found.missing, now_s, found.end_s - now_s), area, found.end_s
            )


def _sort_out(
    snapshot: Snapshot, budgets: Budgets, begun: Iterable[Reservation]
) -> tuple[list[Request], list[tuple[Request, Why]]]:
    """The jobs that compete for GPUs, and those that could not use any, which block nobody."""
    prepaid_orgs = {found.org_id for found in begun}
    begun_ids = {None, *(found.id for found in begun)}
    budgets.orgs_to_check |= prepaid_orgs
    now_s, room, ready, held = snapshot.now_s, dict(snapshot.sweep_room), [], []
    for job in snapshot.queue:
        why: Why | None
        if job.after:
            why = Why.DEPENDENCY
        elif job.not_before_s > now_s:
            why = Why.BACKOFF
        elif job.reservation_id not in begun_ids:
            why = Why.RESERVATION
        else:
            why = budgets.obstacle(job, job.org_id in prepaid_orgs)
        if why is None and job.sweep_id in room:
            room[job.sweep_id] -= 1
            why = Why.SWEEP if room[job.sweep_id] < 0 else None
        if why is None:
            ready.append(job)
        elif why is Why.MAX_GPUS and _is_owed_its_quota(snapshot, job):
            ready.append(job)
            budgets.orgs_to_check.add(job.org_id)
        else:
            held.append((job, why))
    return ready, held


def _is_owed_its_quota(snapshot: Snapshot, job: Request) -> bool:
    """Whether its organisation's smaller jobs have kept it from the quota for too long."""
    is_aged = job.waiting_since_s <= snapshot.now_s - snapshot.ageing_s
    return is_aged and job.shape.gpus <= snapshot.allowances[job.org_id].max_gpus


def _fill_reservations(
    whole: Pass, begun: Iterable[Reservation], queue: Iterable[Request]
) -> dict[str, Why | None]:
    """Each reservation is a small fleet of its own. Return the jobs that look no further."""
    snapshot = whole.snapshot
    jobs_by_org, runs_by_reservation = defaultdict(list), defaultdict(list)
    for job in queue:
        jobs_by_org[job.org_id].append(job)
    for run in snapshot.running:
        runs_by_reservation[run.reservation_id].append(run)
    whys: dict[str, Why | None] = {}
    for found in begun:
        mine, left_s = dict(found.seats), found.end_s - snapshot.now_s
        free = {host: snapshot.free[host] & gpus for host, gpus in found.seats}
        running = [
            run._replace(seats=tuple((h, gpus & mine[h]) for h, gpus in run.seats if h in mine))
            for run in runs_by_reservation[found.id]
        ]
        jobs = []
        for job in jobs_by_org[found.org_id]:
            if job.job_id not in whys and job.reservation_id in (None, found.id):
                if job.grace_s < left_s:
                    limit_s = min(job.prepaid_limit_s or job.limit_s, left_s)
                    jobs.append(job._replace(limit_s=limit_s))
                elif job.reservation_id:
                    whys[job.job_id] = Why.RESERVATION
        for job, why in zip(
            jobs, _deal(whole, Ground(free, running, (), found), jobs), strict=True
        ):
            if job.reservation_id and found.missing and why is Why.CAPACITY:
                whys[job.job_id] = Why.RESERVATION_SHORT
            elif job.reservation_id or why in (None, Why.MAKING_ROOM):
                whys[job.job_id] = why
    return whys


def _reservation_stops(snapshot: Snapshot) -> Iterator[tuple[str, Cause]]:
    """Stop jobs a grace period ahead, so that GPUs change hands on time."""
    now_s = snapshot.now_s
    ends_s = {found.id: found.end_s for found in snapshot.reservations}
    on_host = defaultdict(list)
    for found in snapshot.reservations:
        for host, gpus in found.seats:
            on_host[host].append((found, gpus))
    for run in snapshot.running:
        if run.reservation_id:
            if not run.is_stopping and now_s + run.grace_s >= ends_s.get(run.reservation_id, now_s):
                yield run.job_id, Cause.RESERVATION_ENDS
        elif on_host and not run.is_stopping:
            for host, used in run.seats:
                for found, gpus in on_host.get(host, ()):
                    if not gpus & used or run.ends_by_s <= found.start_s:
                        continue
                    if not run.is_spot:
                        # It started too slowly to end in time: better now, with nothing done.
                        yield run.job_id, Cause.RESERVATION_BEGINS
                    elif now_s + run.grace_s >= found.start_s:
                        yield run.job_id, Cause.PREEMPTED
