"""Reads the scheduler's snapshot from the database."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gardu_server.billing import wallets
from gardu_server.billing.metering import meters, recent_use, spending
from gardu_server.billing.quotas import service as quotas
from gardu_server.billing.quotas import shares
from gardu_server.core.platform import Tx
from gardu_server.jobs.scheduling import calendar, job_reader
from gardu_server.jobs.scheduling.policy.snapshot import Allowance, Request, Snapshot
from gardu_server.jobs.scheduling.queue import WaitStatus


class Loaded(NamedTuple):
    snapshot: Snapshot
    statuses: Mapping[str, WaitStatus]  # As stored, of each waiting job.
    attempt_ids: Mapping[str, str]  # Of each running job.


def take(tx: Tx) -> Loaded:
    fleet, reservations = calendar.fleet_and_bookings(tx)
    queue, statuses = job_reader.waiting(tx, fleet)
    running, attempt_ids = job_reader.running(tx, fleet, {r.id: r.end_s for r in reservations})
    free, in_use = dict(fleet.all_gpus), Counter[str]()
    for run in running:
        in_use[run.org_id] += run.gpus
        for host, gpus in run.allocation:
            free[host] &= ~gpus
    snapshot = Snapshot(
        now_s=tx.now.timestamp(),
        fleet=fleet,
        free=free,
        queue=against_shares(tx, against_budgets(tx, queue)),
        allowances=allowances(tx, {job.org_id: in_use[job.org_id] for job in queue}),
        running=running,
        recent_gpus=recent_use.gpus_by_account(tx) if len(queue) > 1 else {},
        reservations=reservations,
        sweep_room=job_reader.sweep_room(
            tx, sorted({job.sweep_id for job in queue if job.sweep_id})
        ),
        ageing_s=tx.settings.ageing_seconds,
    )
    return Loaded(snapshot, statuses, attempt_ids)


def against_budgets(tx: Tx, queue: Sequence[Request]) -> list[Request]:
    """Mark the jobs whose hold is more than a budget with a hard stop has left."""
    room_idr: dict[str, float] = {}
    for org_id in spending.with_hard_stops(tx, {job.org_id for job in queue}):
        left_idr = meters.budgets_left_idr(tx, org_id, spending.of_org(tx, org_id))
        spenders = job_reader.spenders(tx, org_id)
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
    for org_id, limits in shares.limits_by_org(tx, {job.org_id for job in queue}).items():
        in_use, spenders = meters.gpus_by_share(tx, org_id), job_reader.spenders(tx, org_id)
        for job in (job for job in queue if job.job_id in spenders):
            for share in shares.of_job(job.shape.gpu_type, spenders[job.job_id][0]):
                if in_use[share] + job.shape.gpus > limits.get(share, math.inf):
                    over.add(job.job_id)
    return [job._replace(is_over_share=True) if job.job_id in over else job for job in queue]


def allowances(tx: Tx, gpus_in_use_by_org: Mapping[str, int]) -> dict[str, Allowance]:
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
        )
    return found
