"""One pass of the scheduler."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from gardu_server.scheduling.policy.board import Span
from gardu_server.scheduling.policy.budgets import Budgets
from gardu_server.scheduling.policy.order import in_order
from gardu_server.scheduling.policy.rounds import PreemptingRound, Round
from gardu_server.scheduling.policy.snapshot import (
    Cause,
    Plan,
    Request,
    Reservation,
    Snapshot,
    Why,
)

# A spot job may use GPUs that are spoken for, since it gives way, unless they are needed sooner.
_SHORTEST_SPOT_RUN_S = 600


def plan(snapshot: Snapshot) -> Plan:
    """Give each waiting job its whole gang or the reason that it waits."""
    result = Plan(stops=dict(_reservation_stops(snapshot)))
    budgets = Budgets(snapshot)
    begun = [found for found in snapshot.reservations if found.start_s <= snapshot.now_s]
    ready, held = _sort_out(snapshot, budgets, begun)
    queue = in_order(snapshot, ready)
    whys = _fill_reservations(snapshot, result, budgets, begun, queue) if begun else {}

    spans = [Span(found.start_s, found.end_s, found.seats) for found in snapshot.reservations]
    turn: Round
    if any(run.is_spot for run in snapshot.running):
        turn = PreemptingRound(snapshot, result, budgets, spans)
    else:
        turn = Round(snapshot, result, budgets, snapshot.free, snapshot.running, spans)
    is_spot_turn = False
    for job in queue:
        if job.is_spot and not is_spot_turn:
            near = [s for s in turn.spans if s.start_s < snapshot.now_s + _SHORTEST_SPOT_RUN_S]
            turn, is_spot_turn = (
                Round(snapshot, result, budgets, turn.free, turn.running, near),
                True,
            )
        if why := whys[job.job_id] if job.job_id in whys else turn.offer(job):
            result.waits.append((job, why))
    result.waits += held
    return result


def _sort_out(
    snapshot: Snapshot, budgets: Budgets, begun: Iterable[Reservation]
) -> tuple[list[Request], list[tuple[Request, Why]]]:
    """The jobs that compete for GPUs, and those that could not use any, which block nobody."""
    prepaid_orgs = {found.org_id for found in begun}
    begun_ids = {None, *(found.id for found in begun)}
    budgets.orgs_to_check |= prepaid_orgs
    now_s, ready, held = snapshot.now_s, [], []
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
    snapshot: Snapshot,
    result: Plan,
    budgets: Budgets,
    begun: Iterable[Reservation],
    queue: Iterable[Request],
) -> dict[str, Why | None]:
    """Each reservation is a small fleet of its own. Return the jobs that look no further."""
    jobs_by_org, runs_by_reservation = defaultdict(list), defaultdict(list)
    for job in queue:
        jobs_by_org[job.org_id].append(job)
    for run in snapshot.running:
        runs_by_reservation[run.reservation_id].append(run)
    whys: dict[str, Why | None] = {}
    for found in begun:
        mine = dict(found.seats)
        free = {host: snapshot.free[host] & gpus for host, gpus in found.seats}
        running = [
            run._replace(seats=tuple((h, gpus & mine[h]) for h, gpus in run.seats if h in mine))
            for run in runs_by_reservation[found.id]
        ]
        turn = Round(snapshot, result, budgets, free, running, reservation_id=found.id)
        for job in jobs_by_org[found.org_id]:
            if job.job_id in whys or job.reservation_id not in (None, found.id):
                continue
            has_time = snapshot.now_s + job.grace_s < found.end_s
            why = turn.offer(job) if has_time else Why.RESERVATION
            if why is None or job.reservation_id:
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
                    if gpus & used and now_s + run.grace_s >= found.start_s < run.ends_by_s:
                        cause = Cause.PREEMPTED if run.is_spot else Cause.RESERVATION_BEGINS
                        yield run.job_id, cause
