"""Reads the scheduler's snapshot from the database."""

import math
from collections import Counter, defaultdict, namedtuple
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from operator import attrgetter
from typing import NamedTuple

from sqlalchemy import select

from gardu_server.billing import quotas, wallets
from gardu_server.billing.metering import meters, rules, spending, usage
from gardu_server.core.platform import Tx
from gardu_server.fleet import inventory, outbound
from gardu_server.fleet.topology import Fleet, Shape, mask_of, numbers_in, quota_millicpus
from gardu_server.jobs import dependencies
from gardu_server.jobs.launching import sharing
from gardu_server.jobs.models import JOB_PROJECT, Attempt, AttemptNode, Job, Sweep
from gardu_server.jobs.scheduling import calendar
from gardu_server.jobs.scheduling.policy.snapshot import (
    UNKNOWN,
    Allowance,
    Request,
    Reservation,
    Running,
    Snapshot,
)
from gardu_server.jobs.scheduling.queue import WaitStatus
from gardu_server.jobs.states import SWEEP_LIMIT

# Columns of `Job` in named tuples. For 10,000 jobs, objects would take longer than the plan
# itself, and a `Row` is ten times slower to read by name.
_Queued = namedtuple(
    "_Queued",
    "id org_id sweep_id reservation_id tier priority waiting_since not_before is_restarting "
    "suspect_node_ids volume_ids reason_code reason_message promise_rank gpu_type nodes "
    "gpus_per_node region topology is_exclusive needs_image mount_id price_idr_per_gpu_hour "
    "grace_seconds runtime_left_seconds cost_left_idr millicpus memory_mib cpu_idr_per_hour",
)
_Placed = namedtuple(
    "_Placed",
    "id org_id sweep_id tier gpu_type nodes gpus_per_node price_idr_per_gpu_hour grace_seconds "
    "runtime_left_seconds cost_left_idr millicpus memory_mib cpu_idr_per_hour is_exclusive",
)
_shape_of = attrgetter(*(name for name in Shape._fields if name != "needs_network"))
_terms_of = attrgetter(
    "price_idr_per_gpu_hour",
    "grace_seconds",
    "runtime_left_seconds",
    "cost_left_idr",
    "cpu_idr_per_hour",
)
_WAITING = select(*attrgetter(*_Queued._fields)(Job)).where(Job.state == "queued").order_by(Job.id)
_HOLDS_GPUS = Attempt.closed_at.is_(None) & Attempt.freed_at.is_(None)
_IS_STOPPING = Attempt.stop_grace_seconds.is_not(None) | Attempt.ended_at.is_not(None)
_RUNNING = (
    select(Attempt.id, Attempt.reservation_id, Attempt.started_at, _IS_STOPPING)
    .add_columns(*attrgetter(*_Placed._fields)(Job))
    .join(Attempt.job)
    .where(_HOLDS_GPUS)
    .order_by(Attempt.id)
)
_ALLOCATED = (
    select(AttemptNode.attempt_id, AttemptNode.node_id)
    .add_columns(AttemptNode.devices, AttemptNode.snapshot_ms)
    .join(Attempt)
    .where(_HOLDS_GPUS)
)
_ANYTHING = select(
    select(Job.id).filter_by(state="queued").exists()
    | select(Attempt.id).where(_HOLDS_GPUS, Attempt.reservation_id.is_not(None)).exists()
    | select(Attempt.id).join(Attempt.job).where(_HOLDS_GPUS, Job.gpus_per_node == 0).exists()
)


class _Needs(NamedTuple):
    limit_s: float
    prepaid_limit_s: float
    grace_s: int
    hold_idr: int
    least_gpu_seconds: int
    hold_gpu_seconds: int


class Loaded(NamedTuple):
    snapshot: Snapshot
    statuses: Mapping[str, WaitStatus]  # As stored, of each waiting job.
    attempt_ids: Mapping[str, str]  # Of each running job.


def has_work(tx: Tx) -> bool:
    """Whether a job waits, or may have to stop: inside a reservation, or with no GPU."""
    return bool(tx.rows(_ANYTHING).scalar())


def take(tx: Tx) -> Loaded:
    fleet, reservations = calendar.fleet_and_bookings(tx)
    queue, statuses = _waiting(tx, fleet)
    running, attempt_ids = running_jobs(tx, fleet, reservations)
    free, in_use = dict(fleet.all_gpus), Counter[str]()
    millicpus_in_use = Counter[str]()
    for run in running:
        in_use[run.org_id] += run.gpus
        millicpus_in_use[run.org_id] += run.quota_millicpus
        for host, gpus in run.allocation:
            free[host] &= ~gpus
    snapshot = Snapshot(
        now_s=tx.now.timestamp(),
        fleet=fleet,
        free=free,
        queue=against_shares(tx, against_budgets(tx, queue)),
        allowances=allowances(
            tx, {job.org_id: in_use[job.org_id] for job in queue}, millicpus_in_use
        ),
        running=running,
        recent_gpus=usage.recent_gpus_by_account(tx) if len(queue) > 1 else {},
        reservations=reservations,
        sweep_room=sweep_room(tx, queue),
        ageing_s=tx.settings.ageing_seconds,
        strays=_strays(tx, fleet),
    )
    return Loaded(snapshot, statuses, attempt_ids)


def _strays(tx: Tx, fleet: Fleet) -> list[Running]:
    now_s, found = tx.now.timestamp(), []
    given_up = sharing.strays(tx, fleet.host_beside.keys() - fleet.number_of.keys())
    for stray in (*given_up, *sharing.deliverers(tx, fleet.host_beside)):
        run = Running(stray.attempt_id, stray.org_id, "", 0, (), now_s, stray.until.timestamp())
        found.append(run._replace(also_on=((fleet.host_beside[stray.node_id], 0),)))
    return found


def against_budgets(tx: Tx, queue: Sequence[Request]) -> list[Request]:
    """Mark the jobs whose hold is more than a budget with a hard stop has left."""
    room_idr: dict[str, float] = {}
    for org_id in spending.with_hard_stops(tx, {job.org_id for job in queue}):
        left_idr = meters.budgets_left_idr(tx, org_id, spending.of_org(tx, org_id))
        spenders = _spenders(tx, org_id)
        by_spender = {}
        for spender in set(spenders.values()):
            covering_idr = [idr for budget, idr in left_idr.items() if budget.covers(*spender)]
            by_spender[spender] = min(covering_idr, default=math.inf)
        room_idr |= {job_id: by_spender[spender] for job_id, spender in spenders.items()}
    over = {job.job_id for job in queue if job.hold_idr > room_idr.get(job.job_id, math.inf)}
    return [job._replace(is_over_budget=True) if job.job_id in over else job for job in queue]


def against_shares(tx: Tx, queue: Sequence[Request]) -> list[Request]:
    """Mark the jobs that the quota of their GPU type or their project has no room for."""
    over = set()
    for org_id, limits in quotas.shares_by_org(tx, {job.org_id for job in queue}).items():
        in_use, spenders = meters.gpus_by_share(tx, org_id), _spenders(tx, org_id)
        for job in queue:
            if job.shape.gpus and job.job_id in spenders:
                project, _ = spenders[job.job_id]
                for share in quotas.shares_of_job(job.shape.gpu_type, project):
                    if in_use[share] + job.shape.gpus > limits.get(share, math.inf):
                        over.add(job.job_id)
    return [job._replace(is_over_share=True) if job.job_id in over else job for job in queue]


def allowances(
    tx: Tx, gpus_in_use_by_org: Mapping[str, int], millicpus_in_use_by_org: Mapping[str, int]
) -> dict[str, Allowance]:
    funds = wallets.funds_by_org(tx, gpus_in_use_by_org)
    found = {}
    for org_id, limits in quotas.limits_by_org(tx, gpus_in_use_by_org).items():
        max_gpus = math.inf if limits.max_gpus is None else limits.max_gpus
        left_seconds = meters.quota_left_gpu_seconds(tx, org_id, limits)
        found[org_id] = Allowance(
            available_idr=funds[org_id].available_idr,
            gpus=max_gpus - gpus_in_use_by_org[org_id],
            gpu_seconds=math.inf if left_seconds is None else left_seconds,
            max_gpus=max_gpus,
            is_suspended=bool(funds[org_id].suspension),
            millicpus=1000 * limits.cpus_allowed(tx) - millicpus_in_use_by_org.get(org_id, 0),
        )
    return found


def _waiting(tx: Tx, fleet: Fleet) -> tuple[list[Request], dict[str, WaitStatus]]:
    """Oldest first, and the stored status of each."""
    after = dependencies.unfinished_by_job(tx)
    blocked_ids = outbound.orgs_with_outbound_off(tx)
    holders = cache(lambda: inventory.hosts_by_cached_volume(tx, fleet))

    @cache
    def with_data(volume_ids: str) -> int:
        """The hosts that have cached the most of the job's volumes."""
        masks = [holders().get(id_, 0) for id_ in volume_ids.split()]
        counts = Counter(host for mask in masks for host in numbers_in(mask))
        most = max(counts.values(), default=0)
        return mask_of(host for host, count in counts.items() if count == most)

    now_s, requests, statuses = tx.now.timestamp(), [], {}
    for row in map(_Queued._make, tx.rows(_WAITING).all()):
        needs = _needs(row.nodes * row.gpus_per_node, _terms_of(row), tx.settings.hold_seconds)
        suspects = [fleet.number_of[id_] for id_ in row.suspect_node_ids if id_ in fleet.number_of]
        statuses[row.id] = WaitStatus(row.reason_code, row.reason_message, row.promise_rank)
        since_s = now_s if row.reason_code == SWEEP_LIMIT else row.waiting_since.timestamp()
        requests.append(
            Request(
                job_id=row.id,
                org_id=row.org_id,
                shape=Shape._make((*_shape_of(row), row.org_id in blocked_ids)),
                waiting_since_s=since_s,
                limit_s=needs.limit_s,
                prepaid_limit_s=needs.prepaid_limit_s,
                grace_s=needs.grace_s,
                priority=row.priority,
                is_spot=row.tier == "spot",
                hold_idr=needs.hold_idr,
                least_gpu_seconds=needs.least_gpu_seconds,
                hold_gpu_seconds=needs.hold_gpu_seconds,
                not_before_s=row.not_before.timestamp() if row.not_before else -math.inf,
                is_restarting=row.is_restarting,
                promise_rank=row.promise_rank,
                suspect_hosts=mask_of(suspects),
                hosts_with_data=with_data(row.volume_ids),
                after=after.get(row.id, ()),
                sweep_id=row.sweep_id,
                reservation_id=row.reservation_id,
            )
        )
    return requests, statuses


def running_jobs(
    tx: Tx, fleet: Fleet, reservations: Iterable[Reservation]
) -> tuple[list[Running], dict[str, str]]:
    """Every attempt that holds GPUs, and their ids by job."""
    now_s = tx.now.timestamp()
    reservation_ends_s = {found.id: found.end_s for found in reservations}
    allocations, also_on, saved_ms = defaultdict(list), defaultdict(list), Counter[str]()
    for attempt_id, node_id, devices, snapshot_ms in tx.rows(_ALLOCATED).all():
        if located := fleet.locate(node_id, devices):
            allocations[attempt_id].append(located)
            if located[1].bit_count() < len(devices):
                also_on[attempt_id].append((located[0], mask_of(devices)))
        elif node_id in fleet.host_beside:
            also_on[attempt_id].append((fleet.host_beside[node_id], 0))
        if snapshot_ms:
            saved_ms[attempt_id] = max(saved_ms[attempt_id], snapshot_ms)
    runs, attempt_ids = [], {}
    for attempt_id, inside_id, started_at, is_stopping, *columns in tx.rows(_RUNNING).all():
        row = _Placed._make(columns)
        gpus = row.nodes * row.gpus_per_node
        needs = _needs(gpus, _terms_of(row), tx.settings.hold_seconds)
        started_s = started_at.timestamp() if started_at else now_s
        ends_by_s, stopped_s = started_s + needs.limit_s, now_s + needs.grace_s
        if inside_id:
            window_ends_s = reservation_ends_s.get(inside_id, stopped_s)
            ends_by_s = min(started_s + needs.prepaid_limit_s, window_ends_s)
        if is_stopping:
            ends_by_s = min(ends_by_s, stopped_s)
        attempt_ids[row.id] = attempt_id
        runs.append(
            Running(
                job_id=row.id,
                org_id=row.org_id,
                gpu_type=row.gpu_type,
                gpus=gpus,
                allocation=tuple(sorted(allocations[attempt_id])),
                started_s=started_s,
                ends_by_s=max(ends_by_s, now_s + 1),  # One that is overdue has still not left.
                grace_s=needs.grace_s,
                is_spot=row.tier == "spot",
                saved_s=min(now_s, started_s + saved_ms[attempt_id] / 1000),
                is_stopping=bool(is_stopping),
                sweep_id=row.sweep_id,
                reservation_id=inside_id,
                millicpus=row.millicpus,
                memory_mib=row.memory_mib,
                also_on=tuple(also_on.get(attempt_id, ())),
                is_exclusive=row.is_exclusive,
                quota_millicpus=quota_millicpus(gpus, row.nodes, row.millicpus, row.memory_mib),
            )
        )
    return runs, attempt_ids


def _spenders(tx: Tx, org_id: str) -> dict[str, tuple[str, str]]:
    """The project and the member of each waiting job."""
    query = select(Job.id, JOB_PROJECT, Job.member_id)
    rows = tx.execute(query.filter_by(state="queued", org_id=org_id))
    return {job_id: (project, member_id) for job_id, project, member_id in rows}


def is_unchanged(tx: Tx, job: Job, request: Request) -> bool:
    """Whether the job still needs what it did when it was read."""
    needs = _needs(request.shape.gpus, _terms_of(job), tx.settings.hold_seconds)
    not_before_s = job.not_before.timestamp() if job.not_before else -math.inf
    was = request.prepaid_limit_s, request.hold_idr, request.not_before_s
    is_bound_alike = (job.region, job.mount_id) == (request.shape.region, request.shape.mount_id)
    return (needs.prepaid_limit_s, needs.hold_idr, not_before_s) == was and is_bound_alike


def sweep_room(tx: Tx, jobs: Iterable[Request]) -> dict[str, int]:
    """How many more jobs may start, of each capped sweep that these belong to."""
    sweep_ids = {job.sweep_id for job in jobs if job.sweep_id}
    if not sweep_ids:
        return {}
    caps = select(Sweep.id, Sweep.max_concurrent).where(Sweep.id.in_(sweep_ids))
    unfinished = select(Job.sweep_id).where(Job.sweep_id.in_(sweep_ids), Job.finished_at.is_(None))
    counts = Counter(tx.scalars(unfinished.where(Job.state != "queued")))
    return {id_: cap - counts[id_] for id_, cap in tx.execute(caps) if cap}


@lru_cache(maxsize=4096)
def _needs(gpus: int, columns: tuple[int, ...], hold_seconds: int) -> _Needs:
    """Cached, since most of a long queue has the same terms."""
    terms = rules.Terms(gpus, *columns)
    held_seconds = rules.fund(terms, hold_seconds + terms.grace_seconds).seconds
    return _Needs(
        terms.longest_seconds or UNKNOWN,
        replace(terms, price_idr_per_gpu_hour=0).longest_seconds or UNKNOWN,
        terms.grace_seconds,
        terms.cost_idr(held_seconds),
        terms.gpus * terms.shortest_seconds,
        terms.gpus * held_seconds,
    )
