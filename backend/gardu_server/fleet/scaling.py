"""Keeps each pool at its minimum, and ends machines that idle.

Growing for a job needs nothing here: the scheduler places it on standby nodes, which starts them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial

from sqlalchemy import ColumnElement, select

from gardu_server.core import outbox
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.fleet import allocations, nodes, pools
from gardu_server.fleet.models import Allocation, Node, Pool
from gardu_server.fleet.nodes import AllocationState, NodeState

_LAST_SWEEP_TIMEOUT = timedelta(hours=1)
_Action = Callable[[], object]


def resize(platform: Platform, booked_from: Mapping[str, datetime]) -> None:
    """`booked_from` says when each node's next reservation begins, so that it is up by then."""
    with platform.read() as tx:
        due = []
        for pool in tx.scalars(select(Pool)).all():
            members = tx.scalars(select(Node).where(*_members_of(pool))).all()
            if any(_actions(tx, pool, members, booked_from)):
                due.append(pool.name)
    for name in due:
        with suppress_and_log("scaling", pool=name), platform.write() as tx:
            if locked := pools.lock(tx, name):
                members = nodes.lock(tx, *_members_of(locked))
                for action in list(_actions(tx, locked, members, booked_from)):
                    action()


def record_sweep(tx: Tx, name: str, *, is_clean: bool) -> None:
    pool = pools.lock(tx, name)
    outbox.finish(tx, outbox.SWEEP_POOL, name)
    if pool and pool.deleted_at and not tx.scalar(select(Node.id).filter_by(pool=name).limit(1)):
        if is_clean or tx.now - pool.deleted_at > _LAST_SWEEP_TIMEOUT:
            tx.delete(pool)
        else:
            pool.sweep_due_at = tx.now + timedelta(minutes=1)


def _members_of(pool: Pool) -> tuple[ColumnElement[bool], ...]:
    return Node.pool == pool.name, Node.machine.is_not(None), Node.attempt_id.is_(None)


def _actions(
    tx: Tx, pool: Pool, members: Sequence[Node], booked_from: Mapping[str, datetime]
) -> Iterator[_Action]:
    """Yielded and not done, so that a read transaction can tell whether a write is needed."""
    now = tx.now
    if pool.sweep_due_at <= now and not (pool.deleted_at and members):
        yield partial(_sweep, tx, pool)
    busy = nodes.in_use(tx, Node.pool == pool.name)
    busy |= {node.id for node in members if _keeps_files(node, now)}
    soon = now + timedelta(seconds=pool.boot_seconds)
    spare = sum(_is_in_service(node) and _has_machine(node) for node in members) - pool.min_nodes
    for node in members:
        is_booked = _is_in_service(node) and node.id in booked_from and booked_from[node.id] <= soon
        is_wanted = is_booked or node.self_test_id is not None
        if node.is_retired and node.id not in busy:
            if node.state != NodeState.STOPPING:
                yield partial(_retire, tx, node)
        elif node.state == NodeState.STANDBY:
            may_boot = not pool.is_single_use and all(
                at is None or at <= now for at in (node.retry_at, pool.retry_at)
            )
            if may_boot and (is_wanted or (spare < 0 and _is_in_service(node))):
                spare += _is_in_service(node)
                yield partial(allocations.start, tx, node)
        elif not _has_machine(node) or node.allocation_id is None:
            continue
        elif node.id in busy or is_wanted:
            if node.idle_since:
                yield partial(setattr, node, "idle_since", None)
        elif node.idle_since is None:
            yield partial(setattr, node, "idle_since", now)
        elif _may_end(pool, node, spare, (now - node.idle_since).total_seconds()):
            spare -= _is_in_service(node)
            yield partial(allocations.end, tx, node.allocation_id)
        # An operator who is repairing a machine must be able to keep its agent stopped.
        is_under_repair = pool.has_fixed_hosts and not (_is_in_service(node) or is_wanted)
        if node.state == NodeState.LOST and node.allocation_id and not is_under_repair:
            allocation = tx.get_one(Allocation, node.allocation_id)
            if allocation.state == AllocationState.UP:
                yield partial(_restart_if_up, tx, allocation)


def _keeps_files(node: Node, now: datetime) -> bool:
    return (
        _has_machine(node) and node.keeps_files_until is not None and node.keeps_files_until > now
    )


def _has_machine(node: Node) -> bool:
    return node.state in (NodeState.PROVISIONING, NodeState.READY, NodeState.LOST)


def _is_in_service(node: Node) -> bool:
    return not (node.is_cordoned or node.fault or node.is_retired)


def _may_end(pool: Pool, node: Node, spare: int, idle_seconds: float) -> bool:
    if node.state == NodeState.READY and node.runtime != pools.runtime_of(pool):
        return True  # The pool has changed, perhaps away from `process`.
    if idle_seconds < pool.idle_seconds:
        return False
    # The operator's own machine stays up to be looked at. A rented one only costs money.
    return spare > 0 if _is_in_service(node) else not pool.has_fixed_hosts


def _restart_if_up(tx: Tx, allocation: Allocation) -> None:
    if allocation.state == AllocationState.UP:
        allocations.restart(tx, allocation)


def _retire(tx: Tx, node: Node) -> None:
    if node.allocation_id:
        allocations.end(tx, node.allocation_id)
    else:
        nodes.reset(node, NodeState.REMOVED, None)


def _sweep(tx: Tx, pool: Pool) -> None:
    pause_seconds = 2 if pool.deleted_at else tx.settings.sweep_seconds
    pool.sweep_due_at = tx.now + timedelta(seconds=pause_seconds)
    outbox.enqueue(tx, outbox.SWEEP_POOL, pool.name)
