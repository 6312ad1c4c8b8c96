"""Asks for machines and gives them up. `provisioning` turns that into calls to a provider."""

import re
import secrets
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import select

from gardu_server.core import outbox
from gardu_server.core.ids import new_id
from gardu_server.core.platform import Tx
from gardu_server.fleet import nodes
from gardu_server.fleet.models import Allocation, Installation, Node, Pool
from gardu_server.fleet.nodes import AllocationState, NodeState

# A machine whose job never started waits only this long for another.
_UNUSED_IDLE_SECONDS = 10


class JobInfo(NamedTuple):
    """What a gang's provider is told of the job."""

    job_id: str
    org_id: str
    gpus_per_node: int
    image: str | None
    is_exclusive: bool
    longest_seconds: int | None
    resume_from: str | None = None
    millicpus: int | None = None  # For each node, as is the memory.
    memory_mib: int | None = None
    max_mbit_per_s: int | None = None
    writable_volume_ids: Sequence[str] = ()


class Agent(NamedTuple):
    """Who runs a node's part of an attempt."""

    node_id: str
    name: str


def ensure_agents(
    tx: Tx, attempt_id: str, job: JobInfo, node_ids: Sequence[str]
) -> tuple[list[Agent], int]:
    """See that these locked nodes have agents. Return them, and how long they may take to boot."""
    placed = [tx.get_one(Node, node_id) for node_id in node_ids]
    cold = [node for node in placed if node.state != NodeState.READY]
    pools = [tx.get_one(Pool, node.pool) for node in cold]
    if pools and pools[0].is_single_use:
        placed = _new_gang(tx, attempt_id, job, placed)
    else:
        for node in placed:
            if node.idle_since:
                node.idle_since = None
            if node.state == NodeState.STANDBY:
                start(tx, node)
    boot_seconds = max((pool.boot_seconds for pool in pools), default=0)
    return [Agent(node.id, node.name) for node in placed], boot_seconds


def start(tx: Tx, node: Node) -> None:
    node.allocation_id = _new(tx, node.pool, None).id
    node.state, node.idle_since = NodeState.PROVISIONING, None


def restart(tx: Tx, allocation: Allocation) -> None:
    """Have the provider make sure again that the machine exists and runs an agent."""
    allocation.state, allocation.since = AllocationState.CREATING, tx.now
    _enqueue(tx, allocation)


def end(tx: Tx, allocation_id: str) -> None:
    members = nodes.lock(tx, Node.allocation_id == allocation_id)
    allocation = tx.get(Allocation, allocation_id, populate_existing=True)
    if allocation and allocation.state != AllocationState.ENDING:
        allocation.state, allocation.since = AllocationState.ENDING, tx.now
        for node in members:
            nodes.revoke(tx, node, NodeState.STOPPING)
        _enqueue(tx, allocation)


def end_gang(tx: Tx, attempt_id: str) -> bool:
    """Return False if it is ending already."""
    live = select(Node.allocation_id).filter_by(attempt_id=attempt_id)
    allocation_id = tx.scalar(live.where(Node.state != NodeState.STOPPING))
    if allocation_id:
        end(tx, allocation_id)
    return allocation_id is not None


def end_soon(tx: Tx, node_ids: Sequence[str]) -> None:
    """Have these machines end soon, or a gang that is never whole would keep them, unbilled."""
    for node in nodes.lock(tx, Node.id.in_(node_ids), Node.allocation_id.is_not(None)):
        idle_seconds = max(0, tx.get_one(Pool, node.pool).idle_seconds - _UNUSED_IDLE_SECONDS)
        node.idle_since = tx.now - timedelta(seconds=idle_seconds)


def strays_among(tx: Tx, names: Sequence[str]) -> set[str]:
    """Those that this installation made and has no row for."""
    mark = tx.scalar(select(Installation.mark))
    ours = {name for name in names if re.fullmatch(f"gardu-{mark}-[0-9a-f]{{10}}", name)}
    known = select(Allocation.id).union(select(Pool.network_check_id))
    return ours - set(tx.scalars(known))


def new_machine_id(tx: Tx) -> str:
    return f"gardu-{tx.get_one(Installation, 1).mark}-{secrets.token_hex(5)}"


def _new(tx: Tx, pool: str | None, job: JobInfo | None) -> Allocation:
    allocation = Allocation(id=new_machine_id(tx), pool=pool, job=job and job._asdict())
    restart(tx, allocation)
    tx.add(allocation)
    tx.flush()
    return allocation


def _new_gang(tx: Tx, attempt_id: str, job: JobInfo, placeholders: Sequence[Node]) -> list[Node]:
    first = placeholders[0]
    allocation = _new(tx, first.pool, job)
    gang = [
        Node(
            id=new_id("node"),
            name=f"{first.pool}-{allocation.id[-10:]}-{rank}",
            state=NodeState.PROVISIONING,
            region=first.region,
            gpu_type=first.gpu_type,
            gpus=job.gpus_per_node,
            pool=first.pool,
            machine={},
            allocation_id=allocation.id,
            attempt_id=attempt_id,
        )
        for rank in range(len(placeholders))
    ]
    tx.add_all(gang)
    return gang


def _enqueue(tx: Tx, allocation: Allocation) -> None:
    outbox.restart(tx, outbox.ADVANCE_ALLOCATION, allocation.id)
