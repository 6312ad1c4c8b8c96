"""The nodes as the scheduler sees them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from sqlalchemy import Executable, bindparam, case, func, select

from gardu_server.core.platform import Tx
from gardu_server.fleet import machines, nodes
from gardu_server.fleet.models import Claim, Node, Pool
from gardu_server.fleet.nodes import NodeState
from gardu_server.fleet.topology import Fleet, Host, Links

# Not a node that is made for one attempt: its GPUs are counted on a placeholder.
IN_FLEET = (
    Node.state != NodeState.REMOVED,
    Node.gpu_type.is_not(None),
    Node.attempt_id.is_(None),
    ~Node.is_retired,
)
_IS_CORDONED = Node.is_cordoned | Node.is_retired | Node.fault.is_not(None)
_IS_READY = (Node.state == NodeState.READY) & Node.connection_id.is_not(None)
_IS_BOOTING = (Node.state == NodeState.PROVISIONING) & Node.allocation_id.is_not(None)
_MAY_BOOT = (
    (Node.state == NodeState.STANDBY)
    & (Node.retry_at.is_(None) | (Node.retry_at <= bindparam("now")))
    & (Pool.retry_at.is_(None) | (Pool.retry_at <= bindparam("now")))
)
TAKES_WORK = ~_IS_CORDONED & (_IS_READY | _IS_BOOTING | _MAY_BOOT)
# A job with no GPU must not start a rented machine, nor keep one up, at a processor's price.
_IS_RENTED = Node.machine.is_not(None) & Pool.has_fixed_hosts.is_(False)
_HOSTS = (
    select(case((_IS_RENTED, None), else_=Node.spare_millicpus), Node.spare_memory_mib)
    .add_columns(Node.id, Node.gpu_type, Node.region, Node.gpus)
    .add_columns(Node.fabric, Node.leaf, Node.nvlink_domain, Node.wiring, Node.state)
    .add_columns(Node.takes_images, Pool.is_exclusive, Pool.powered_gpus, Pool.is_single_use)
    .add_columns(Pool.name, nodes.MOUNT_ID, Node.runtime, Node.missing_protections.is_not(None))
    .add_columns(func.coalesce(Node.allocatable_millicpus, 0))
    .add_columns(func.coalesce(Node.allocatable_memory_mib, 0))
    .add_columns(Node.has_network, Node.has_gang_network)
    .outerjoin(Pool)
    .where(*IN_FLEET)
    .order_by(Node.name)
)
_USABLE = _HOSTS.where(TAKES_WORK)
_BY_ID = _HOSTS.where(Node.id.in_(bindparam("node_ids", expanding=True)))
_CHOSEN = (
    select(Node.id, Node.gpu_type, Node.gpus, Pool.name, Pool.powered_gpus, Claim.device)
    .select_from(Node)
    .outerjoin(Pool)
    .outerjoin(Claim)
    .where(Node.id.in_(bindparam("node_ids", expanding=True)), TAKES_WORK)
)


class Share(NamedTuple):
    """Some of one node's GPUs."""

    node_id: str
    devices: list[int]


def usable(tx: Tx, booked_ids: Collection[str] = ()) -> Fleet:
    """The nodes that can take work now or after a boot, as far as power budgets reach."""
    hosts, budgets = _hosts(tx, _USABLE, now=tx.now)
    for (pool, powered_gpus), ids in budgets.items():
        claimed: dict[str, int] = defaultdict(int)
        in_pool = select(Claim.node_id, Claim.device).join(Node).where(Node.pool == pool)
        for node_id, device in tx.execute(in_pool):
            claimed[node_id] |= 1 << device
        powered = _within_power_budget(
            [hosts.pop(id_) for id_ in ids], powered_gpus, claimed, booked_ids
        )
        hosts |= {host.id: host for host in powered}
    return _fleet(hosts)


def _within_power_budget(
    hosts: Sequence[Host], gpus: int, claimed: Mapping[str, int], booked_ids: Collection[str]
) -> list[Host]:
    """The hosts, cut down so that no more than `gpus` work even if every offered one is taken.

    To the scheduler the pool is simply that much smaller, so it needs no notion of power.
    """
    left = gpus - sum(mask.bit_count() for mask in claimed.values())
    offered = {}
    by_priority = sorted(
        hosts, key=lambda h: (h.id not in booked_ids, h.id not in claimed, h.is_cold)
    )
    for host in by_priority:
        count, claimed_mask = 0, claimed.get(host.id, 0)
        for device in range(host.gpus):
            if not claimed_mask >> device & 1:
                if left <= 0:
                    break
                left -= 1
            count += 1
        offered[host.id] = host._replace(gpus=count, unpowered_gpus=host.gpus - count)
    return [offered[host.id] for host in hosts if offered[host.id].gpus]


def present(tx: Tx) -> Fleet:
    """What the fleet could ever hold: a node that is lost or cordoned counts."""
    return _fleet(_hosts(tx, _HOSTS)[0])


def by_id(tx: Tx, node_ids: Collection[str]) -> Iterable[Host]:
    return _hosts(tx, _BY_ID, node_ids=list(node_ids))[0].values()


def are_still_free(tx: Tx, wanted: Iterable[tuple[str, Share]]) -> bool:
    """Each with its GPU type. It locks the nodes, so that none is ended as idle under a new job."""
    devices_by_node, types = defaultdict[str, list[int]](list), {}
    for gpu_type, (node_id, devices) in wanted:
        devices_by_node[node_id] += devices
        types[node_id] = gpu_type
    nodes.lock_by_id(tx, devices_by_node)
    seen, budgets = set(), defaultdict(set)
    rows = tx.rows(_CHOSEN, {"node_ids": list(devices_by_node), "now": tx.now}).all()
    for node_id, its_type, gpus, pool, powered_gpus, claimed_device in rows:
        devices = devices_by_node[node_id]
        if (
            claimed_device in devices
            or max(devices, default=0) >= gpus
            or its_type != types[node_id]
        ):
            return False
        seen.add(node_id)
        if powered_gpus is not None:
            budgets[pool, powered_gpus].add(node_id)
    for (pool, powered_gpus), ids in budgets.items():
        working = tx.scalar(select(func.count(Claim.device)).join(Node).where(Node.pool == pool))
        if (working or 0) + sum(len(devices_by_node[id_]) for id_ in ids) > powered_gpus:
            return False
    return seen == {*devices_by_node}


def out_of_service(tx: Tx, node_ids: Collection[str]) -> set[str]:
    """Those that are lost, removed or cordoned, and not merely between two connections."""
    is_out = ~((Node.state == NodeState.READY) | _IS_BOOTING | _MAY_BOOT) | _IS_CORDONED
    query = select(Node.id).outerjoin(Pool).where(Node.id.in_(node_ids), is_out)
    return set(tx.scalars(query, {"now": tx.now}))


def names_of(tx: Tx, node_ids: Collection[str]) -> dict[str, str]:
    return dict(tx.execute(select(Node.id, Node.name).where(Node.id.in_(node_ids))).all())


def regions(tx: Tx) -> list[str]:
    return sorted(tx.scalars(select(Node.region).where(*IN_FLEET).distinct()))


def hosts_by_cached_volume(tx: Tx, fleet: Fleet) -> dict[str, int]:
    """Each as a mask of the hosts' numbers."""
    hosts: dict[str, int] = defaultdict(int)
    cached = select(Node.id, Node.cached_volume_ids).filter_by(state=NodeState.READY)
    for node_id, volume_ids in tx.execute(cached):
        if node_id in fleet.number_of:
            for volume_id in volume_ids:
                hosts[volume_id] |= 1 << fleet.number_of[node_id]
    return hosts


def region_of(tx: Tx, node_id: str) -> str:
    return tx.get_one(Node, node_id).region


def _hosts(
    tx: Tx, query: Executable, **values: object
) -> tuple[dict[str, Host], dict[tuple[str, int], list[str]]]:
    """By id, and the ids under each pool's power budget."""
    hosts, budgets = {}, defaultdict(list)
    rows = tx.rows(query, values).all()
    one_org, mounts_by_pool = machines.for_one_org(tx), {}
    said_by_pool: dict[str, tuple[Any, ...]] = {}  # What its agents have, and can protect.
    for row in rows:
        pool, mount, _, has_said = row[-8:-4]
        if pool and mount is not None:
            mounts_by_pool[pool] = mount
        if pool and has_said:
            said_by_pool[pool] = max(tuple(row[-4:]), said_by_pool.get(pool, ()))
    for row in rows:
        # Unpacked, since a row's attributes are slow and this runs in every scheduler pass.
        *basics, wiring, state, takes_images, exclusive, powered_gpus, single_use = row[2:-8]
        (pool, mount, runtime, has_said), said = row[-8:-4], row[-4:]
        is_cold = state != NodeState.READY
        if single_use:
            mount = nodes.mount_of_pool(pool)
        elif is_cold and mount is None:  # Its machine will be made like the pool's others.
            mount = mounts_by_pool.get(pool)
        machine = one_org.get(basics[0])
        if is_cold and pool and not has_said:
            isolates = runtime != "process" and not (single_use and machine)
            said = said_by_pool.get(pool) or (None, None, isolates, isolates)
        traits = _links(wiring), is_cold, takes_images, bool(exclusive), 0, mount
        sharing = (machine.node_ids, machine.first_org_id) if machine else (None, None)
        host = Host._make((*basics, *traits, *said, *sharing, *row[:2]))
        hosts[host.id] = host
        if powered_gpus is not None:
            budgets[pool, powered_gpus].append(host.id)
    return hosts, budgets


def _fleet(hosts: Mapping[str, Host]) -> Fleet:
    # Neighbours together, so that single nodes fill one rack before they open the next.
    def order(h: Host) -> tuple[object, ...]:
        return h.is_cold, h.region, h.fabric or "", h.leaf or "", h.nvlink_domain or ""

    return Fleet(sorted(hosts.values(), key=order))


def _links(wiring: Mapping[str, list[int]] | None) -> Links:
    levels = ("nvlink", "pcie_switch", "numa")
    return tuple(_groups(tuple(wiring[level])) for level in levels) if wiring else ()


@lru_cache(maxsize=256)
def _groups(labels: tuple[int, ...]) -> tuple[int, ...]:
    groups: dict[int, int] = defaultdict(int)
    for device, label in enumerate(labels):
        groups[label] |= 1 << device
    return tuple(groups.values())
