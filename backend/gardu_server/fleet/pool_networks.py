"""Whether a Kubernetes pool's network keeps jobs apart, and whose pods may start if it does not."""

from typing import Any, NamedTuple

from sqlalchemy import select

from gardu.messages import Message, sentences
from gardu_server.core import bus, outbox
from gardu_server.core.platform import Tx
from gardu_server.fleet import allocations
from gardu_server.fleet.models import Allocation, Pool
from gardu_server.fleet.nodes import AllocationState


class Verdict(NamedTuple):
    problem: Message | None  # With how to fix it.


def start_check(tx: Tx, pool: Pool, earlier_spec: dict[str, Any]) -> None:
    """The caller has locked the pool. The last verdict stands meanwhile if nothing has changed."""
    cluster = pool.spec["kubernetes"]
    if cluster["host_network"]:
        problem = sentences(Message("fleet.on_host_network"), Message("fleet.leave_host_network"))
        _conclude(tx, pool, Verdict(problem))
        return
    if cluster != earlier_spec.get("kubernetes"):
        pool.is_network_checked, pool.network_problem = False, None
    pool.network_check_id = allocations.new_machine_id(tx)  # An earlier check's pods are strays.
    outbox.restart(tx, outbox.CHECK_NETWORK, pool.name)


def pending_check(tx: Tx, name: str) -> str | None:
    """The name of its pods. With none, the task is finished."""
    pool = _lock(tx, name)
    if pool and pool.network_check_id:
        return pool.network_check_id
    outbox.finish(tx, outbox.CHECK_NETWORK, name)
    return None


def record_verdict(tx: Tx, name: str, check_id: str, verdict: Verdict) -> None:
    pool = _lock(tx, name)
    if pool and pool.network_check_id == check_id:
        _conclude(tx, pool, verdict)


def problem_of(pool: Pool) -> Message | None:
    """For its operator."""
    if pool.provider == "kubernetes" and not pool.is_network_checked:
        return Message("fleet.network_unchecked")
    return pool.network_problem


def admits(tx: Tx, pool: Pool, allocation: Allocation) -> bool:
    """Whether its pods may be made now. The caller has locked the pool."""
    if pool.provider != "kubernetes" or allocation.is_admitted:
        return True
    if not (pool.is_network_checked or pool.network_check_id or pool.deleted_at):
        # It was set up before there was a check.
        start_check(tx, pool, {})
    if not pool.is_network_checked:
        return False
    if pool.network_problem is None:
        return True
    # On such a network a pod reaches those on other machines too, so the whole pool takes turns.
    for other in tx.scalars(select(Allocation).filter_by(pool=pool.name)):
        is_earlier = (other.since, other.id) < (allocation.since, allocation.id)
        is_ahead = other.is_admitted or (is_earlier and other.state == AllocationState.CREATING)
        if is_ahead and other.org_id != allocation.org_id:
            return False
    return True


def update_policies(tx: Tx) -> None:
    """A sweep brings those of running attempts up to date."""
    for name in tx.scalars(select(Pool.name).filter_by(provider="kubernetes")).all():
        outbox.restart(tx, outbox.SWEEP_POOL, name)


def wake_waiting(tx: Tx, pool: Pool) -> None:
    waiting = select(Allocation.id).filter_by(pool=pool.name, is_admitted=False)
    for allocation_id in tx.scalars(waiting).all():
        outbox.restart(tx, outbox.ADVANCE_ALLOCATION, allocation_id)


def _conclude(tx: Tx, pool: Pool, verdict: Verdict) -> None:
    pool.is_network_checked, pool.network_problem = True, verdict.problem
    pool.network_check_id = None
    outbox.finish(tx, outbox.CHECK_NETWORK, pool.name)
    wake_waiting(tx, pool)
    tx.wake(bus.SCHEDULER)


def _lock(tx: Tx, name: str) -> Pool | None:
    return tx.get(Pool, name, with_for_update={"key_share": True}, populate_existing=True)
