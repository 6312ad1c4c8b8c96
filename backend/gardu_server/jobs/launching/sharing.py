"""Checks that jobs may join the others on their nodes, as the database has it now."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import bindparam, select

from gardu.protocol.agent import Phase
from gardu_server.core import leases
from gardu_server.core.platform import Tx
from gardu_server.fleet import inventory, machines, spare
from gardu_server.fleet.topology import ROUNDING
from gardu_server.jobs.models import Attempt, AttemptNode, Job

_USUAL_DELIVERY = timedelta(minutes=1)  # A guess, for the plans of those who wait.
_THERE = (
    select(Attempt.id, Attempt.launched_at, Attempt.freed_at)
    .add_columns(
        AttemptNode.agent_id, Attempt.org_id, Job.gpus_per_node, Job.millicpus, Job.memory_mib
    )
    .join_from(AttemptNode, Attempt)
    .join(Job)
    .where(AttemptNode.agent_id.in_(bindparam("node_ids", expanding=True)))
    .where(AttemptNode.phase < Phase.DONE)
)


class Use(NamedTuple):
    """What a job takes of one node."""

    node_id: str
    org_id: str
    gpus: int
    millicpus: int | None
    memory_mib: int | None


class Stray(NamedTuple):
    """An attempt that holds no GPU of a node, and may still have processes or files there."""

    attempt_id: str
    org_id: str
    node_id: str
    until: datetime


def uses_of(job: Job, node_ids: Iterable[str]) -> list[Use]:
    asks = job.gpus_per_node, job.millicpus, job.memory_mib
    return [Use(node_id, job.org_id, *asks) for node_id in node_ids]


def may_place(tx: Tx, uses: Sequence[Use]) -> bool:
    """For one organisation's jobs, whose nodes the caller has locked."""
    by_node = machines.for_one_org(tx)
    touched = {by_node[use.node_id] for use in uses if use.node_id in by_node}
    if touched:  # Another organisation's placement may have locked another node of the machine.
        leases.lock(tx, "machines for one organisation")
    if not _may_join(tx, uses, touched, None):
        return False
    is_unclaimed = any(one.is_for_first_org and not one.first_org_id for one in touched)
    return not is_unclaimed or machines.keep_for_first_org(tx, uses[0].org_id)


def may_launch(tx: Tx, attempt: Attempt) -> bool:
    """Its placement could only guess at a machine that had yet to boot."""
    by_node = machines.for_one_org(tx)
    uses = uses_of(attempt.job, [node.agent_id for node in attempt.nodes])
    touched = {by_node[use.node_id] for use in uses if use.node_id in by_node}
    return _may_join(tx, uses, touched, attempt.id)


def strays(tx: Tx, node_ids: Collection[str]) -> list[Stray]:
    """A node that hears nothing from the server stops its jobs by itself, in the end."""
    silent_ids = machines.out_of_touch(tx, node_ids) if node_ids else ()
    if not silent_ids:
        return []
    longest = timedelta(seconds=tx.settings.cut_off_seconds + tx.settings.max_grace_seconds)
    query = (
        select(Attempt.id, Attempt.org_id, AttemptNode.agent_id, Attempt.closed_at)
        .join_from(AttemptNode, Attempt)
        .where(AttemptNode.agent_id.in_(silent_ids), AttemptNode.is_cut_off)
        .where(Attempt.closed_at.is_(None) | (Attempt.closed_at > tx.now - longest))
    )
    return [
        Stray(attempt_id, org_id, node_id, (closed_at or tx.now) + longest)
        for attempt_id, org_id, node_id, closed_at in tx.rows(query)
    ]


def deliverers(tx: Tx, node_ids: Collection[str]) -> list[Stray]:
    """Those that have given up their GPUs, and are still saving their files."""
    if not node_ids:
        return []
    query = _THERE.where(Attempt.freed_at.is_not(None))
    return [
        Stray(row.id, row.org_id, row.agent_id, tx.now + _USUAL_DELIVERY)
        for row in tx.rows(query, {"node_ids": list(node_ids)})
    ]


def _may_join(
    tx: Tx, uses: Sequence[Use], touched: Collection[machines.Machine], attempt_id: str | None
) -> bool:
    """An attempt that exists already gives way only to those that are launched or older."""
    node_ids = {use.node_id for use in uses}
    on_machines = {node_id for machine in touched for node_id in machine.node_ids}
    there, delivering = [], []
    others = tx.rows(_THERE, {"node_ids": [*node_ids | on_machines]})
    for other_id, launched_at, freed_at, *columns in others:
        if freed_at:  # It takes no processors or memory, but its files are on the machine.
            delivering.append(Use(*columns))
        elif attempt_id is None or launched_at or other_id < attempt_id:
            there.append(Use(*columns))
    org_ids = {use.org_id for use in uses}
    org_ids |= {use.org_id for use in (*there, *delivering) if use.node_id in on_machines}
    org_ids |= {stray.org_id for stray in strays(tx, on_machines)}
    org_ids |= {machine.first_org_id for machine in touched if machine.first_org_id}
    if len(org_ids) > 1:
        return False
    by_node = defaultdict(list)
    for use in (*uses, *there):
        if use.node_id in node_ids:
            by_node[use.node_id].append(use)
    return _have_room(tx, by_node, {use.node_id for use in uses if not use.gpus})


def _have_room(
    tx: Tx, uses_by_node: Mapping[str, list[Use]], joined_without_gpus: Collection[str]
) -> bool:
    """A job with no GPU needs room beside all the others. One with GPUs has it give way."""
    asked_ids = [
        node_id
        for node_id, uses in uses_by_node.items()
        if any(use.millicpus or use.memory_mib for use in uses)
    ]
    for host in inventory.by_id(tx, asked_ids) if asked_ids else ():
        uses = uses_by_node[host.id]
        if host.id in joined_without_gpus:
            taken = [spare.taken_by(host, use.gpus, use.millicpus, use.memory_mib) for use in uses]
            if not spare.whole(host).less(taken).is_enough:
                return False
        shares = [host.shares(use.gpus, use.millicpus, use.memory_mib) for use in uses if use.gpus]
        if any(sum(each) > host.gpus + ROUNDING for each in zip(*shares, strict=True)):
            return False
    return True
