"""Makes an attempt of a placed job, and hands it to its nodes. Callers lock the organisation."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from secrets import token_hex
from typing import NamedTuple

from sqlalchemy import select

from gardu.messages import Message, sentences
from gardu.protocol.agent import NO_GPU_TYPE, Phase
from gardu_server.billing.metering import meters
from gardu_server.core import outbox
from gardu_server.core.ids import new_id
from gardu_server.core.platform import Tx
from gardu_server.fleet import allocations, inventory, nodes, outbound
from gardu_server.fleet.topology import ANY_MOUNT, has_mount, quota_millicpus
from gardu_server.identity import secrets
from gardu_server.jobs import attempts, logs, outcomes, states, volumes
from gardu_server.jobs.ending import stopping
from gardu_server.jobs.launching import sharing
from gardu_server.jobs.models import Attempt, AttemptNode, Job, attached
from gardu_server.jobs.outcomes import Blame, Outcome
from gardu_server.storage.volumes import checkpoints

_SLOWEST_STAGING_BYTES_PER_SECOND = 25 * 10**6


class PlacedJob(NamedTuple):
    job: Job
    gang: Sequence[inventory.Share]
    reservation_id: str | None = None


def create_attempts(tx: Tx, placed: Sequence[PlacedJob]) -> None:
    """Claim the GPUs, hold the money, ask for the machines, and launch or arrange to.

    Each step is taken for all of the jobs, so that a batch costs few statements.
    """
    up = nodes.reachable(tx, {share.node_id for one in placed for share in one.gang})
    created = [_new_attempt(tx, *one) for one in placed]
    for attempt in created:
        # One node that is up has nothing to wait for, and a task would cost more than the start.
        if len(attempt.nodes) == 1 and _is_up(attempt, up) and _prepare(tx, attempt, up) is None:
            _hand_over(tx, attempt, up)  # Before the flush, so that each row is written once.
    members = [node for attempt in created for node in attempt.nodes]
    claims = [(node.attempt_id, node.node_id, gpu) for node in members for gpu in node.devices]
    nodes.claim(tx, claims)
    for attempt in created:
        if not attempt.job.gpus_per_node:
            nodes.claim_cpus(tx, attempt.id, [node.node_id for node in attempt.nodes])
        _open_meter(tx, attempt)
        if attempt.launched_at is None:
            outbox.enqueue(tx, outbox.LAUNCH_ATTEMPT, attempt.id)


def launch(tx: Tx, attempt_id: str) -> None:
    """Hand the attempt to its agents, once all of them are up. Safe to repeat."""
    attempt = attempts.lock(tx, attempt_id)
    up = nodes.reachable(tx, [node.agent_id for node in attempt.nodes])
    if not (attempt.launched_at or attempt.closed_at):
        if not _is_up(attempt, up):
            return
        if not sharing.may_launch(tx, attempt):
            stopping.stop(tx, attempt, outcomes.NO_ROOM_AFTER_ALL)
        elif failure := _prepare(tx, attempt, up):
            stopping.stop(tx, attempt, failure)
        else:
            _hand_over(tx, attempt, up)
    outbox.finish(tx, outbox.LAUNCH_ATTEMPT, attempt_id)


def waiting_for(tx: Tx, node_id: str) -> Sequence[str]:
    """The attempts whose launch may be waiting for this node."""
    query = select(Attempt.id).join(AttemptNode).where(Attempt.launched_at.is_(None))
    query = query.where(AttemptNode.agent_id == node_id, AttemptNode.phase < Phase.DONE)
    return tx.scalars(query).all()


def _new_attempt(
    tx: Tx, job: Job, gang: Sequence[inventory.Share], reservation_id: str | None
) -> Attempt:
    logged_bytes = logs.size_bytes(tx, job.id) if job.attempt_count else 0
    job.attempt_count += 1
    job.not_before, job.is_restarting, job.promise_rank = None, False, None
    attempt_id = new_id("att")
    info = allocations.JobInfo(
        job.id,
        job.org_id,
        job.gpus_per_node,
        job.spec.image,
        job.is_exclusive,
        job.terms.longest_seconds if job.runtime_left_seconds else None,
        job.spec.resume_from,
        job.spec.millicpus,
        job.spec.memory_mib,
        job.max_mbit_per_s,
        [one.id for one in attached(job.volume_ids, job.spec) if one.is_writable],
    )
    node_ids = [share.node_id for share in gang]
    agents, boot_seconds = allocations.ensure_agents(tx, attempt_id, info, node_ids)
    where = {"attempt": job.attempt_count, "nodes": [agent.name for agent in agents]}
    message = Message("jobs.placed", **where)
    if reservation_id:
        message = Message("jobs.placed_in_reservation", reservation_id=reservation_id, **where)
    if boot_seconds:
        message = sentences(message, Message("jobs.nodes_booting"))
    states.move(tx, job, "provisioning", "placed", message)
    states.set_deadline(tx, job, boot_seconds + tx.settings.start_timeout_seconds)
    attempt = Attempt(
        id=attempt_id,
        job=job,
        org_id=job.org_id,
        number=job.attempt_count,
        reservation_id=reservation_id,
        log_limit_bytes=max(0, tx.settings.max_log_bytes - logged_bytes) // len(gang),
        nodes=[
            AttemptNode(
                attempt_id=attempt_id,
                node_rank=rank,
                agent_id=agent.node_id,
                node_name=agent.name,
                **share._asdict(),
            )
            for rank, (share, agent) in enumerate(zip(gang, agents, strict=True))
        ],
    )
    if job.spec.image and agents[0].node_id != node_ids[0]:  # Its agents run from that image.
        attempt.pods_ms, attempt.pods_seen_at = 0, tx.now
    tx.add(attempt)
    return attempt


def _open_meter(tx: Tx, attempt: Attempt) -> None:
    job, reservation_id = attempt.job, attempt.reservation_id
    subject = meters.Subject(
        org_id=job.org_id,
        job_id=job.id,
        job_name=job.spec.name,
        project=job.spec.project,
        member_id=job.member_id,
        labels=job.spec.labels,
        gpu_type=job.gpu_type if job.gpus_per_node else NO_GPU_TYPE,
        region=job.region or inventory.region_of(tx, attempt.nodes[0].node_id),
        tier="reserved" if reservation_id else job.tier,
        list_price_idr_per_gpu_hour=0 if reservation_id else job.list_price_idr_per_gpu_hour,
        millicpus=quota_millicpus(job.terms.gpus, job.nodes, job.millicpus, job.memory_mib),
        list_cpu_idr_per_hour=job.list_cpu_idr_per_hour,
    )
    terms = replace(job.terms, price_idr_per_gpu_hour=attempt.price_idr_per_gpu_hour)
    meters.open_meter(tx, attempt.id, terms, subject)


def _is_up(attempt: Attempt, up: dict[str, nodes.Reachable]) -> bool:
    return all(node.agent_id in up for node in attempt.nodes)


def _prepare(tx: Tx, attempt: Attempt, up: dict[str, nodes.Reachable]) -> Outcome | None:
    """Return why it cannot be launched, if it cannot."""
    unfit = _check_mounts(attempt, up) or _check_networks(tx, attempt, up)
    return unfit or _check_software(attempt, up) or _copy_secrets(tx, attempt)


def _check_mounts(attempt: Attempt, up: dict[str, nodes.Reachable]) -> Outcome | None:
    """The scheduler could only guess at the mount of a machine that had yet to boot."""
    for node in attempt.nodes:
        if not has_mount(up[node.agent_id].mount_id, attempt.job.mount_id):
            message = Message("jobs.node_lacks_mount", node=node.node_name)
            return outcomes.platform_fault("node_error", message, node.node_id)
    return None


def _check_networks(tx: Tx, attempt: Attempt, up: dict[str, nodes.Reachable]) -> Outcome | None:
    """Nor did it know the protections of such a machine."""
    lacking = [node for node in attempt.nodes if not _gives_network(attempt, up[node.agent_id])]
    if not lacking:
        return None
    name = lacking[0].node_name
    if len(lacking) < len(attempt.nodes):
        return outcomes.platform_fault("node_error", Message("jobs.mixed_networks", node=name))
    with tx.no_autoflush:  # Or each job of a batch would be written twice, and alone.
        network = tx.once(outbound.settings_of, attempt.org_id)
    if not network.outbound_enabled:
        return outcomes.platform_fault("node_error", Message("jobs.cannot_block", node=name))
    return None


def _gives_network(attempt: Attempt, node: nodes.Reachable) -> bool:
    needs_vxlan = len(attempt.nodes) > 1 and node.runtime != "pod"
    return node.has_gang_network if needs_vxlan else node.has_network


def _check_software(attempt: Attempt, up: dict[str, nodes.Reachable]) -> Outcome | None:
    """An agent of 0.1.0 would ignore these keys. The next attempt prefers other nodes."""
    key = attempt.job.workload.key_unknown_to_old_agents
    for node in attempt.nodes if key else ():
        if up[node.agent_id].missing_protections is None:
            message = Message("jobs.agent_ignores_key", node=node.node_name, key=key)
            return outcomes.platform_fault("node_error", message, node.node_id)
    return None


def _copy_secrets(tx: Tx, attempt: Attempt) -> Outcome | None:
    spec = attempt.job.spec
    names = {name for name in (*spec.secrets, spec.registry_secret) if name}
    if not names:
        return None
    attempt.sealed_secrets = secrets.sealed_copies(tx, attempt.org_id, names)
    if missing := names - attempt.sealed_secrets.keys():
        message = Message("jobs.secret_deleted", name=min(missing))
        return Outcome("secret_missing", message, Blame.NOBODY)
    return None


def _hand_over(tx: Tx, attempt: Attempt, up: dict[str, nodes.Reachable]) -> None:
    for node in attempt.nodes:
        node.pool_image, node.address = up[node.agent_id].pool_image, up[node.agent_id].address
    first = up[attempt.nodes[0].agent_id]
    attempt.master_address = first.address
    attempt.has_private_network = _gives_network(attempt, first)
    if first.has_gang_network and len(attempt.nodes) > 1:
        attempt.network_key = token_hex()
    if len(attempt.nodes) > 1:
        attempt.ssh_key = token_hex()
    attempt.launched_at = tx.now
    job, mount_id = attempt.job, _mount_shared_by(up[node.agent_id] for node in attempt.nodes)
    has_stored = attempt.number > 1 and checkpoints.region_of(tx, job.id) is not None
    attempt.stores_checkpoints = mount_id is None or has_stored
    attempt.mount_id = None if attempt.stores_checkpoints else mount_id
    if len(attempt.nodes) == 1:
        attempt.released_at = tx.now  # With no peers to wait for, it starts as soon as it is ready.
    if attempt.number > 1:
        logs.note(tx, job.id, f"Attempt {attempt.number}")
    states.move(tx, job, "starting", "launched", Message("jobs.launched"))
    reads_other_jobs = job.spec.resume_from or job.workload.job_folders()
    more_seconds: float = tx.settings.install_timeout_seconds if job.spec.setup else 0
    if job.volume_ids or reads_other_jobs or attempt.stores_checkpoints:
        more_seconds += volumes.staged_bytes(tx, job) / _SLOWEST_STAGING_BYTES_PER_SECOND
    if more_seconds:
        states.set_deadline(tx, job, tx.settings.start_timeout_seconds + more_seconds)
    attempts.wake_agents(tx, attempt)


def _mount_shared_by(gang: Iterable[nodes.Reachable]) -> str | None:
    mount_ids = {node.mount_id for node in gang}
    known = mount_ids - {ANY_MOUNT}
    if None in mount_ids or len(known) > 1:
        return None
    return known.pop() if known else ANY_MOUNT
