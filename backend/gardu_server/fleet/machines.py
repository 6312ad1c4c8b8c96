"""Which machines cannot keep organisations apart, and so serve one at a time."""

from collections import defaultdict
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

from sqlalchemy import bindparam, select
from sqlalchemy.orm import aliased

from gardu_server.core.platform import Tx
from gardu_server.fleet.models import Node, Pool
from gardu_server.fleet.nodes import LOCAL_POOL, NodeState

# Where Kubernetes ignores policies, a pod reaches those on any machine, so the pool counts as one.
_IS_ON_OPEN_NETWORK = Pool.network_problem.is_not(None) & Node.attempt_id.is_(None)
_IS_PRESENT = (Node.state != NodeState.REMOVED) & (
    Pool.is_single_use.is_not(True) | _IS_ON_OPEN_NETWORK
)
_OTHER = aliased(Node)
# One that has yet to boot is taken to be like its pool's others. The launch checks again.
_IS_EXPECTED_SAFE = (
    Node.state.in_([NodeState.STANDBY, NodeState.PROVISIONING])
    & Node.missing_protections.is_(None)
    & Node.pool.is_not(None)
    & Node.pool.in_(select(_OTHER.pool).where(_OTHER.is_protected, _OTHER.pool.is_not(None)))
)
# An agent uses the process runtime only when it is told to, which waives the rule.
_IS_UNSAFE = (
    Pool.is_for_first_org.is_(True)
    | _IS_ON_OPEN_NETWORK
    | (~Node.is_protected & Node.runtime.is_distinct_from("process") & ~_IS_EXPECTED_SAFE)
)
_NODES = (
    select(Node.id, Node.address, Node.host, Node.pool, Pool.is_for_first_org, Pool.first_org_id)
    .add_columns(Pool.is_single_use.label("is_single_use"))
    .outerjoin(Pool)
    .where(_IS_PRESENT)
)
_UNSAFE = _NODES.where(_IS_UNSAFE)
_BESIDE = _NODES.where(
    ~_IS_UNSAFE,
    Node.address.in_(bindparam("addresses", expanding=True))
    | Node.host.in_(bindparam("hosts", expanding=True))
    | (Node.pool == LOCAL_POOL),
)


class Machine(NamedTuple):
    node_ids: frozenset[str]
    is_for_first_org: bool
    first_org_id: str | None


def for_one_org(tx: Tx) -> dict[str, Machine]:
    """By node id. One that lacks nothing is here too, if it is beside one that does."""
    unsafe = tx.rows(_UNSAFE).all()
    if not unsafe:
        return {}
    addresses, hosts = {row.address for row in unsafe}, {row.host for row in unsafe}
    values = {"addresses": list(addresses - {None}), "hosts": list(hosts - {None})}
    rows = {row.id: row for row in (*unsafe, *tx.rows(_BESIDE, values))}
    ids_by_mark = defaultdict(list)
    for row in rows.values():
        for mark in _marks(row):
            ids_by_mark[mark].append(row.id)
    found: dict[str, Machine] = {}
    for row in unsafe:
        if row.id not in found:
            members = [rows[node_id] for node_id in _joined(row.id, rows, ids_by_mark)]
            first = next((member for member in members if member.is_for_first_org), None)
            node_ids = frozenset(member.id for member in members)
            machine = Machine(node_ids, first is not None, first.first_org_id if first else None)
            found |= dict.fromkeys(node_ids, machine)
    return found


def _marks(node: Any) -> list[Hashable]:
    """Nodes that have one of these in common are on one machine."""
    if node.is_single_use:
        return [("pool", node.pool)]
    marks = ("address", node.address), ("host", node.host), ("local", node.pool == LOCAL_POOL)
    return [(kind, value) for kind, value in marks if value]


def _joined(node_id: str, rows: dict[str, Any], ids_by_mark: dict[Hashable, list[str]]) -> set[str]:
    """All those on its machine. It uses up their marks."""
    found, to_visit = set(), [node_id]
    while to_visit:
        node_id = to_visit.pop()
        found.add(node_id)
        for mark in _marks(rows[node_id]):
            to_visit += ids_by_mark.pop(mark, ())
    return found


def keep_for_first_org(tx: Tx, org_id: str) -> bool:
    """Return whether the local pool is now this organisation's."""
    # The caller has locked nodes, so waiting for a pool's lock could deadlock.
    unlocked = select(Pool).filter_by(name=LOCAL_POOL)
    unlocked = unlocked.with_for_update(key_share=True, skip_locked=True)
    pool = tx.scalar(unlocked.execution_options(populate_existing=True))
    if pool is None:
        return False
    pool.first_org_id = pool.first_org_id or org_id
    return pool.first_org_id == org_id


def out_of_touch(tx: Tx, node_ids: Collection[str]) -> list[str]:
    """Those whose agents cannot be told to kill what the server has given up."""
    is_silent = (Node.state != NodeState.READY) | Node.connection_id.is_(None)
    return list(tx.scalars(select(Node.id).where(Node.id.in_(node_ids), is_silent)))
