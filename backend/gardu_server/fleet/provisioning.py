"""What to ask a provider next, for an allocation or an erasure, and how to record its answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple

import structlog
from sqlalchemy import delete, select, update

from gardu.messages import Message
from gardu.protocol.agent import OutboundPolicy
from gardu_server.core import bus, outbox
from gardu_server.core.platform import Tx
from gardu_server.fleet import allocations, joining, nodes, outbound, pool_networks, pools
from gardu_server.fleet.allocations import JobInfo
from gardu_server.fleet.models import Allocation, Node, Pool, PoolFiles
from gardu_server.fleet.nodes import AllocationState, NodeState

NO_CAPACITY = "no_capacity"
PROVISION_FAILED = "provision_failed"
IMAGE_ERROR = "image_error"
UNSCHEDULABLE = "unschedulable"
# Why Kubernetes may end a running pod, and the resource that the job has then used up.
CAUSED_BY_JOB = "out_of_memory", "disk_full"
KILL_SECONDS = 2  # From a pod's deletion to SIGKILL. The kubelet allows no less.

# A machine that cannot be ended in this time is left to the sweep. A rented one keeps its place
# for longer, or a pool would rent ever more beside those that it cannot end.
_END_TIMEOUT, _RENTED_END_TIMEOUT = timedelta(minutes=10), timedelta(days=1)
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 10, 600
_OUTBOUND_RETRY = timedelta(seconds=5)
log = structlog.get_logger()

_SHARED_CLAIM = ""  # In place of a host.
# A host that takes no pod for this long has left its cluster.
_HOST_TIMEOUT = timedelta(days=30)


class Machine(NamedTuple):
    """What a provider needs to find something that it has made."""

    id: str
    details: dict[str, Any]


class PodTimes(NamedTuple):
    """What Kubernetes says of a pod's container, by the clock of the pod's machine."""

    started_at: datetime | None
    finished_at: datetime | None
    is_running: bool
    is_deleted: bool = False
    is_disrupted: bool = False  # Its machine is lost, or the cluster has evicted it.


_Step = Literal["create", "check", "watch", "destroy"]


@dataclass(frozen=True)
class ProviderRequest:
    step: _Step
    pool: str
    machine: Machine
    names: list[str]  # Of its nodes, by rank.
    gpus_per_node: int
    age_seconds: float
    job: JobInfo | None = None
    join_tokens: list[str] = field(default_factory=list, repr=False)
    avoided_hosts: list[str] = field(default_factory=list)
    has_been_up: bool = False
    outbound: OutboundPolicy = field(default_factory=OutboundPolicy)
    is_network_open: bool = False  # The pool's network ignores policies.
    timed_attempt_id: str | None = None  # If that is billed by its pods' times.


class _Locked(NamedTuple):
    pool: Pool
    allocation: Allocation
    members: Sequence[Node]


def pool_of(tx: Tx, allocation_id: str) -> str | None:
    return tx.scalar(select(Allocation.pool).filter_by(id=allocation_id))


def next_request(tx: Tx, allocation_id: str) -> ProviderRequest | None:
    """None, and the task is finished, when there is nothing to do."""
    locked = _lock(tx, allocation_id)
    if locked is None:
        outbox.finish(tx, outbox.ADVANCE_ALLOCATION, allocation_id)
        return None
    pool, allocation, members = locked
    _advance(tx, pool, allocation, members)
    if allocation.state == AllocationState.CREATING:
        if pool.network_problem and not _outbound_policy(tx, pool, allocation).is_enabled:
            record_failure(tx, allocation_id, UNSCHEDULABLE, Message("fleet.cannot_block_outbound"))
            return next_request(tx, allocation_id)
        if not pool_networks.admits(tx, pool, allocation):
            record_waiting(tx, allocation_id, is_queued=True)
            return None
        if allocation.failure_code and not allocation.is_admitted:
            allocation.since = tx.now  # Its wait leaves it the whole time to boot.
        allocation.is_admitted = True
    if allocation.runs_own_image and allocation.state != AllocationState.ENDING:
        outbox.repeat_soon(tx, outbox.ADVANCE_ALLOCATION, allocation_id)
    elif allocation.state == AllocationState.UP:
        outbox.finish(tx, outbox.ADVANCE_ALLOCATION, allocation_id)
        return None
    age = tx.now - allocation.since
    is_rented = not (pool.has_fixed_hosts or pool.is_single_use or pool.deleted_at)
    end_timeout = _RENTED_END_TIMEOUT if is_rented else _END_TIMEOUT
    if allocation.state == AllocationState.ENDING and age > end_timeout:
        record_destroyed(tx, allocation_id)
        return next_request(tx, allocation_id)
    tokens = []
    step: _Step = "destroy"
    if allocation.state == AllocationState.CREATING:
        step = "create"
        tokens = [joining.token_for(tx, node, pool.boot_seconds) for node in members]
    elif allocation.state == AllocationState.BOOTING:
        step = "check"
    elif allocation.state == AllocationState.UP:
        step = "watch"
    return ProviderRequest(
        step,
        pool.name,
        Machine(allocation_id, members[0].machine or {}),
        [node.name for node in members],
        members[0].gpus,
        age.total_seconds(),
        JobInfo(**allocation.job) if allocation.job else None,
        tokens,
        sorted(_cordoned_hosts(tx, pool)) if pool.is_single_use else [],
        allocation.has_been_up,
        _outbound_policy(tx, pool, allocation),
        pool.network_problem is not None,
        members[0].attempt_id if allocation.runs_own_image else None,
    )


def outbound_policies(tx: Tx, name: str) -> dict[str, OutboundPolicy]:
    """Of the pool's gangs that have pods, by allocation."""
    pool = tx.get(Pool, name)
    if pool is None or pool.provider != "kubernetes":
        return {}
    states = AllocationState.BOOTING, AllocationState.UP
    live = tx.scalars(select(Allocation).filter_by(pool=name).where(Allocation.state.in_(states)))
    return {each.id: _outbound_policy(tx, pool, each) for each in live.all()}


def record_outbound(tx: Tx, name: str, applied: Mapping[str, OutboundPolicy | None]) -> None:
    """Sweep again soon if a policy has changed meanwhile, or could not be applied."""
    wanted = outbound_policies(tx, name) if applied else {}
    is_stale = any(wanted.get(id_, policy) != policy for id_, policy in applied.items())
    if is_stale and (pool := pools.lock(tx, name)):
        pool.sweep_due_at = min(pool.sweep_due_at, tx.now + _OUTBOUND_RETRY)


def _outbound_policy(tx: Tx, pool: Pool, allocation: Allocation) -> OutboundPolicy:
    if pool.provider != "kubernetes" or allocation.job is None:
        return OutboundPolicy()
    job = JobInfo(**allocation.job)
    policy = outbound.policy_on_pool(tx, job.org_id, pool.name)
    policy.max_mbit_per_s = job.max_mbit_per_s or policy.max_mbit_per_s
    return policy


def _advance(tx: Tx, pool: Pool, allocation: Allocation, members: Sequence[Node]) -> None:
    """Update its state from that of its nodes, and from its deadline."""
    are_all_up = all(node.state == NodeState.READY and node.connection_id for node in members)
    faults = [node.fault for node in members if node.fault]
    if allocation.state == AllocationState.UP and allocation.job and not are_all_up:
        allocation.state, allocation.since = AllocationState.BOOTING, tx.now
    if allocation.state == AllocationState.BOOTING:
        if faults and not (allocation.has_been_up or pool.has_fixed_hosts):
            record_failure(tx, allocation.id, PROVISION_FAILED, faults[0])
        elif are_all_up:
            allocation.state, allocation.has_been_up = AllocationState.UP, True
    if allocation.state == AllocationState.UP:
        pool.failures, pool.retry_at = 0, None
    elif (tx.now - allocation.since).total_seconds() > pool.boot_seconds:
        message = Message("fleet.boot_timeout", seconds=pool.boot_seconds)
        record_failure(tx, allocation.id, allocation.failure_code or PROVISION_FAILED, message)


def record_created(tx: Tx, allocation_id: str) -> None:
    locked = _lock(tx, allocation_id)
    if locked and locked.allocation.state == AllocationState.CREATING:
        locked.allocation.state, locked.allocation.failure_code = AllocationState.BOOTING, None


def record_waiting(tx: Tx, allocation_id: str, is_queued: bool) -> None:
    """If its time runs out in the provider's own queue, that is no fault of anybody's."""
    locked = _lock(tx, allocation_id)
    if locked and locked.allocation.state in (AllocationState.CREATING, AllocationState.BOOTING):
        locked.allocation.failure_code = NO_CAPACITY if is_queued else None


def record_failure(tx: Tx, allocation_id: str, code: str, message: Message) -> None:
    """It will never come up. End it, and ask for no more of its kind for a while."""
    locked = _lock(tx, allocation_id)
    if locked is None or locked.allocation.state in (AllocationState.UP, AllocationState.ENDING):
        return
    pool, allocation, members = locked
    if allocation.job and allocation.has_been_up and code not in CAUSED_BY_JOB:
        return  # Its agents may be leaving gracefully. If not, they will be missed.
    allocation.failure_code, allocation.failure_message = code, message
    pools.record_error(tx, pool.name, message, members[0].name)
    if not pool.is_single_use:  # There it is the job that pauses, since a smaller one may fit.
        pause_seconds = _FIRST_PAUSE_SECONDS << min(pool.failures, 10)
        retry_at = tx.now + timedelta(seconds=min(pause_seconds, _LONGEST_PAUSE_SECONDS))
        if pool.has_fixed_hosts:
            members[0].retry_at, members[0].boot_error = retry_at, message
            pool.failures += 1
        elif pool.retry_at is None or pool.retry_at <= tx.now:  # One gang's failures count once.
            pool.failures, pool.retry_at = pool.failures + 1, retry_at
    allocations.end(tx, allocation_id)


def record_destroyed(tx: Tx, allocation_id: str) -> None:
    locked = _lock(tx, allocation_id)
    if locked is None:
        return
    pool, allocation, members = locked
    if pool.is_single_use:
        pool.cordoned_hosts = _cordoned_hosts(tx, pool)
    for node in members:
        if allocation.job:
            _record_cache(tx, pool, allocation.job["org_id"], node.host)
        node.state, node.allocation_id, node.idle_since = NodeState.STANDBY, None, None
        pools.expect_runtime(pool, node)
        if node.attempt_id:
            tx.delete(node)
        elif not pool.has_fixed_hosts:  # The next machine in this place is another one.
            node.fault = node.self_test_id = node.wiring = node.hardware = node.address = None
            node.is_cordoned = node.is_draining = False
    tx.flush()
    tx.delete(allocation)
    if pool.network_problem:
        pool_networks.wake_waiting(tx, pool)
    tx.wake(bus.SCHEDULER)


def _cordoned_hosts(tx: Tx, pool: Pool) -> dict[str, Any]:
    """A single-use node goes with its attempt, so its fault passes to the machine under it."""
    faulty = select(Node.host, Node.fault, Allocation.job).outerjoin_from(Node, Allocation)
    faulty = faulty.where(Node.pool == pool.name, Node.fault.is_not(None))
    hosts = dict(pool.cordoned_hosts)
    for host, fault, job in tx.execute(faulty):
        # An agent in a customer's own image could otherwise cordon every machine.
        if host and fault and not (job and job["image"]):
            hosts[host] = fault.to_json()
    return hosts


def _lock(tx: Tx, allocation_id: str) -> _Locked | None:
    name = pool_of(tx, allocation_id)
    pool = pools.lock(tx, name) if name else None
    members = nodes.lock(tx, Node.allocation_id == allocation_id)
    allocation = tx.get(Allocation, allocation_id, populate_existing=True)
    return _Locked(pool, allocation, members) if pool and allocation else None


def _record_cache(tx: Tx, pool: Pool, org_id: str, host: str | None) -> None:
    """Where a Kubernetes pool may hold an organisation's files, which no pod's agent can reach."""
    if host and pool.provider == "kubernetes" and pool.spec.get("cache_dir"):
        tx.insert_if_absent(PoolFiles, pool=pool.name, org_id=org_id, host=host)


def record_erasure(tx: Tx, org_id: str) -> None:
    """Each pool's next sweep deletes the organisation's files."""
    for name in tx.scalars(select(Pool.name).filter_by(provider="kubernetes")).all():
        tx.insert_if_absent(PoolFiles, pool=name, org_id=org_id, host=_SHARED_CLAIM)
    tx.change(update(PoolFiles).filter_by(org_id=org_id).values(erased_at=tx.now))


def due_erasures(tx: Tx, pool: str) -> list[PoolFiles]:
    query = select(PoolFiles).filter_by(pool=pool).where(PoolFiles.erased_at.is_not(None))
    return list(tx.scalars(query))


def record_erasure_progress(tx: Tx, files: PoolFiles, *, is_done: bool) -> None:
    if not is_done:
        if files.host == _SHARED_CLAIM or tx.now - (files.erased_at or tx.now) <= _HOST_TIMEOUT:
            return
        log.warning("a host's cache was never erased", host=files.host, org_id=files.org_id)
    tx.change(delete(PoolFiles).filter_by(pool=files.pool, org_id=files.org_id, host=files.host))
