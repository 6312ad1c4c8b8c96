"""The nodes as the planner sees them."""

import re

from sqlalchemy import case, func, select

from gardu.planner.hardware import CPU, GPUS, Gpu
from gardu.planner.market import Stock
from gardu_server.core.platform import Tx
from gardu_server.fleet import inventory
from gardu_server.fleet.models import Claim, Node, Pool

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


def known(tx: Tx) -> list[Stock]:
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
