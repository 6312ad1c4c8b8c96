"""What an operator sees of nodes and does to them: cordon, drain, resume and remove."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import func, select

from gardu import models as answers
from gardu.messages import Message
from gardu_server.core import bus
from gardu_server.core.errors import Conflict, NotFound
from gardu_server.core.ids import new_id
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.core.translation import translate
from gardu_server.fleet import allocations, machines, nodes, protections
from gardu_server.fleet.models import Claim, Node, Pool
from gardu_server.fleet.nodes import Location, NodeState
from gardu_server.identity import audit
from gardu_server.identity.permissions import Caller

_IS_PRESENT = Node.state != NodeState.REMOVED


class NodeSummary(NamedTuple):
    name: str
    state: str
    is_faulty: bool
    gpu_type: str | None
    gpus: int
    busy_devices: set[int]
    place: Sequence[str | None]  # Its region, fabric, leaf and NVLink domain.


def get(tx: Tx, caller: Caller, name: str) -> answers.Node:
    return views(tx, [_named(tx, caller, name)])[0]


def list_nodes(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[answers.Node]:
    caller.require_admin()
    rows = paginate(tx, select(Node).where(_IS_PRESENT), Node.name, paging)
    return Rows(views(tx, rows.items), rows.next_cursor)


def set_location(tx: Tx, caller: Caller, name: str, location: Location) -> answers.Node:
    node = _locked(tx, caller, name)
    if node.pool and tx.get_one(Pool, node.pool).is_single_use:
        raise Conflict(Message("fleet.pool_places_itself", pool=node.pool))
    node.fabric, node.leaf, node.nvlink_domain = location
    return _changed(tx, caller, node, "topology_set", **location._asdict())


def cordon(tx: Tx, caller: Caller, name: str) -> answers.Node:
    node = _locked(tx, caller, name)
    node.is_cordoned = True
    return _changed(tx, caller, node, "cordoned")


def drain(tx: Tx, caller: Caller, name: str) -> answers.Node:
    node = _locked(tx, caller, name)
    node.is_cordoned = node.is_draining = True
    return _changed(tx, caller, node, "drained")


def resume(tx: Tx, caller: Caller, name: str) -> answers.Node:
    node = _locked(tx, caller, name)
    node.is_cordoned = node.is_draining = False
    node.retry_at = None
    if node.fault:
        node.self_test_id = node.self_test_id or new_id("test")
    return _changed(tx, caller, node, "resumed")


def remove(tx: Tx, caller: Caller, name: str, *, even_if_busy: bool = False) -> answers.Node:
    """Revoke its credential. A pool's machine is ended, and its node stays on standby."""
    node = _locked(tx, caller, name)
    if node.attempt_id or nodes.in_use(tx, Node.id == node.id):
        if node.state == NodeState.STANDBY:
            raise Conflict(Message("fleet.node_is_placeholder", node=node.name))
        if not even_if_busy:
            raise Conflict(Message("fleet.node_is_busy", node=node.name))
    if node.pool and node.machine is not None:
        # Or the pool would hand a new credential straight back to the same machine.
        is_fixed = tx.get_one(Pool, node.pool).has_fixed_hosts
        node.is_cordoned = node.is_cordoned or is_fixed or node.state == NodeState.STANDBY
        if node.allocation_id:
            allocations.end(tx, node.allocation_id)
    else:
        nodes.revoke(tx, node, NodeState.REMOVED)
        node.pool = None
    return _changed(tx, caller, node, "revoked" if even_if_busy else "removed")


def views(tx: Tx, found: Sequence[Node]) -> list[answers.Node]:
    counts = select(Claim.node_id, func.count()).where(
        Claim.node_id.in_([node.id for node in found])
    )
    in_use = dict(tx.execute(counts.group_by(Claim.node_id)).all())
    busy_ids = nodes.in_use(tx, Node.is_draining.is_(True))
    one_org = machines.for_one_org(tx)
    single_use = set(tx.scalars(select(Pool.name).where(Pool.is_single_use)))
    return [
        _view(
            node,
            node.gpus if node.attempt_id else in_use.get(node.id, 0),
            _state(node, is_busy=bool(node.attempt_id) or node.id in busy_ids),
            protections.describe(node, one_org.get(node.id), node.pool in single_use),
        )
        for node in found
    ]


def list_by_topology(tx: Tx, caller: Caller) -> list[NodeSummary]:
    """Every node, with only the columns that a map of the fleet needs."""
    caller.require_admin()
    busy = defaultdict(set)
    for node_id, device in tx.connection().execute(select(Claim.node_id, Claim.device)):
        busy[node_id].add(device)
    topology = Node.region, Node.fabric, Node.leaf, Node.nvlink_domain
    flags = Node.self_test_id, Node.is_draining, Node.is_cordoned, Node.fault, Node.is_retired
    query = select(Node.id, Node.name, Node.state, Node.gpu_type, Node.gpus, *topology, *flags)
    query = query.where(_IS_PRESENT, Node.attempt_id.is_(None)).order_by(*topology, Node.name)
    summaries, busy_ids = [], nodes.in_use(tx, Node.is_draining.is_(True))
    for node in tx.connection().execute(query):
        devices = busy[node.id]
        location = node.region, node.fabric, node.leaf, node.nvlink_domain
        state = _state(node, is_busy=node.id in busy_ids)
        basics = node.name, state, bool(node.fault), node.gpu_type, node.gpus
        summaries.append(NodeSummary(*basics, devices, location))
    return summaries


def _state(node: Any, *, is_busy: bool) -> str:
    if node.state in (NodeState.READY, NodeState.STANDBY):
        if node.self_test_id:
            return "testing"
        if node.is_draining:
            return "draining" if is_busy else "drained"
        if node.is_cordoned or node.fault or node.is_retired:
            return "cordoned"
    return str(node.state)


def _view(node: Node, gpus_in_use: int, state: str, isolation: dict[str, Any]) -> answers.Node:
    reason = node.fault or node.boot_error
    if reason is None and node.is_retired:
        reason = Message("fleet.pool_has_shrunk")
    shown = {
        "gpus_in_use": gpus_in_use,
        "state": state,
        "reason": reason and translate(reason),
        "cpus": node.allocatable_millicpus and node.allocatable_millicpus / 1000,
        "memory_mib": node.allocatable_memory_mib,
    }
    return answers.Node.model_validate(vars(node) | shown | isolation)


def _named(tx: Tx, caller: Caller, name: str) -> Node:
    caller.require_admin()
    node = tx.scalar(select(Node).where(_IS_PRESENT, Node.name == name.lower()))
    if node is None:
        raise NotFound(Message("fleet.noun_node"))
    return node


def _locked(tx: Tx, caller: Caller, name: str) -> Node:
    node = _named(tx, caller, name)
    nodes.lock(tx, Node.attempt_id == node.attempt_id if node.attempt_id else Node.id == node.id)
    return node


def _changed(tx: Tx, caller: Caller, node: Node, action: str, **details: object) -> answers.Node:
    audit.record(tx, caller.actor, f"node.{action}", None, node.id, name=node.name, **details)
    tx.wake(bus.WATCHDOG, bus.SCHEDULER, bus.node_topic(node.id))
    return views(tx, [node])[0]
