"""Which nodes there are, whether they are alive, and which of their GPUs are claimed."""

from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from sqlalchemy import delete, func, select, update

from gardu import models as answers
from gardu.protocol import Hello
from gardu_server.accounts.access import Caller
from gardu_server.audit import service as audit
from gardu_server.core import bus
from gardu_server.core.errors import NotFound
from gardu_server.core.ids import new_id
from gardu_server.core.paging import Rows, Window, page_of
from gardu_server.core.platform import Tx
from gardu_server.fleet.models import Claim, Node


class NodeState(StrEnum):
    PROVISIONING = "provisioning"
    READY = "ready"
    LOST = "lost"
    REMOVED = "removed"


_PRESENT = select(Node).where(Node.state != NodeState.REMOVED)


class Location(NamedTuple):
    fabric: str | None = None
    leaf: str | None = None
    nvlink_domain: str | None = None


def claim(tx: Tx, attempt_id: str, node_id: str, devices: Sequence[int]) -> None:
    tx.add_all(Claim(node_id=node_id, device=device, attempt_id=attempt_id) for device in devices)


def release(tx: Tx, attempt_id: str) -> None:
    tx.change(delete(Claim).filter_by(attempt_id=attempt_id))
    tx.wake(bus.SCHEDULER)


def connect(tx: Tx, node_id: str, hello: Hello) -> str:
    """Record a new connection, which replaces any earlier one, and return its id."""
    connection_id = new_id("con")
    tx.change(
        update(Node)
        .where(Node.id == node_id, Node.state != NodeState.REMOVED)
        .values(
            hello.model_dump(exclude={"type"})
            | {"state": NodeState.READY, "connection_id": connection_id, "last_heard_at": tx.now}
        )
    )
    tx.wake(bus.SCHEDULER, bus.node_topic(node_id))
    return connection_id


def disconnect(tx: Tx, node_id: str, connection_id: str) -> None:
    tx.change(
        update(Node).filter_by(id=node_id, connection_id=connection_id).values(connection_id=None)
    )


def is_replaced(tx: Tx, node_id: str, connection_id: str) -> bool:
    """Whether the node has since been given up, or has connected again."""
    state, current = tx.execute(select(Node.state, Node.connection_id).filter_by(id=node_id)).one()
    return state != NodeState.READY or current not in (None, connection_id)


def note_heard(tx: Tx, heard_at: dict[str, datetime]) -> None:
    rows = [{"id": node_id, "last_heard_at": at} for node_id, at in sorted(heard_at.items())]
    tx.execute(update(Node), rows)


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


def unfit_claims(tx: Tx) -> list[tuple[str, str, bool]]:
    """Each attempt and node where the node is gone (True) or is being drained (False)."""
    is_gone = Node.state != NodeState.READY
    query = select(Claim.attempt_id, Claim.node_id, is_gone).join(Node)
    return list(tx.execute(query.where(is_gone | Node.is_draining).distinct()))


def _named(tx: Tx, caller: Caller, name: str) -> Node:
    caller.require_admin()
    node = tx.scalar(_PRESENT.filter_by(name=name.lower()))
    if node is None:
        raise NotFound("node")
    return node


def set_location(tx: Tx, caller: Caller, name: str, location: Location) -> answers.Node:
    node = _named(tx, caller, name)
    node.fabric, node.leaf, node.nvlink_domain = location
    audit.record(tx, caller.actor, "node.topology_set", None, node.id, **location._asdict())
    tx.wake(bus.SCHEDULER)
    return _views(tx, [node])[0]


def set_draining(tx: Tx, caller: Caller, name: str, is_draining: bool) -> answers.Node:
    node = _named(tx, caller, name)
    if node.is_draining != is_draining:
        node.is_draining = is_draining
        action = "node.drained" if is_draining else "node.resumed"
        audit.record(tx, caller.actor, action, None, node.id, name=node.name)
    tx.wake(bus.WATCHDOG, bus.SCHEDULER)
    return _views(tx, [node])[0]


def list_nodes(tx: Tx, caller: Caller, window: Window) -> Rows[answers.Node]:
    caller.require_admin()
    rows = page_of(tx, _PRESENT, Node.name, window)
    return Rows(_views(tx, rows.items), rows.next_cursor)


def _views(tx: Tx, found: Sequence[Node]) -> list[answers.Node]:
    counts = select(Claim.node_id, func.count()).where(
        Claim.node_id.in_([node.id for node in found])
    )
    in_use = dict(tx.execute(counts.group_by(Claim.node_id)).all())
    views = []
    for node in found:
        shown = {"gpus_in_use": in_use.get(node.id, 0), "state": node.state}
        if node.is_draining and node.state == NodeState.READY:
            shown["state"] = "draining" if node.id in in_use else "drained"
        views.append(answers.Node.model_validate(vars(node) | shown))
    return views
