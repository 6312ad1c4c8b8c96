"""The next step for an allocation, and what came of it. The worker acts between the two."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal, NamedTuple

from sqlalchemy import select

from gardu.units import format_seconds
from gardu_server.core import bus, outbox
from gardu_server.core.platform import Tx
from gardu_server.fleet import allocations, joining, nodes, pools
from gardu_server.fleet.allocations import Tenant
from gardu_server.fleet.models import Allocation, Node, Pool
from gardu_server.fleet.nodes import AllocationState, NodeState

NO_CAPACITY = "no_capacity"
PROVISION_FAILED = "provision_failed"
IMAGE_ERROR = "image_error"

# A machine that cannot be ended in this time is left to the sweep.
_END_TIMEOUT = timedelta(minutes=10)
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 10, 600


class Machine(NamedTuple):
    """What a provider needs to find something that it has made."""

    id: str
    details: dict[str, Any]


@dataclass(frozen=True)
class Order:
    step: Literal["create", "check", "destroy"]
    pool: str
    machine: Machine
    names: list[str]  # Of its nodes, by rank.
    gpus_per_node: int
    age_seconds: float
    tenant: Tenant | None = None
    join_tokens: list[str] = field(default_factory=list, repr=False)


def next_order(tx: Tx, allocation_id: str) -> Order | None:
    """None, and the task is finished, when there is nothing to do."""
    found = _lock(tx, allocation_id)
    if found is None:
        outbox.finish(tx, outbox.TEND_ALLOCATION, allocation_id)
        return None
    pool, allocation, members = found
    is_waiting = any(node.state in (NodeState.PROVISIONING, NodeState.LOST) for node in members)
    if allocation.state == AllocationState.BOOTING and not is_waiting:
        allocation.state = AllocationState.UP
    if allocation.state == AllocationState.UP:
        pool.failures, pool.retry_at = 0, None
        outbox.finish(tx, outbox.TEND_ALLOCATION, allocation_id)
        return None
    age = tx.now - allocation.since
    if allocation.state == AllocationState.ENDING and age > _END_TIMEOUT:
        note_destroyed(tx, allocation_id)
        return next_order(tx, allocation_id)
    if allocation.state != AllocationState.ENDING and age.total_seconds() > pool.boot_seconds:
        message = f"it did not come up within {format_seconds(pool.boot_seconds)}"
        code = allocation.failure_code or PROVISION_FAILED
        note_failure(tx, allocation_id, code, message)
    tokens = []
    step: Literal["create", "check", "destroy"] = "destroy"
    if allocation.state == AllocationState.CREATING:
        step = "create"
        tokens = [joining.token_for(tx, node, pool.boot_seconds) for node in members]
    elif allocation.state == AllocationState.BOOTING:
        step = "check"
    return Order(
        step,
        pool.name,
        Machine(allocation_id, members[0].machine or {}),
        [node.name for node in members],
        members[0].gpus,
        age.total_seconds(),
        Tenant(**allocation.job) if allocation.job else None,
        tokens,
    )


def note_created(tx: Tx, allocation_id: str) -> None:
    if (found := _lock(tx, allocation_id)) and found[1].state == AllocationState.CREATING:
        found[1].state = AllocationState.BOOTING


def note_waiting(tx: Tx, allocation_id: str, is_queued: bool) -> None:
    """If its time runs out while its engine has it queued, that is no fault of anybody's."""
    if (found := _lock(tx, allocation_id)) and found[1].state == AllocationState.BOOTING:
        found[1].failure_code = NO_CAPACITY if is_queued else None


def note_failure(tx: Tx, allocation_id: str, code: str, message: str) -> None:
    """It will never come up. End it, and ask for no more of its kind for a while."""
    found = _lock(tx, allocation_id)
    if found is None or found[1].state in (AllocationState.UP, AllocationState.ENDING):
        return
    pool, allocation, members = found
    allocation.failure_code, allocation.failure_message = code, message
    pools.note_error(tx, pool.name, f"{members[0].name}: {message}")
    if not pool.is_single_use:  # There it is the job that pauses, since a smaller one may fit.
        pause_seconds = _FIRST_PAUSE_SECONDS << min(pool.failures, 10)
        retry_at = tx.now + timedelta(seconds=min(pause_seconds, _LONGEST_PAUSE_SECONDS))
        if pool.has_fixed_hosts:
            members[0].retry_at, members[0].boot_error = retry_at, pools.one_line(message)
            pool.failures += 1
        elif pool.retry_at is None or pool.retry_at <= tx.now:  # One gang's failures count once.
            pool.failures, pool.retry_at = pool.failures + 1, retry_at
    allocations.end(tx, allocation_id)


def note_destroyed(tx: Tx, allocation_id: str) -> None:
    if (found := _lock(tx, allocation_id)) is None:
        return
    pool, allocation, members = found
    for node in members:
        node.state, node.allocation_id, node.idle_since = NodeState.STANDBY, None, None
        if node.attempt_id:
            tx.delete(node)
        elif not pool.has_fixed_hosts:  # The next machine in this place is another one.
            node.fault = node.self_test_id = node.wiring = node.hardware = node.address = None
            node.is_cordoned = node.is_draining = False
    tx.flush()
    tx.delete(allocation)
    tx.wake(bus.SCHEDULER)


def _lock(tx: Tx, allocation_id: str) -> tuple[Pool, Allocation, Sequence[Node]] | None:
    name = tx.scalar(select(Allocation.pool).filter_by(id=allocation_id))
    pool = pools.lock(tx, name) if name else None
    members = nodes.lock(tx, Node.allocation_id == allocation_id)
    allocation = tx.get(Allocation, allocation_id, populate_existing=True)
    return (pool, allocation, members) if pool and allocation else None
