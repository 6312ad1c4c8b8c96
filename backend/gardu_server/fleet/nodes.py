"""Whether nodes are alive and well, and which of their GPUs are claimed."""

from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from sqlalchemy import (
    ColumnElement,
    ColumnExpressionArgument,
    bindparam,
    case,
    delete,
    func,
    insert,
    select,
    union_all,
    update,
)

from gardu.messages import Message
from gardu.protocol.agent import CPU_TYPE, Condition, Hello, Protection
from gardu_server.core import bus, outbox
from gardu_server.core.ids import new_id
from gardu_server.core.platform import Tx
from gardu_server.fleet.models import Allocation, Claim, CpuClaim, Delivering, JoinToken, Node, Pool
from gardu_server.fleet.topology import ANY_MOUNT
from gardu_server.identity import audit

LOCAL_POOL = "local"  # The agents on the worker's own machine.


class NodeState(StrEnum):
    STANDBY = "standby"  # A pool's placeholder, with no machine yet.
    PROVISIONING = "provisioning"
    READY = "ready"
    LOST = "lost"
    STOPPING = "stopping"
    REMOVED = "removed"


class AllocationState(StrEnum):
    CREATING = "creating"
    BOOTING = "booting"
    UP = "up"
    ENDING = "ending"


class Location(NamedTuple):
    fabric: str | None = None
    leaf: str | None = None
    nvlink_domain: str | None = None


class Unfit(NamedTuple):
    """An attempt on a node that cannot go on serving it."""

    attempt_id: str
    node_id: str
    is_gone: bool
    is_draining: bool
    failure_code: str | None  # Why its machine did not come up.
    failure_message: Message | None


class Current(NamedTuple):
    name: str
    self_test_id: str | None
    keeps_files: bool


class Reachable(NamedTuple):
    address: str
    pool_image: str | None
    mount_id: str | None
    runtime: str | None
    has_network: bool
    has_gang_network: bool
    missing_protections: list[object] | None  # None from an agent of 0.1.0.


MOUNT_ID = case((Node.has_shared_dir, func.coalesce(Node.mount_id, ANY_MOUNT))).label("mount_id")
_IS_GONE = Node.state.in_([NodeState.LOST, NodeState.STOPPING, NodeState.REMOVED]) | (
    (Node.state == NodeState.PROVISIONING) & Node.allocation_id.is_(None)
)
_USES = union_all(
    *(select(table.attempt_id, table.node_id) for table in (Claim, CpuClaim, Delivering))
).subquery()
_UNFIT = [
    select(_USES.c.attempt_id, Node.id, _IS_GONE, Node.is_draining)
    .add_columns(Allocation.failure_code, Allocation.failure_message)
    .join(Node, serves)
    .outerjoin(Allocation)
    .where(_IS_GONE | Node.is_draining | Node.fault.is_not(None))
    .distinct()
    for serves in (Node.id == _USES.c.node_id, Node.attempt_id == _USES.c.attempt_id)
]
_LOCKING = (
    select(Node)
    .order_by(Node.id)
    .with_for_update(key_share=True)
    .execution_options(populate_existing=True)
)
_LOCK_BY_ID = _LOCKING.where(Node.id.in_(bindparam("node_ids", expanding=True)))
# Claims are inserted at once, so the session need not be flushed.
_RELEASE = (
    delete(Claim).filter_by(attempt_id=bindparam("attempt_id")).execution_options(autoflush=False)
)
_CURRENT = select(
    Node.name, Node.self_test_id, Node.connection_id, Node.keeps_files_until
).filter_by(id=bindparam("node_id"), state=NodeState.READY)
_REACHABLE = (
    select(Node.id, Node.address, Pool.image, MOUNT_ID)
    .add_columns(Node.runtime, Node.has_network, Node.has_gang_network, Node.missing_protections)
    .outerjoin(Pool)
    .where(Node.id.in_(bindparam("node_ids", expanding=True)))
    .where(Node.state == NodeState.READY, Node.fault.is_(None))
)


def lock(tx: Tx, *which: ColumnElement[bool]) -> Sequence[Node]:
    """Always in this order, and after any pool's lock, so that nothing deadlocks."""
    tx.flush()
    return tx.scalars(_LOCKING.where(*which)).all()


def lock_by_id(tx: Tx, node_ids: Collection[str]) -> None:
    tx.keep(tx.scalars(_LOCK_BY_ID, {"node_ids": list(node_ids)}))


def claim(tx: Tx, claims: Iterable[tuple[str, str, int]]) -> None:
    """Each is an attempt's id, a node's id and one of its GPUs."""
    names = "attempt_id", "node_id", "device"
    if rows := [dict(zip(names, each, strict=True)) for each in claims]:
        tx.change(insert(Claim), rows)


def claim_cpus(tx: Tx, attempt_id: str, node_ids: Iterable[str]) -> None:
    """For an attempt with no GPU."""
    tx.change(insert(CpuClaim), [{"attempt_id": attempt_id, "node_id": id_} for id_ in node_ids])


def release(tx: Tx, attempt_id: str, *, has_gpus: bool) -> None:
    if has_gpus:
        tx.change(_RELEASE, {"attempt_id": attempt_id})
    else:
        tx.change(delete(CpuClaim).filter_by(attempt_id=attempt_id))
    tx.wake(bus.SCHEDULER)


def begin_delivery(tx: Tx, attempt_id: str, node_ids: Iterable[str]) -> None:
    """These nodes count as in use after its release, so none is ended under its files."""
    tx.change(insert(Delivering), [{"attempt_id": attempt_id, "node_id": id_} for id_ in node_ids])


def end_delivery(tx: Tx, attempt_id: str) -> None:
    tx.change(delete(Delivering).filter_by(attempt_id=attempt_id))
    tx.wake(bus.SCHEDULER)  # Another organisation may be waiting for the machine.


def in_use(tx: Tx, *which: ColumnExpressionArgument[bool]) -> set[str]:
    """The ids of the nodes on which an attempt is placed, or delivers its files."""
    return set(tx.scalars(select(Node.id).where(Node.id.in_(select(_USES.c.node_id)), *which)))


def revoke(tx: Tx, node: Node, state: NodeState) -> None:
    """Its agent is turned away from now on, and gives up its jobs."""
    node.state, node.credential_hash, node.connection_id = state, None, None
    tx.change(delete(JoinToken).filter_by(for_node_id=node.id))
    tx.wake(bus.node_topic(node.id), bus.WATCHDOG)


def reset(node: Node, state: NodeState, pool: str | None) -> None:
    """The name passes to another machine, or to none."""
    node.state, node.pool = state, pool
    node.is_cordoned = node.is_draining = node.is_retired = False
    node.fault = node.self_test_id = node.boot_error = node.machine = node.gpu_type = None
    node.fabric = node.leaf = node.nvlink_domain = node.wiring = node.hardware = None
    node.address = node.host = None
    forget_protections(node)


def forget_protections(node: Node) -> None:
    """And its processors and memory: its next machine may be of another kind."""
    node.missing_protections = node.allocatable_millicpus = node.allocatable_memory_mib = None
    node.spare_millicpus = node.spare_memory_mib = None
    node.is_protected = node.has_network = node.has_gang_network = False


def connect(tx: Tx, node_id: str, hello: Hello) -> str:
    """Record a new connection, which replaces any earlier one, and return its id."""
    connection_id = new_id("con")
    for node in lock(tx, Node.id == node_id, Node.credential_hash.is_not(None)):
        is_new = node.state == NodeState.PROVISIONING
        node.state, node.connection_id, node.last_heard_at = NodeState.READY, connection_id, tx.now
        node.address, node.runtime, node.host = hello.address, hello.runtime, hello.host
        node.agent_version = hello.version
        node.takes_images, node.boot_error = hello.runtime == "container", None
        node.has_shared_dir, node.cached_volume_ids = hello.has_shared_dir, []
        node.mount_id = mount_of_pool(str(node.pool)) if node.attempt_id else hello.mount_id
        _record_protections(node, hello)
        mismatch = _mismatch(node, hello)
        if not mismatch:
            node.gpu_type, node.gpus = hello.gpu_type, hello.gpus
            node.wiring = hello.wiring.model_dump() if hello.wiring else None
            node.hardware = hello.hardware.model_dump() if hello.hardware else None
            node.host_memory_mib = hello.host_memory_mib
        _record_fault(tx, node, mismatch or hello.fault)
        if node.allocation_id and (node.attempt_id or (is_new and node.fault)):
            outbox.enqueue(tx, outbox.ADVANCE_ALLOCATION, node.allocation_id)
        elif node.allocation_id:
            allocation = tx.get_one(Allocation, node.allocation_id)
            allocation.state, allocation.has_been_up = AllocationState.UP, True
    tx.wake(bus.SCHEDULER, bus.node_topic(node_id))
    return connection_id


def _record_protections(node: Node, hello: Hello) -> None:
    missing, allocatable = hello.missing_protections, hello.allocatable
    node.missing_protections = None if missing is None else [one.model_dump() for one in missing]
    node.is_protected = missing == []
    given: set[Protection] = set()  # By the agent itself. In a pod, Kubernetes gives them.
    if missing is not None and hello.runtime in ("container", "sandbox"):
        given = set(Protection) - {one.protection for one in missing}
    node.has_network = Protection.NETWORK in given or (hello.runtime == "pod" and missing == [])
    node.has_gang_network = Protection.GANG_NETWORK in given
    node.allocatable_millicpus = round(allocatable.cpus * 1000) if allocatable else None
    node.allocatable_memory_mib = allocatable.memory_mib if allocatable else None
    node.spare_millicpus = round(hello.spare.cpus * 1000) if hello.spare else None
    node.spare_memory_mib = hello.spare.memory_mib if hello.spare else None


def _mismatch(node: Node, hello: Hello) -> Message | None:
    """A node that comes back with less than it had has lost a GPU, or its driver."""
    if node.gpu_type is None or (node.gpu_type, node.gpus) == (hello.gpu_type, hello.gpus):
        return None
    has_lost = node.gpu_type != CPU_TYPE and (hello.gpu_type == CPU_TYPE or hello.gpus < node.gpus)
    if not (has_lost or node.pool):
        return None
    expected = {"expected_gpus": node.gpus, "expected_type": node.gpu_type}
    return Message("fleet.wrong_gpus", gpus=hello.gpus, gpu_type=hello.gpu_type, **expected)


def record_condition(tx: Tx, node_id: str, hello: Hello, condition: Condition) -> None:
    found = lock(tx, Node.id == node_id)
    if not found:
        return
    [node], result = found, condition.self_test
    node.cached_volume_ids = condition.cached_volume_ids
    if result and result.id == node.self_test_id:
        node.self_test_id = None
        node.fault = _mismatch(node, hello) or result.problem
        action = "node.self_test_failed" if node.fault else "node.self_test_passed"
        _audit_fault(tx, node, action)
        tx.wake(bus.SCHEDULER)
    _record_fault(tx, node, condition.fault)


def _record_fault(tx: Tx, node: Node, fault: Message | None) -> None:
    if fault and not node.fault:
        node.fault = fault
        _audit_fault(tx, node, "node.cordoned")
        tx.wake(bus.WATCHDOG)


def _audit_fault(tx: Tx, node: Node, action: str) -> None:
    fault = node.fault and str(node.fault)  # An audit entry's details are data, in English.
    audit.record(tx, "system", action, None, node.id, name=node.name, fault=fault)


def disconnect(tx: Tx, node_id: str, connection_id: str) -> None:
    for node in lock(tx, Node.id == node_id, Node.connection_id == connection_id):
        node.connection_id = None
        if node.attempt_id and node.allocation_id:
            # Kubernetes may know that the job itself ended it.
            outbox.enqueue(tx, outbox.ADVANCE_ALLOCATION, node.allocation_id)


def if_current(tx: Tx, node_id: str, connection_id: str) -> Current | None:
    """None if the node has since been given up or has connected again."""
    found = tx.rows(_CURRENT, {"node_id": node_id}).first()
    if found is None or found.connection_id not in (None, connection_id):
        return None
    keeps_files = found.keeps_files_until is not None and found.keeps_files_until > tx.now
    return Current(found.name, found.self_test_id, keeps_files)


def mount_of_pool(pool: str) -> str:
    """Where each attempt gets nodes of its own, their mount is known by the pool."""
    return f"pool:{pool}"


def is_ready(tx: Tx, node_id: str) -> bool:
    return tx.scalar(select(Node.state).filter_by(id=node_id)) == NodeState.READY


def is_pod(tx: Tx, node_id: str) -> bool:
    return tx.scalar(select(Node.runtime).filter_by(id=node_id)) == "pod"


def is_rented(tx: Tx, node_id: str) -> bool:
    """Whether its disk goes when Gardu ends it: a cloud's machine, a pod or an allocation."""
    node = tx.get_one(Node, node_id)
    return node.allocation_id is not None and not tx.get_one(Pool, node.pool).has_fixed_hosts


def keep_files_until(tx: Tx, node_id: str, moment: datetime) -> None:
    """Until then it is not ended as idle."""
    for node in lock(tx, Node.id == node_id):
        node.keeps_files_until = max(moment, node.keeps_files_until or moment)


def reachable(tx: Tx, node_ids: Collection[str]) -> dict[str, Reachable]:
    """Those whose agents are connected and report no fault."""
    rows = tx.rows(_REACHABLE, {"node_ids": list(node_ids)}).all()
    return {node_id: Reachable(address or "", *rest) for node_id, address, *rest in rows}


def record_heard(tx: Tx, heard_at: dict[str, datetime]) -> None:
    heard = update(Node).where(Node.id == bindparam("node")).values(last_heard_at=bindparam("at"))
    tx.connection().execute(
        heard, [{"node": id_, "at": at} for id_, at in sorted(heard_at.items())]
    )


def heard_since(tx: Tx, moment: datetime) -> set[str]:
    """The names of the connected nodes that have spoken since then."""
    query = select(Node.name).where(Node.connection_id.is_not(None), Node.last_heard_at >= moment)
    return set(tx.scalars(query))


def silent_since(tx: Tx, moment: datetime) -> Sequence[str]:
    query = select(Node.id).where(Node.state == NodeState.READY, Node.last_heard_at < moment)
    return tx.scalars(query).all()


def mark_lost(tx: Tx, node_id: str, silent_since: datetime) -> None:
    tx.change(
        update(Node)
        .where(Node.id == node_id, Node.state == NodeState.READY, Node.last_heard_at < silent_since)
        .values(state=NodeState.LOST, connection_id=None)
    )
    tx.wake(bus.node_topic(node_id))


def unfit_in_use(tx: Tx) -> list[Unfit]:
    return [Unfit._make(row) for query in _UNFIT for row in tx.execute(query)]
