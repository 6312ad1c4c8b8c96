"""Tells a node what it should run."""

import math
from datetime import timedelta
from functools import cache, partial
from typing import Any

import structlog
from sqlalchemy import bindparam, func, select
from sqlalchemy.exc import OperationalError

from gardu.protocol.agent import Assignment, Attached, GangNetwork, Peer, Phase, SshPeer
from gardu_server.core.platform import Tx
from gardu_server.fleet import outbound
from gardu_server.identity import secrets
from gardu_server.jobs import logs, outcomes, workloads
from gardu_server.jobs.models import (
    Attempt,
    AttemptNode,
    Job,
    attached,
    devices_on_agent,
    keep_seconds,
)
from gardu_server.jobs.outcomes import Blame
from gardu_server.storage.volumes import writers

log = structlog.get_logger()

_LEFTOVER_SECONDS = 2  # As for what any command leaves running on its own node.
_MTBF_WINDOW = timedelta(days=30)
# A cautious first guess, of one fault in this much of a node's work, which the record outweighs.
_MTBF_PRIOR = timedelta(days=30)
# Plain columns and no objects, since this runs at each of a node's wake-ups.
_ASSIGNED = (
    select(AttemptNode.attempt_id, AttemptNode.node_rank, AttemptNode.node_id, AttemptNode.agent_id)
    .add_columns(AttemptNode.devices, AttemptNode.phase, AttemptNode.pool_image)
    .add_columns(Attempt.job_id, Attempt.org_id, Attempt.number, Attempt.sealed_secrets)
    .add_columns(Attempt.stores_checkpoints, Attempt.begun_round, Attempt.settled_round)
    .add_columns(Attempt.master_address, Attempt.master_port, Attempt.released_at)
    .add_columns(Attempt.stop_grace_seconds, Attempt.reason_code, Attempt.log_limit_bytes)
    .add_columns(Job.stored_spec.label("stored_spec"), Job.service, Job.is_retiring)
    .add_columns(Job.retry_count)
    .add_columns(Job.volume_ids, Job.grace_seconds, AttemptNode.needs_links)
    .add_columns(Attempt.has_private_network, Attempt.network_key, Job.max_mbit_per_s)
    .add_columns(Job.pinned_packages)
    .add_columns(logs.RECEIVED_BYTES.label("log_received_bytes"), Attempt.ssh_key, Job.sweep_id)
    .join_from(AttemptNode, Attempt)
    .join(Job)
    .where(AttemptNode.agent_id == bindparam("node_id"), AttemptNode.phase < Phase.DONE)
    .where(Attempt.launched_at.is_not(None))
    .order_by(AttemptNode.attempt_id)
)


def of_node(tx: Tx, node_id: str) -> tuple[list[Assignment], list[str]]:
    """Also the ids of the attempts that cannot be assigned, which must not hold up the others."""
    found, broken_ids = [], []
    # Each is read once, and only if an attempt needs it.
    network_of = cache(partial(outbound.settings_of, tx))
    allowed = cache(partial(outbound.allowed_on_node, tx, node_id))
    for row in tx.rows(_ASSIGNED, {"node_id": node_id}).all():
        try:
            assignment = _assignment(tx, row)
            is_preparing_gang = assignment.nodes > 1 and row.phase < Phase.RUNNING
            # A gang that is to have the host's network still installs in a private one.
            if row.has_private_network or is_preparing_gang:
                network = network_of(row.org_id)
                assignment.outbound = outbound.policy(network, allowed(), row.max_mbit_per_s)
            if is_preparing_gang:
                assignment.gang_network = _gang_network(tx, row)
                assignment.node_addresses = _node_addresses(tx, row)
                assignment.ssh_peers = _ssh_peers(tx, row)
                assignment.rdma_pkey = network_of(row.org_id).rdma_pkey
            found.append(assignment)
        except OperationalError:
            raise
        except Exception:
            log.exception("an attempt cannot be assigned", job_id=row.job_id)
            broken_ids.append(row.attempt_id)
    return found, broken_ids


def _assignment(tx: Tx, row: Any) -> Assignment:
    workload = workloads.load(row.stored_spec, row.service)
    spec = workload.spec
    sealed = row.sealed_secrets if row.phase < Phase.RUNNING else None
    values = secrets.reveal(tx, row.org_id, sealed) if sealed else {}
    return Assignment(
        **workload.program()._asdict(),
        attempt_id=row.attempt_id,
        job_id=row.job_id,
        org_id=row.org_id,
        attempt_number=row.number,
        node_rank=row.node_rank,
        nodes=spec.nodes,
        launch=spec.launch,
        sweep_id=row.sweep_id,
        ssh_key=row.ssh_key,
        devices=devices_on_agent(row),
        cpus=spec.cpus,
        memory_mib=spec.memory_mib,
        env=spec.env,
        prepare_timeout_seconds=tx.settings.start_timeout_seconds,
        is_retiring=row.is_retiring,
        needs_links=row.needs_links,
        secrets={name: value for name, value in values.items() if name in spec.secrets},
        registry_login=spec.registry_secret and values.get(spec.registry_secret),
        image=spec.image,
        pool_image=row.pool_image,
        python=spec.python,
        setup=spec.setup,
        pinned_packages=row.pinned_packages,
        install_timeout_seconds=tx.settings.install_timeout_seconds,
        code_id=spec.code,
        inputs=spec.inputs,
        volumes=_with_numbers(tx, attached(row.volume_ids, spec)),
        resume_from=spec.resume_from,
        job_folders=workload.job_folders(),
        stores_checkpoints=row.stores_checkpoints,
        begun_round=row.begun_round,
        settled_round=row.settled_round,
        keep_seconds=keep_seconds(spec, row.retry_count),
        grace_seconds=row.grace_seconds,
        master_address=row.master_address or "",
        master_port=row.master_port,
        phase=Phase(row.phase),
        may_start=row.released_at is not None,
        stop_grace_seconds=_stop_grace_seconds(tx, row, workload),
        has_private_network=row.has_private_network,
        wants_stacks=row.reason_code == outcomes.HUNG and row.stop_grace_seconds is not None,
        cut_off_seconds=tx.settings.cut_off_seconds,
        mtbf_seconds=round(node_mtbf_seconds(tx) / spec.nodes),
        log_received_bytes=row.log_received_bytes or 0,
        log_limit_bytes=row.log_limit_bytes,
        max_unpacked_bytes=tx.settings.max_unpacked_bytes,
        max_output_bytes=tx.settings.max_output_bytes,
    )


def _with_numbers(tx: Tx, volumes: list[Attached]) -> list[Attached]:
    if writable := {volume.id: volume for volume in volumes if volume.is_writable}:
        for volume_id, numbers in writers.numbers(tx, writable).items():
            writable[volume_id].version, writable[volume_id].flush_number = numbers
    return volumes


def _node_addresses(tx: Tx, row: Any) -> list[str]:
    if row.agent_id == row.node_id:
        return []
    members = select(AttemptNode.address).filter_by(attempt_id=row.attempt_id)
    return [address or "" for address in tx.scalars(members.order_by(AttemptNode.node_rank))]


def _ssh_peers(tx: Tx, row: Any) -> list[SshPeer]:
    if row.released_at is None:
        return []
    members = select(AttemptNode.address, AttemptNode.ssh_port)
    members = members.filter_by(attempt_id=row.attempt_id).order_by(AttemptNode.node_rank)
    return [SshPeer(address=address or "", port=port) for address, port in tx.execute(members)]


def _gang_network(tx: Tx, row: Any) -> GangNetwork | None:
    if row.network_key is None:
        return None
    members = select(AttemptNode.address, AttemptNode.has_joined_gang, AttemptNode.phase)
    members = members.filter_by(attempt_id=row.attempt_id).order_by(AttemptNode.node_rank)
    peers = [
        Peer(address=address, has_joined=has_joined, has_started=phase >= Phase.RUNNING)
        for address, has_joined, phase in tx.execute(members)
    ]
    return GangNetwork(key=row.network_key, peers=peers)


def _stop_grace_seconds(tx: Tx, row: Any, workload: workloads.Workload) -> int | None:
    """A server's other nodes go on until its first has finished the requests in flight."""
    seconds: int | None = row.stop_grace_seconds
    if workload.spec.launch == "head" and row.node_rank and seconds != 0:
        return _after_head(tx, row)
    if not (seconds and workload.serves_requests and row.node_rank):
        return seconds
    first = select(AttemptNode.is_serving).filter_by(attempt_id=row.attempt_id, node_rank=0)
    if tx.scalar(first.where(AttemptNode.phase < Phase.EXITED)):
        return None
    return math.ceil(seconds / 5)  # The requests may have had the other four fifths.


def _after_head(tx: Tx, row: Any) -> int | None:
    """The other nodes end with node 0, whose launcher passes a stop on to their ranks."""
    head = select(AttemptNode.phase).filter_by(attempt_id=row.attempt_id, node_rank=0)
    has_ended = tx.scalars(head).one() >= Phase.EXITED
    is_stopped_early = row.stop_grace_seconds and row.phase < Phase.RUNNING
    return min(_LEFTOVER_SECONDS, row.grace_seconds) if has_ended or is_stopped_early else None


def node_mtbf_seconds(tx: Tx) -> float:
    """A busy node's mean time between the platform's faults. Jobs time their checkpoints by it."""

    def measure() -> float:
        recent = (Attempt.closed_at >= tx.now - _MTBF_WINDOW) & Attempt.started_at.is_not(None)
        busy_ms = tx.scalar(select(func.sum(AttemptNode.elapsed_ms)).join(Attempt).where(recent))
        faults = tx.scalar(select(func.count()).where(recent, Attempt.blame == Blame.PLATFORM))
        return (int(busy_ms or 0) / 1000 + _MTBF_PRIOR.total_seconds()) / ((faults or 0) + 1)

    return tx.platform.cached("node_mtbf_seconds", timedelta(minutes=10), measure)
