"""An attempt's life: placed, launched, stopped and closed. Callers hold the organisation's lock."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import select

from gardu.protocol.agent import Phase
from gardu_server.billing.metering import meters
from gardu_server.core import bus, metrics, outbox
from gardu_server.core.errors import NotFound
from gardu_server.core.ids import new_id
from gardu_server.core.platform import Tx
from gardu_server.fleet import allocations, inventory, nodes
from gardu_server.fleet.topology import ANY_MOUNT, has_mount
from gardu_server.identity import secrets
from gardu_server.identity.permissions import get_locked
from gardu_server.jobs import logs, outcomes, states
from gardu_server.jobs.ending import conclusion, undelivered
from gardu_server.jobs.models import Attempt, AttemptNode, Job
from gardu_server.jobs.outcomes import Blame, Outcome
from gardu_server.storage.volumes import checkpoints, lookup

COLLECT_TIMEOUT = "collect_timeout"
# Nodes' times are known only to a heartbeat or so, so events this close count as simultaneous.
_SAME_MOMENT_MS = 3000
_SLOWEST_STAGING_BYTES_PER_SECOND = 25 * 10**6


def lock(tx: Tx, attempt_id: str) -> Attempt:
    return get_locked(tx, Attempt, "attempt", attempt_id)


def current(tx: Tx, job: Job) -> Attempt:
    query = select(Attempt).filter_by(job_id=job.id, number=job.attempt_count)
    return tx.scalars(query).unique().one()


def find_active(tx: Tx, node_id: str, attempt_id: str) -> tuple[Attempt, AttemptNode] | None:
    """The attempt and this node's part in it, from its launch until that part is done."""
    attempt = tx.get(Attempt, attempt_id)
    if attempt and attempt.launched_at:
        for node in attempt.nodes:
            if node.agent_id == node_id and node.phase < Phase.DONE:
                return attempt, node
    return None


def require_active(tx: Tx, node_id: str, attempt_id: str) -> tuple[Attempt, AttemptNode]:
    """A node's credential reaches only the attempts that it is running."""
    found = find_active(tx, node_id, attempt_id)
    if found is None:
        raise NotFound("attempt on this node")
    return found


class Placement(NamedTuple):
    job: Job
    gang: Sequence[inventory.Share]
    reservation_id: str | None = None


def place(tx: Tx, placements: Sequence[Placement]) -> None:
    """Claim the GPUs and the money, and see to the machines and the launch.

    Each step is taken for all of them, so that a batch costs few statements.
    """
    placed = [_new_attempt(tx, *placement) for placement in placements]
    members = [node for attempt in placed for node in attempt.nodes]
    nodes.claim(
        tx, [(node.attempt_id, node.node_id, gpu) for node in members for gpu in node.devices]
    )
    up = nodes.reachable(tx, {node.agent_id for node in members})
    for attempt in placed:
        _open_meter(tx, attempt)
        # One node that is up has nothing to wait for, and a task would cost more than the start.
        if len(attempt.nodes) > 1 or not _launch_if_up(tx, attempt, up):
            outbox.enqueue(tx, outbox.LAUNCH_ATTEMPT, attempt.id)


def _new_attempt(
    tx: Tx, job: Job, gang: Sequence[inventory.Share], reservation_id: str | None
) -> Attempt:
    log_left_bytes = tx.settings.max_log_bytes - (
        logs.size_bytes(tx, job.id) if job.attempt_count else 0
    )
    job.attempt_count += 1
    job.not_before, job.is_restarting, job.promise_rank = None, False, None
    attempt_id = new_id("att")
    longest_seconds = job.terms.longest_seconds if job.runtime_left_seconds else None
    tenant = allocations.JobInfo(
        job.id,
        job.org_id,
        job.gpus_per_node,
        job.spec["image"],
        job.is_exclusive,
        longest_seconds,
        job.spec["resume_from"],
    )
    agents, boot_seconds = allocations.ensure_agents(
        tx, attempt_id, tenant, [s.node_id for s in gang]
    )
    names = ", ".join(agent.name for agent in agents)
    if reservation_id:
        names += f", inside {reservation_id}"
    message = f"Attempt {job.attempt_count} placed on {names}."
    if boot_seconds:
        message += " It waits for the nodes to come up, which is free."
    states.move(tx, job, "provisioning", "placed", message)
    states.set_deadline(tx, job, boot_seconds + tx.settings.start_timeout_seconds)
    attempt = Attempt(
        id=attempt_id,
        job=job,
        org_id=job.org_id,
        number=job.attempt_count,
        reservation_id=reservation_id,
        log_limit_bytes=max(0, log_left_bytes) // len(gang),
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
    tx.add(attempt)
    return attempt


def _open_meter(tx: Tx, attempt: Attempt) -> None:
    job, reservation_id = attempt.job, attempt.reservation_id
    subject = meters.Subject(
        org_id=job.org_id,
        job_id=job.id,
        job_name=job.spec["name"],
        project=job.spec["project"],
        member_id=job.member_id,
        labels=job.spec["labels"],
        gpu_type=job.gpu_type,
        region=job.region or inventory.region_of(tx, attempt.nodes[0].node_id),
        tier="reserved" if reservation_id else job.tier,
        list_price_idr_per_gpu_hour=0 if reservation_id else job.list_price_idr_per_gpu_hour,
    )
    terms = replace(job.terms, price_idr_per_gpu_hour=attempt.price_idr_per_gpu_hour)
    meters.open_meter(tx, attempt.id, terms, subject)


def launch(tx: Tx, attempt_id: str) -> None:
    """Hand the attempt to its agents, once all of them are up. Safe to repeat."""
    attempt = lock(tx, attempt_id)
    up = nodes.reachable(tx, [node.agent_id for node in attempt.nodes])
    if attempt.launched_at or attempt.closed_at or _launch_if_up(tx, attempt, up):
        outbox.finish(tx, outbox.LAUNCH_ATTEMPT, attempt_id)


def _launch_if_up(tx: Tx, attempt: Attempt, up: dict[str, nodes.Reachable]) -> bool:
    if any(node.agent_id not in up for node in attempt.nodes):
        return False
    if _has_its_mount(tx, attempt, up) and _copy_secrets(tx, attempt):
        _hand_over(tx, attempt, up)
    return True


def _has_its_mount(tx: Tx, attempt: Attempt, up: dict[str, nodes.Reachable]) -> bool:
    """The scheduler could only guess at the mount of a machine that had yet to boot."""
    for node in attempt.nodes:
        if not has_mount(up[node.agent_id].mount_id, attempt.job.mount_id):
            message = f"The node {node.node_name} lacks the shared folder with the checkpoints."
            tx.flush()
            stop(tx, attempt, outcomes.platform_fault("node_error", message, node.node_id))
            return False
    return True


def _mount_shared_by(gang: Iterable[nodes.Reachable]) -> str | None:
    mount_ids = {node.mount_id for node in gang}
    known = mount_ids - {ANY_MOUNT}
    if None in mount_ids or len(known) > 1:
        return None
    return known.pop() if known else ANY_MOUNT


def _hand_over(tx: Tx, attempt: Attempt, up: dict[str, nodes.Reachable]) -> None:
    for node in attempt.nodes:
        node.pool_image = up[node.agent_id].pool_image
    attempt.master_address = up[attempt.nodes[0].agent_id].address
    attempt.launched_at = tx.now
    job, mount_id = attempt.job, _mount_shared_by(up[node.agent_id] for node in attempt.nodes)
    has_stored = attempt.number > 1 and checkpoints.region_of(tx, job.id) is not None
    attempt.stores_checkpoints = mount_id is None or has_stored
    attempt.mount_id = None if attempt.stores_checkpoints else mount_id
    if len(attempt.nodes) == 1:
        attempt.released_at = tx.now  # With no peers to wait for, it starts as soon as it is ready.
    if attempt.number > 1:
        logs.note(tx, attempt.job_id, f"Attempt {attempt.number}")
    states.move(tx, job, "starting", "launched", "The nodes are preparing the job.")
    if job.volume_ids or job.spec["resume_from"] or attempt.stores_checkpoints:
        size_bytes = lookup.total_bytes(
            tx, job.volume_ids.split(), [job.id, job.spec["resume_from"]]
        )
        staging_seconds = size_bytes / _SLOWEST_STAGING_BYTES_PER_SECOND
        states.set_deadline(tx, job, tx.settings.start_timeout_seconds + staging_seconds)
    wake_agents(tx, attempt)


def awaiting(tx: Tx, node_id: str) -> Sequence[str]:
    """The attempts whose launch may be waiting for this node."""
    query = (
        select(Attempt.id)
        .join(AttemptNode)
        .where(AttemptNode.agent_id == node_id, AttemptNode.phase < Phase.DONE)
    )
    return tx.scalars(query.where(Attempt.launched_at.is_(None))).all()


def _copy_secrets(tx: Tx, attempt: Attempt) -> bool:
    spec = attempt.job.spec
    if names := {*spec["secrets"], spec["registry_secret"]} - {None}:
        attempt.sealed_secrets = copies = secrets.sealed_copies(tx, attempt.org_id, names)
        if missing := names - copies.keys():
            stop(tx, attempt, outcomes.secret_missing(min(missing)))
            return False
    return True


def wake_agents(tx: Tx, attempt: Attempt) -> None:
    tx.wake(*(bus.node_topic(node.agent_id) for node in attempt.nodes))


def stop(tx: Tx, attempt: Attempt, outcome: Outcome, *, heard_ms: int | None = None) -> None:
    """End the whole gang. The first cause stands, unless `outcome` turns out to lie behind it.

    `heard_ms` is when the node that `outcome` is about was last known to be running.
    """
    if attempt.closed_at:
        return
    job = attempt.job
    is_first = attempt.reason_code is None
    if is_first or _explains(attempt, outcome, heard_ms):
        attempt.reason_code, attempt.reason_message = outcome.code, outcome.message
        attempt.blame, attempt.exit_code = outcome.blame, outcome.exit_code
        attempt.is_secondary = outcome.is_secondary
        if outcome.node_id:
            job.suspect_node_ids = sorted({*job.suspect_node_ids, outcome.node_id})
        if is_first:
            attempt.stopped_at_ms = max(node.elapsed_ms for node in attempt.nodes)
            states.move(tx, job, "stopping", outcome.code, outcome.message, is_reason=True)
            if attempt.ended_at:  # Only the outputs are left, and they keep their time.
                states.set_deadline(tx, job, tx.settings.collect_timeout_seconds)
        else:
            job.reason_code, job.reason_message = outcome.code, outcome.message
            states.record_event(tx, job, outcome.code, outcome.message)
    # A rank that crashes while the gang is stopping does not cut the others' grace period short.
    if is_first or outcome.blame == Blame.PLATFORM:
        graces = (job.grace_seconds, outcome.grace_seconds, attempt.stop_grace_seconds)
        attempt.stop_grace_seconds = min(grace for grace in graces if grace is not None)
    wake_agents(tx, attempt)
    if attempt.launched_at is None:
        for node in attempt.nodes:
            node.phase = Phase.DONE
    settle(tx, attempt)


def _explains(attempt: Attempt, outcome: Outcome, heard_ms: int | None) -> bool:
    if attempt.is_secondary and outcome.blame == Blame.JOB:
        return not outcome.is_secondary
    if attempt.blame == Blame.PLATFORM or outcome.blame != Blame.PLATFORM or heard_ms is None:
        return False
    if attempt.blame != Blame.JOB:
        return True  # It was being stopped gracefully, and the fault took its last chance to save.
    # When a node dies, its peers crash on the broken connection long before it is missed.
    return heard_ms <= (attempt.stopped_at_ms or 0) + _SAME_MOMENT_MS


def abandon(tx: Tx, attempt: Attempt, node: AttemptNode, outcome: Outcome) -> None:
    """Stop waiting for a node. If it comes back, it finds the attempt gone and kills it."""
    if node.phase == Phase.DONE:
        return
    node.is_cut_off = node.phase < Phase.EXITED
    node.phase, node.finished_well = Phase.DONE, False
    if node.has_undelivered and outcome.code != COLLECT_TIMEOUT:
        # The node is lost. The operator's own may come back with them; a rented one is replaced.
        node.has_undelivered = not nodes.is_rented(tx, node.agent_id)
    if node.has_undelivered:
        undelivered.keep(tx, attempt, node)
    stop(tx, attempt, outcome, heard_ms=node.elapsed_ms if node.is_cut_off else None)


def settle(tx: Tx, attempt: Attempt) -> None:
    """Once every node is done: fix the bill, free the GPUs, and end or requeue the job."""
    if attempt.closed_at or any(node.phase < Phase.EXITED for node in attempt.nodes):
        return
    job = attempt.job
    if attempt.started_at and attempt.ended_at is None:
        attempt.ended_at = attempt.started_at + timedelta(milliseconds=attempt.heard_ms)
        states.set_deadline(tx, job, tx.settings.collect_timeout_seconds)
    if any(node.phase < Phase.DONE for node in attempt.nodes):
        return
    attempt.closed_at, attempt.sealed_secrets = tx.now, None
    meters.close(tx, attempt.id, attempt.heard_ms)
    nodes.release(tx, attempt.id)
    if attempt.nodes[0].agent_id != attempt.nodes[0].node_id:
        if not any(node.has_undelivered for node in attempt.nodes):  # Or when those expire.
            allocations.end_gang(tx, attempt.id)
    elif attempt.launched_at is None:
        allocations.end_soon(tx, [node.node_id for node in attempt.nodes])
    conclusion.conclude(tx, attempt)
    tx.after_commit.append(metrics.ATTEMPTS_ENDED.labels(attempt.blame or Blame.NOBODY).inc)
