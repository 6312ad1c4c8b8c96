"""Pools: nodes that the worker makes, and keeps alive, through a provider."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from sqlalchemy import select

from gardu_server.accounts.access import SYSTEM
from gardu_server.core import outbox
from gardu_server.core.errors import Conflict
from gardu_server.core.ids import new_id
from gardu_server.core.platform import Tx
from gardu_server.fleet import joining
from gardu_server.fleet.models import Node, Pool
from gardu_server.fleet.nodes import NodeState

_REPROVISION_AFTER = timedelta(seconds=15)


@dataclass(frozen=True)
class Machine:
    name: str
    gpu_type: str
    gpus: int
    details: dict[str, Any]  # Only the pool's provider reads these.


@dataclass(frozen=True)
class Order:
    """What a provider needs to make or end one machine."""

    provider: str
    config: dict[str, Any]
    name: str
    details: dict[str, Any]
    join_token: str | None  # None when the machine is to be ended.


def define(
    tx: Tx, name: str, provider: str, config: dict[str, Any], machines: Sequence[Machine]
) -> None:
    """Make the pool consist of exactly these machines."""
    tx.merge(Pool(name=name, provider=provider, config=config))
    tx.flush()
    wanted = {machine.name for machine in machines}
    for node in tx.scalars(select(Node).filter_by(pool=name)).all():
        if node.name not in wanted and node.state != NodeState.REMOVED:
            node.state, node.credential_hash, node.connection_id = NodeState.REMOVED, None, None
            outbox.enqueue(tx, outbox.DESTROY_NODE, node.id)
    for machine in machines:
        node = tx.scalar(select(Node).filter_by(name=machine.name)) or Node(
            id=new_id("node"), name=machine.name, pool=name, state=NodeState.PROVISIONING
        )
        if node.pool != name:
            raise Conflict(f"A node '{machine.name}' has joined by hand; the pool needs that name.")
        if node.state == NodeState.REMOVED:
            node.state = NodeState.PROVISIONING
        node.gpu_type, node.gpus, node.region = machine.gpu_type, machine.gpus, tx.settings.region
        node.machine, node.provisioned_at = machine.details, tx.now
        tx.add(node)
        outbox.enqueue(tx, outbox.PROVISION_NODE, node.id)


def revive(tx: Tx) -> None:
    """Ask again for each pool node that was lost or never came up."""
    down = select(Node).where(
        Node.pool.is_not(None),
        Node.state.in_([NodeState.PROVISIONING, NodeState.LOST]),
        Node.provisioned_at <= tx.now - _REPROVISION_AFTER,
    )
    for node in tx.scalars(down.with_for_update(key_share=True, skip_locked=True)).all():
        node.provisioned_at = tx.now
        outbox.enqueue(tx, outbox.PROVISION_NODE, node.id)


def order_for(tx: Tx, node_id: str) -> Order | None:
    """What is to be done for the node as it stands now, whichever task asked."""
    node = tx.get(Node, node_id)
    if node is None or node.pool is None:
        return None
    pool = tx.get_one(Pool, node.pool)
    token = None
    if node.state != NodeState.REMOVED:
        token = joining.create_token(tx, SYSTEM, node.region, for_node_id=node.id).token
    return Order(pool.provider, pool.config, node.name, node.machine or {}, token)
