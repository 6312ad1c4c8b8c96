"""The waiting and the running jobs, as the scheduler sees them."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

from sqlalchemy import Select, select

from gardu_server.billing.metering import rules
from gardu_server.core.platform import Tx
from gardu_server.fleet import inventory
from gardu_server.fleet.bitsets import mask_of, numbers_in
from gardu_server.fleet.topology import Fleet, Shape
from gardu_server.jobs import dependencies
from gardu_server.jobs.models import Attempt, AttemptNode, Job, Sweep
from gardu_server.jobs.scheduling.policy.snapshot import UNKNOWN, Request, Running
from gardu_server.jobs.scheduling.queue import SWEEP_LIMIT, WaitStatus

# Plain columns: making objects of 10,000 rows would take longer than the plan itself.
_SHAPE = (
    *(Job.gpu_type, Job.nodes, Job.gpus_per_node, Job.region, Job.topology),
    *(Job.is_exclusive, Job.needs_image),
)
_TERMS = (
    Job.nodes * Job.gpus_per_node,
    Job.price_idr_per_gpu_hour,
    Job.grace_seconds,
    Job.runtime_left_seconds,
    Job.cost_left_idr,
)
_STANDING = Job.reason_code, Job.reason_message, Job.promise_rank
_OWNER = Job.id, Job.org_id, Job.sweep_id, Job.reservation_id
_CLAIM = Job.tier, Job.priority, Job.waiting_since, Job.not_before
_HOSTS = Job.is_restarting, Job.suspect_node_ids, Job.volume_ids, Job.mount_id
_WAITING: Select[*tuple[Any, ...]] = (
    select(*_SHAPE, *_TERMS, *_STANDING, *_OWNER, *_CLAIM, *_HOSTS)
    .where(Job.state == "queued")
    .order_by(Job.id)
)
_IS_OPEN = Attempt.closed_at.is_(None)
_RUNNING: Select[*tuple[Any, ...]] = (
    select(
        *_TERMS,
        *(Attempt.id, Job.id, Job.org_id, Job.gpu_type, Job.tier, Job.sweep_id),
        *(Attempt.reservation_id, Attempt.started_at),
        Attempt.reason_code.is_not(None) | Attempt.ended_at.is_not(None),
    )
    .join(Attempt.job)
    .where(_IS_OPEN)
    .order_by(Attempt.id)
)
_SEATS = (
    select(
        AttemptNode.attempt_id, AttemptNode.node_id, AttemptNode.devices, AttemptNode.snapshot_ms
    )
    .join(Attempt)
    .where(_IS_OPEN)
)
_ANYTHING = select(
    select(Job.id).filter_by(state="queued").exists()
    | select(Attempt.id).where(_IS_OPEN, Attempt.reservation_id.is_not(None)).exists()
)


class _Needs(NamedTuple):
    limit_s: float
    prepaid_limit_s: float
    grace_s: int
    hold_idr: int
    least_gpu_seconds: int
    hold_gpu_seconds: int


def has_work(tx: Tx) -> bool:
    """Whether a job waits, or runs inside a reservation, whose end must be kept."""
    return bool(tx.scalar(_ANYTHING))


def waiting(tx: Tx, fleet: Fleet) -> tuple[list[Request], dict[str, WaitStatus]]:
    """Oldest first, and what each was last told."""
    after = dependencies.unfinished_by_job(tx)
    holders = cache(lambda: inventory.hosts_by_cached_volume(tx, fleet))

    @cache
    def with_data(volume_ids: str) -> int:
        """Those that have the most of the job's volumes."""
        counts = Counter(h for id_ in volume_ids.split() for h in numbers_in(holders().get(id_, 0)))
        most = max(counts.values(), default=0)
        return mask_of(host for host, count in counts.items() if count == most)

    now_s, requests, standings = tx.now.timestamp(), [], {}
    for row in tx.execute(_WAITING).all():
        shape, terms, standing = (
            Shape._make((*row[:7], row[26])),
            row[7:12],
            WaitStatus._make(row[12:15]),
        )
        job_id, org_id, sweep_id, reservation_id = row[15:19]
        tier, priority, waiting_since, not_before, is_restarting, suspect_ids = row[19:25]
        needs = _needs(terms, tx.settings.hold_seconds)
        suspects = [fleet.number_of[id_] for id_ in suspect_ids if id_ in fleet.number_of]
        standings[job_id] = standing
        requests.append(
            Request(
                job_id=job_id,
                org_id=org_id,
                shape=shape,
                waiting_since_s=now_s
                if standing.code == SWEEP_LIMIT
                else waiting_since.timestamp(),
                limit_s=needs.limit_s,
                prepaid_limit_s=needs.prepaid_limit_s,
                grace_s=needs.grace_s,
                priority=priority,
                is_spot=tier == "spot",
                hold_idr=needs.hold_idr,
                least_gpu_seconds=needs.least_gpu_seconds,
                hold_gpu_seconds=needs.hold_gpu_seconds,
                not_before_s=not_before.timestamp() if not_before else -math.inf,
                is_restarting=is_restarting,
                promise_rank=standing.promise_rank,
                suspect_hosts=mask_of(suspects),
                hosts_with_data=with_data(row[25]),
                after=after.get(job_id, ()),
                sweep_id=sweep_id,
                reservation_id=reservation_id,
            )
        )
    return requests, standings


def running(
    tx: Tx, fleet: Fleet, reservation_ends_s: Mapping[str, float]
) -> tuple[list[Running], dict[str, str]]:
    """Every open attempt, and their ids by job."""
    now_s = tx.now.timestamp()
    allocation, saved_ms = defaultdict(list), Counter[str]()
    for attempt_id, node_id, devices, snapshot_ms in tx.execute(_SEATS).all():
        if located := fleet.locate(node_id, devices):
            allocation[attempt_id].append(located)
        if snapshot_ms:
            saved_ms[attempt_id] = max(saved_ms[attempt_id], snapshot_ms)
    runs, attempt_ids = [], {}
    for row in tx.execute(_RUNNING).all():
        attempt_id, job_id, org_id, gpu_type, tier, sweep_id, inside, started_at, leaves = row[5:]
        needs = _needs(row[:5], tx.settings.hold_seconds)
        limit_s, grace_s = needs.prepaid_limit_s if inside else needs.limit_s, needs.grace_s
        started_s = started_at.timestamp() if started_at else now_s
        ends_by_s = min(
            started_s + limit_s,
            now_s + grace_s if leaves else UNKNOWN,
            reservation_ends_s.get(inside, now_s + grace_s) if inside else UNKNOWN,
        )
        attempt_ids[job_id] = attempt_id
        runs.append(
            Running(
                job_id=job_id,
                org_id=org_id,
                gpu_type=gpu_type,
                gpus=row[0],
                allocation=tuple(sorted(allocation[attempt_id])),
                started_s=started_s,
                ends_by_s=max(ends_by_s, now_s + 1),  # One that is overdue has still not left.
                grace_s=grace_s,
                is_spot=tier == "spot",
                saved_s=min(now_s, started_s + saved_ms[attempt_id] / 1000),
                is_stopping=bool(leaves),
                sweep_id=sweep_id,
                reservation_id=inside,
            )
        )
    return runs, attempt_ids


def spenders(tx: Tx, org_id: str) -> dict[str, tuple[str, str]]:
    """The project and the member of each waiting job."""
    query = select(Job.id, Job.spec["project"].as_string(), Job.member_id)
    rows = tx.execute(query.filter_by(state="queued", org_id=org_id))
    return {job_id: (project, member_id) for job_id, project, member_id in rows}


def is_unchanged(job: Job, request: Request, hold_seconds: int) -> bool:
    """Whether the job still needs what it did when it was read."""
    needs = _needs(tuple(vars(job.terms).values()), hold_seconds)
    not_before_s = job.not_before.timestamp() if job.not_before else -math.inf
    was = request.prepaid_limit_s, request.hold_idr, request.not_before_s
    is_bound_alike = (job.region, job.mount_id) == (request.shape.region, request.shape.mount_id)
    return (needs.prepaid_limit_s, needs.hold_idr, not_before_s) == was and is_bound_alike


def sweep_room(tx: Tx, sweep_ids: Sequence[str]) -> dict[str, int]:
    """How many more jobs of each capped sweep may start."""
    if not sweep_ids:
        return {}
    caps = select(Sweep.id, Sweep.max_concurrent).where(Sweep.id.in_(sweep_ids))
    active = select(Job.sweep_id).where(
        Job.sweep_id.in_(sweep_ids), Job.state != "queued", Job.finished_at.is_(None)
    )
    counts = Counter(tx.scalars(active))
    return {id_: cap - counts[id_] for id_, cap in tx.execute(caps) if cap}


@lru_cache(maxsize=4096)
def _needs(columns: tuple[int, ...], hold_seconds: int) -> _Needs:
    """From the columns `_TERMS`, which most of a long queue has in common."""
    terms = rules.Terms(*columns)
    held_seconds = rules.fund(terms, hold_seconds + terms.grace_seconds).seconds
    return _Needs(
        terms.longest_seconds or UNKNOWN,
        replace(terms, price_idr_per_gpu_hour=0).longest_seconds or UNKNOWN,
        terms.grace_seconds,
        terms.cost_idr(held_seconds),
        terms.gpus * terms.shortest_seconds,
        terms.gpus * held_seconds,
    )
