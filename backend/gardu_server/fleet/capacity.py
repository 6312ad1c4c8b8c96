"""How much the fleet has: now, through time for utilisation, and by kind for the planner."""

import re
from collections import Counter
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import case, func, select, tuple_

from gardu.planner.hardware import CPU, GPUS, Gpu
from gardu.planner.market import Stock
from gardu_server.core.platform import Platform, Tx
from gardu_server.fleet import inventory
from gardu_server.fleet.models import Capacity, Claim, Node, Pool
from gardu_server.fleet.nodes import NodeState

# A cloud machine that is not running costs nothing. The operator's own counts even when it is off.
_EXISTS = (Node.state != NodeState.STANDBY) | Pool.is_single_use | Pool.has_fixed_hosts
_GPUS = (
    select(Node.gpu_type, func.sum(Node.gpus))
    .outerjoin(Pool)
    .where(*inventory.IN_FLEET, _EXISTS)
    .group_by(Node.gpu_type)
)
_MEMORY_MIB = func.max(Node.hardware["memory_mib"].as_integer())
_PORTS = func.max(Node.hardware["infiniband"].as_string())
_TRAITS = Node.gpu_type, Node.region, Node.fabric, Node.gpus, Pool.is_exclusive, Pool.powered_gpus
_CLAIMS = select(func.count()).where(Claim.node_id == Node.id).scalar_subquery()
_STOCKS = (
    select(*_TRAITS, func.count(), _MEMORY_MIB, func.max(Node.host_memory_mib))
    .add_columns(func.sum(case((inventory.TAKES_WORK, Node.gpus - _CLAIMS), else_=0)))
    .add_columns(_PORTS)
    .select_from(Node)
    .outerjoin(Pool)
    .where(*inventory.IN_FLEET, Node.gpus > 0)
    .group_by(*_TRAITS)
    .order_by(func.count().desc(), *_TRAITS)
)


class Counts(NamedTuple):
    nodes_by_state: dict[str, int]
    faulty_nodes: int
    gpus: dict[str, int]  # By type.
    claimed_gpus: dict[str, int]


def now(tx: Tx) -> Counts:
    by_state = select(Node.state, func.count()).where(*inventory.IN_FLEET).group_by(Node.state)
    claims = select(Node.gpu_type, func.count()).join_from(Claim, Node).group_by(Node.gpu_type)
    gpus = _present(tx)
    return Counts(
        {NodeState.READY: 0, NodeState.LOST: 0, **dict(tx.execute(by_state).all())},
        tx.scalar(select(func.count(Node.fault)).where(*inventory.IN_FLEET)) or 0,
        gpus,
        dict.fromkeys(gpus, 0) | {str(gpu_type): count for gpu_type, count in tx.execute(claims)},
    )


def _present(tx: Tx) -> dict[str, int]:
    return {str(gpu_type): int(gpus) for gpu_type, gpus in tx.execute(_GPUS)}


def record(platform: Platform) -> None:
    with platform.read() as tx:
        at, present = tx.now, _present(tx)
        known = _gpus_at(tx, at)
    changed = [name for name in {*present, *known} if present.get(name, 0) != known.get(name)]
    if changed:
        with platform.write() as tx:
            for name in changed:
                tx.insert_if_absent(Capacity, gpu_type=name, since=at, gpus=present.get(name, 0))


def gpu_seconds_by_type(tx: Tx, start: datetime, end: datetime) -> Counter[str]:
    gpus, gpu_seconds = Counter(_gpus_at(tx, start)), Counter[str]()
    for gpu_type, count in gpus.items():
        gpu_seconds[gpu_type] = round(count * (end - start).total_seconds())
    changes = select(Capacity).where(Capacity.since > start, Capacity.since < end)
    for change in tx.scalars(changes.order_by(Capacity.since)):
        more_gpus, gpus[change.gpu_type] = change.gpus - gpus[change.gpu_type], change.gpus
        gpu_seconds[change.gpu_type] += round(more_gpus * (end - change.since).total_seconds())
    return +gpu_seconds


def _gpus_at(tx: Tx, moment: datetime) -> dict[str, int]:
    latest = select(Capacity.gpu_type, func.max(Capacity.since)).where(Capacity.since <= moment)
    query = select(Capacity.gpu_type, Capacity.gpus).where(
        tuple_(Capacity.gpu_type, Capacity.since).in_(latest.group_by(Capacity.gpu_type))
    )
    return dict(tx.execute(query).all())


def stocks(tx: Tx) -> list[Stock]:
    """Those of a type in the catalogue: the largest fabric of each size of node in each region."""
    rows = tx.execute(_STOCKS, {"now": tx.now}).all()
    has_regions = len({row.region for row in rows}) > 1
    found: dict[tuple[str, str, int], Stock] = {}
    for gpu_type, region, _, gpus, is_exclusive, powered_gpus, nodes, *rest in rows:
        gpu_mib, host_mib, free_gpus, ports = rest
        if gpu_type not in GPUS or (gpu_type, region, gpus) in found:
            continue
        if powered_gpus is not None:
            nodes = min(nodes, max(powered_gpus // gpus, 1))
        found[gpu_type, region, gpus] = Stock(
            _sized(gpu_type, gpu_mib, host_mib, gpus) or GPUS[gpu_type],
            region if has_regions else None,
            gpus,
            nodes,
            int(free_gpus),
            bool(is_exclusive),
            ports and sum(map(float, re.findall(r"at ([0-9]+(?:\.[0-9]+)?) Gbit/s", ports))),
        )
    return list(found.values())


def largest_gpu(tx: Tx, gpu_type: str, gpus_per_node: int) -> Gpu | None:
    """The most memory that one of a job's ranks could get. None if nothing says."""
    query = select(_MEMORY_MIB, func.max(Node.host_memory_mib)).where(*inventory.IN_FLEET)
    gpu_mib, host_mib = tx.execute(query.where(Node.gpu_type == gpu_type)).one()
    listed = GPUS.get(gpu_type) if gpu_type != CPU else None
    return _sized(gpu_type, gpu_mib, host_mib, gpus_per_node) or listed


def _sized(gpu_type: str, gpu_mib: int | None, host_mib: int | None, ranks: int) -> Gpu | None:
    """With the memory that its nodes report. One that is not listed has only that to go by."""
    gpu = GPUS.get(gpu_type) or GPUS["l40s"]._replace(name=gpu_type)
    if gpu_type == CPU or gpu.is_unified:
        return gpu._replace(memory_gib=host_mib / 1024 / ranks) if host_mib else None
    return gpu._replace(memory_gib=gpu_mib / 1024) if gpu_mib else None
