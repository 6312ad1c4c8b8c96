"""The fleet's size through time, which utilisation is measured against."""

from collections import Counter
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import func, select, tuple_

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
