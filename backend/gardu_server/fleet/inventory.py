"""The nodes as the scheduler sees them."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from sqlalchemy import Select, bindparam, select

from gardu_server.core.platform import Tx
from gardu_server.fleet.models import Claim, Node
from gardu_server.fleet.nodes import NodeState
from gardu_server.scheduling.policy.topology import Fleet, Host, Links

_TAKES_WORK = Node.state == NodeState.READY, Node.connection_id.is_not(None), ~Node.is_draining
_HOSTS = select(
    Node.id,
    Node.gpu_type,
    Node.region,
    Node.gpus,
    Node.fabric,
    Node.leaf,
    Node.nvlink_domain,
    Node.wiring,
).order_by(Node.name)
_USABLE = _HOSTS.where(*_TAKES_WORK)
_PRESENT = _HOSTS.where(Node.state != NodeState.REMOVED, Node.gpu_type.is_not(None))
_CHOSEN = (
    select(Node.id, Node.name, Node.address, Node.gpu_type, Node.gpus, Claim.device)
    .outerjoin(Claim)
    .where(Node.id.in_(bindparam("node_ids", expanding=True)), *_TAKES_WORK)
)


class Share(NamedTuple):
    """Some of one node's GPUs."""

    node_id: str
    name: str
    address: str
    devices: list[int]


def usable(tx: Tx) -> Fleet:
    """The nodes that can take work now."""
    return _fleet(tx, _USABLE)


def present(tx: Tx) -> Fleet:
    """What the fleet could ever hold: a node that is lost or still booting counts."""
    return _fleet(tx, _PRESENT)


def if_still_free(
    tx: Tx, gpu_type: str, devices_by_node: Mapping[str, list[int]]
) -> list[Share] | None:
    shares = {}
    rows = tx.execute(_CHOSEN, {"node_ids": list(devices_by_node)})
    for node_id, name, address, its_type, gpus, claimed_device in rows:
        devices = devices_by_node[node_id]
        if claimed_device in devices or max(devices) >= gpus or its_type != gpu_type:
            return None
        shares[node_id] = Share(node_id, name, address or "", devices)
    return [shares[id_] for id_ in devices_by_node] if len(shares) == len(devices_by_node) else None


def out_of_service(tx: Tx, node_ids: Collection[str]) -> set[str]:
    """Those that are lost, removed or draining, and not merely between two connections."""
    is_out = (Node.state != NodeState.READY) | Node.is_draining
    return set(tx.scalars(select(Node.id).where(Node.id.in_(node_ids), is_out)))


def names_of(tx: Tx, node_ids: Collection[str]) -> dict[str, str]:
    return dict(tx.execute(select(Node.id, Node.name).where(Node.id.in_(node_ids))).all())


def region_of(tx: Tx, node_id: str) -> str:
    return tx.scalars(select(Node.region).filter_by(id=node_id)).one()


def _fleet(tx: Tx, query: Select[*tuple[Any, ...]]) -> Fleet:
    hosts = [Host._make((*row, _links(wiring))) for *row, wiring in tx.execute(query)]
    # Neighbours together, so that single nodes fill one rack before they open the next.
    hosts.sort(key=lambda h: (h.region, h.fabric or "", h.leaf or "", h.nvlink_domain or ""))
    return Fleet(hosts)


def _links(wiring: Mapping[str, list[int]] | None) -> Links:
    levels = ("nvlink", "pcie_switch", "numa")
    return tuple(_groups(tuple(wiring[level])) for level in levels) if wiring else ()


@lru_cache(maxsize=256)
def _groups(labels: tuple[int, ...]) -> tuple[int, ...]:
    groups: dict[int, int] = defaultdict(int)
    for device, label in enumerate(labels):
        groups[label] |= 1 << device
    return tuple(groups.values())
