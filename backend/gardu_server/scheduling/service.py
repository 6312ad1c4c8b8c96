"""Takes the snapshot, and applies each decision after checking it again under the lock."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gardu_server.billing import wallets
from gardu_server.core import bus
from gardu_server.core.leases import Lease
from gardu_server.core.loop import running_loop, surviving
from gardu_server.core.platform import Platform, Tx
from gardu_server.fleet import nodes
from gardu_server.jobs import attempts, queue
from gardu_server.metering import meters, rules
from gardu_server.quotas import service as quotas
from gardu_server.scheduling.plan import Allowance, Host, Place, Request, Snapshot, Wait, plan

_LEADER_TERM_SECONDS = 5


@contextmanager
def running(platform: Platform) -> Iterator[None]:
    lease = Lease("scheduler", _LEADER_TERM_SECONDS)

    def step() -> None:
        if lease.lead(platform):
            schedule(platform)

    try:
        with running_loop(platform, bus.SCHEDULER, step, period_seconds=1):
            yield
    finally:
        with surviving("scheduler"), platform.write() as tx:
            lease.release(tx)


def schedule(platform: Platform) -> None:
    with platform.read() as tx:
        waiting = {job.id: job for job in queue.waiting(tx)}
        if not waiting:
            return
        snapshot = _snapshot(tx, list(waiting.values()), nodes.capacity(tx))
    # Placements go first: nobody's start should wait for another job's explanation.
    for decision in sorted(plan(snapshot), key=lambda decision: isinstance(decision, Wait)):
        job = waiting[decision.job_id]
        if isinstance(decision, Wait) and job.reason_message == decision.message:
            continue
        with surviving("scheduler", job_id=job.id), platform.write() as tx:
            if isinstance(decision, Place):
                _place(tx, job.org_id, decision)
            else:
                queue.explain_wait(tx, job.org_id, job.id, decision.code, decision.message)


def _place(tx: Tx, org_id: str, decision: Place) -> None:
    job = queue.lock_if_waiting(tx, org_id, decision.job_id)
    chosen = nodes.capacity(tx, decision.devices_by_host)
    again = plan(_snapshot(tx, [job], chosen))[0] if job else None
    if job is None or not isinstance(again, Place):
        tx.wake(bus.SCHEDULER)  # The world has moved on, so the rest of the plan may be stale too.
        return
    by_id = {node.node_id: node for node in chosen}
    attempts.place(tx, job, [(by_id[id_], found) for id_, found in again.devices_by_host.items()])


def _snapshot(tx: Tx, jobs: Sequence[queue.Job], fleet: Sequence[nodes.Capacity]) -> Snapshot:
    return Snapshot(
        now=tx.now,
        hosts=[
            Host(node.node_id, node.gpu_type, node.region, node.gpus, node.free_devices)
            for node in fleet
        ],
        queue=[_request(job, tx.settings.hold_seconds) for job in jobs],
        allowances={org_id: _allowance(tx, org_id) for org_id in {job.org_id for job in jobs}},
    )


def _request(job: queue.Job, hold_seconds: int) -> Request:
    terms = job.terms
    held_seconds = rules.fund(terms, hold_seconds + terms.grace_seconds).seconds
    return Request(
        job_id=job.id,
        org_id=job.org_id,
        gpu_type=job.gpu_type,
        nodes=job.nodes,
        gpus_per_node=job.gpus_per_node,
        region=job.region,
        hold_idr=terms.cost_idr(held_seconds),
        least_gpu_seconds=terms.gpus * terms.shortest_seconds,
        hold_gpu_seconds=terms.gpus * held_seconds,
        not_before=job.not_before,
        is_restarting=job.is_restarting,
        suspect_hosts=frozenset(job.suspect_node_ids),
    )


def _allowance(tx: Tx, org_id: str) -> Allowance:
    max_gpus = quotas.limits_of(tx, org_id).max_gpus
    return Allowance(
        available_idr=wallets.funds(tx, org_id).available_idr,
        gpus=None if max_gpus is None else max_gpus - meters.gpus_in_use(tx, org_id),
        gpu_seconds=meters.quota_left_gpu_seconds(tx, org_id),
    )
