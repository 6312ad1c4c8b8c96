"""Applies what a node says it is running."""

from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy import bindparam, select

from gardu.messages import Message
from gardu.protocol.agent import AttemptReport, LogPiece, Metrics, Phase, Telemetry
from gardu_server.billing.metering import meters
from gardu_server.core import bus
from gardu_server.core.platform import Tx
from gardu_server.fleet.telemetry import service as telemetry
from gardu_server.identity.permissions import lock_org
from gardu_server.jobs import attempts, logs, network, outcomes, states
from gardu_server.jobs.ending import keeping, stopping, undelivered
from gardu_server.jobs.models import Attempt, AttemptNode, devices_on_agent
from gardu_server.jobs.outcomes import Blame, Outcome
from gardu_server.jobs.reporting import curves
from gardu_server.storage.volumes import mounts

_TRAFFIC_STEP_BYTES = 10**6  # A trickle is not checked against its limit at each heartbeat.
_ATTEMPTS = select(Attempt).where(Attempt.id.in_(bindparam("ids", expanding=True)))


def apply(tx: Tx, node_id: str, org_id: str, reports: Sequence[AttemptReport]) -> None:
    """Safe against a report that is doubled, late, or about an attempt that has been replaced."""
    lock_org(tx, org_id)
    ids = [report.attempt_id for report in reports]
    found = tx.scalars(_ATTEMPTS, {"ids": ids}).unique().all()
    tx.keep(found)
    unstarted_ids = {attempt.id for attempt in found if attempt.started_at is None}
    metered_ids = []  # Those whose meter is about to start or to close.
    for report in reports:
        is_starting = report.elapsed_ms is not None and report.attempt_id in unstarted_ids
        if is_starting or report.phase == Phase.DONE:
            metered_ids.append(report.attempt_id)
    if metered_ids:
        any_closes = any(report.phase == Phase.DONE for report in reports)
        meters.preload(tx, metered_ids, any_closes=any_closes)
    for report in reports:
        _apply(tx, node_id, report)


def _apply(tx: Tx, node_id: str, report: AttemptReport) -> None:
    found = attempts.find_active(tx, node_id, report.attempt_id)
    if found is None:
        return
    attempt, node = found
    if report.phase < node.phase:
        return
    is_done = report.phase == Phase.DONE
    if is_done and report.log_bytes and report.log_bytes > logs.received_bytes(tx, node):
        report = report.model_copy(update={"phase": Phase.EXITED})  # The last lines come first.
    if node.phase < Phase.EXITED:
        _record_time(tx, attempt, node, report)
    _record_progress(attempt, node, report)
    _record_software(tx, attempt, report)
    if report.is_serving != node.is_serving and attempt.job.workload.serves_requests:
        node.is_serving = report.is_serving
        node.serving_ms = node.elapsed_ms if node.serving_ms is None else node.serving_ms
        tx.wake(bus.ENDPOINTS)
        if attempt.stop_grace_seconds:  # The other nodes wait for this.
            attempts.wake_agents(tx, attempt)
    if node.node_rank == 0 and attempt.released_at is None:
        attempt.master_port = report.master_port
    if attempt.released_at is None:
        node.ssh_port = report.ssh_port
    has_head, head = attempt.job.spec.launch == "head", attempt.nodes[0]
    if has_head and node is head and node.phase < Phase.EXITED <= report.phase:
        attempts.wake_agents(tx, attempt)  # The other nodes end with it.
    node.phase, node.hogs_memory = report.phase, report.hogs_memory
    has_begun = attempt.job.state != "starting"
    waited_for_head = has_head and head.finished_well and node is not head
    has_succeeded = report.succeeded or (waited_for_head and report.phase >= Phase.EXITED)
    node.finished_well = has_succeeded and has_begun and not report.failure
    node.has_checkpoints = node.has_checkpoints or report.has_checkpoints
    node.has_joined_gang = report.has_joined_gang
    _record_delivery(tx, attempt, node, report)
    sent_too_much = _record_traffic(tx, attempt, node, report)

    is_held = attempt.released_at is None and attempt.reason_code is None
    failure = _failure(attempt, node, report)
    if failure and keeping.applies(attempt, report, failure):
        keeping.keep(tx, attempt, failure)
        failure = None
    if outcome := failure or sent_too_much:
        stopping.stop(tx, attempt, outcome, heard_ms=node.elapsed_ms)
    elif is_held and all(member.phase == Phase.READY for member in attempt.nodes):
        attempt.released_at = tx.now
        attempts.wake_agents(tx, attempt)
    if node.phase == Phase.DONE:
        attempts.wake_agents(tx, attempt)
    stopping.settle(tx, attempt)


def _record_time(tx: Tx, attempt: Attempt, node: AttemptNode, report: AttemptReport) -> None:
    node.is_cut_off = report.end_unknown
    if report.elapsed_ms is None or attempt.released_at is None:
        return
    # However fast a node's clock runs, nothing ran for longer than it has been allowed to.
    allowed_ms = (tx.now - attempt.released_at) // timedelta(milliseconds=1)
    elapsed_ms = max(0, min(report.elapsed_ms, allowed_ms))
    advance_ms = max(0, elapsed_ms - node.elapsed_ms)
    if advance_ms > tx.settings.node_dead_seconds * 1000:
        advance_ms = 0  # The node was unheard, and whatever cut it off may have held the job up.
    quiet_ms = report.quiet_ms if report.phase == Phase.RUNNING else 0
    node.quiet_ms = min(quiet_ms, (node.quiet_ms or 0) + advance_ms)
    node.elapsed_ms = max(node.elapsed_ms, elapsed_ms)
    if attempt.started_at is None and not attempt.is_timed_by_pods:
        age_ms = max(0, min(elapsed_ms + report.ended_ago_ms, allowed_ms))
        attempt.started_at = tx.now - timedelta(milliseconds=age_ms)
        meters.start(tx, attempt.id, attempt.started_at)
        if report.phase < Phase.DONE or len(attempt.nodes) > 1:  # Or it is about to be closed.
            tx.wake(bus.METERING)
    if attempt.job.state == "starting":
        states.move(tx, attempt.job, "running", "started", Message("jobs.started"))


def _record_delivery(tx: Tx, attempt: Attempt, node: AttemptNode, report: AttemptReport) -> None:
    # A pod that kept files would keep its GPUs too, unbilled.
    node.has_undelivered = report.has_undelivered and not attempt.is_timed_by_pods
    node.crowds_disk, delivered = report.crowds_disk, report.delivered_bytes
    if report.delivery and report.phase >= Phase.EXITED:
        node.delivery = report.delivery.model_dump()
        delivered += report.delivery.done_bytes + report.delivery.done_files  # Empty ones count.
    if report.phase == Phase.DONE and report.has_uncopied_checkpoints:
        # Another try is made, and until then no job resumes from the part that was copied.
        mounts.add(tx, attempt.org_id, attempt.job_id, attempt.mount_id)
        mounts.request_scan(tx, attempt.job_id, attempt.mount_id)
    if report.phase == Phase.DONE and node.has_undelivered:
        undelivered.keep(tx, attempt, node)
    elif attempt.has_exited and delivered != (node.delivered_bytes or 0):
        # A large delivery takes as long as it takes, unless its owner has cancelled the job.
        node.delivered_bytes = delivered
        # A pod can compute meanwhile, which must not be refunded or keep another job waiting.
        is_displaced = attempt.blame in (Blame.PLATFORM, Blame.OPERATOR, Blame.TERMS)
        is_unwanted = attempt.job.cancel_requested and not _cancel_is_its_end(attempt)
        if not (is_unwanted or (attempt.is_timed_by_pods and is_displaced)):
            states.set_deadline(tx, attempt.job, tx.settings.collect_timeout_seconds)


def _cancel_is_its_end(attempt: Attempt) -> bool:
    return attempt.job.workload.ends_by_cancel or attempt.was_kept


def _record_traffic(
    tx: Tx, attempt: Attempt, node: AttemptNode, report: AttemptReport
) -> Outcome | None:
    known_bytes = node.outbound_bytes or 0
    if report.outbound_bytes <= known_bytes:  # A restarted agent may know of less.
        return None
    node.outbound_bytes = report.outbound_bytes
    has_grown = report.outbound_bytes // _TRAFFIC_STEP_BYTES > known_bytes // _TRAFFIC_STEP_BYTES
    if has_grown and report.phase < Phase.EXITED and attempt.stop_grace_seconds is None:
        return network.past_its_limit(tx, attempt.job)
    return None


def _record_progress(attempt: Attempt, node: AttemptNode, report: AttemptReport) -> None:
    if report.progress and report.progress != node.progress:
        node.progress = report.progress
        curves.take_from_older_agent(node, report.curve)
    seen = report.milestones
    if attempt.stores_checkpoints:  # A checkpoint then counts only once it has been uploaded.
        seen = seen.model_copy(update={"snapshot_ms": None})
    if node.first_step_ms is None:
        node.first_step_ms = seen.first_step_ms
    # Each only rises: a restarted agent knows less than the server already does.
    for name in ("last_step_ms", "snapshot_ms", "stalled_ms"):
        reported_ms, known_ms = getattr(seen, name), getattr(node, name) or 0
        if reported_ms is not None:
            setattr(node, name, max(min(reported_ms, node.elapsed_ms), known_ms))


def _record_software(tx: Tx, attempt: Attempt, report: AttemptReport) -> None:
    if report.software:
        attempt.job.software = report.software.model_dump()
    if report.pinned_packages is not None and attempt.job.pinned_packages is None:
        attempt.job.pinned_packages = report.pinned_packages
        attempts.wake_agents(tx, attempt)


def _failure(attempt: Attempt, node: AttemptNode, report: AttemptReport) -> Outcome | None:
    if report.failure:
        return outcomes.reported(node, report.failure)
    if attempt.reason_code is not None:
        return None
    if report.phase >= Phase.EXITED and not node.finished_well:
        message = Message("jobs.stopped_unasked", node=node.node_name)
        return outcomes.platform_fault("node_error", message, node.node_id)
    return _hang(attempt) if report.phase == Phase.RUNNING else None


def _hang(attempt: Attempt) -> Outcome | None:
    """No new step, or no sign of life, in a time through which every node has been heard."""
    workload, last_step_ms = attempt.job.workload, attempt.milestones.last_step_ms
    if not workload.can_hang:
        return None
    seconds = workload.spec.hang_timeout
    if last_step_ms is not None:
        last_ms, message = last_step_ms, Message("jobs.no_progress", seconds=seconds)
    elif workload.is_hung_when_quiet:
        last_ms = max(node.elapsed_ms - (node.quiet_ms or 0) for node in attempt.nodes)
        message = Message("jobs.no_life", seconds=seconds)
    else:
        return None
    if attempt.heard_ms - last_ms <= seconds * 1000:
        return None
    return Outcome(outcomes.HUNG, message, Blame.JOB, grace_seconds=outcomes.PEER_GRACE_SECONDS)


def apply_log(tx: Tx, node_id: str, piece: LogPiece) -> None:
    if found := attempts.find_active(tx, node_id, piece.attempt_id):
        logs.append(tx, *found, piece)


def apply_metrics(tx: Tx, node_id: str, message: Metrics) -> None:
    if found := attempts.find_active(tx, node_id, message.attempt_id):
        _, node = found
        curves.take(node, message.curves)


def apply_telemetry(tx: Tx, node_id: str, node_name: str, message: Telemetry) -> list[str]:
    """Return the attempts that have been idle for longer than they asked to be."""
    owners, devices, running = {}, {}, []
    for attempt_id in {sample.attempt_id for sample in message.samples}:
        if attempt_id and (found := attempts.find_active(tx, node_id, attempt_id)):
            attempt, node = found
            owners[attempt_id] = telemetry.Owner(attempt.job_id, node.node_rank)
            devices[attempt_id] = devices_on_agent(node)
            running.append(attempt)
    samples = [
        sample
        for sample in message.samples
        if sample.attempt_id not in devices or sample.device in devices[sample.attempt_id]
    ]
    telemetry.record(tx, node_name, samples, owners)
    return [attempt.id for attempt in running if _is_idle(tx, attempt)]


def _is_idle(tx: Tx, attempt: Attempt) -> bool:
    seconds = attempt.job.workload.gpu_idle_seconds
    ranks = [node.node_rank for node in attempt.nodes if node.phase < Phase.EXITED]
    if not (seconds and ranks):
        return False
    idle_gpus = telemetry.gpus_idle_for(tx, attempt.id, ranks, seconds)
    return idle_gpus == len(ranks) * attempt.job.gpus_per_node


def stop_as_idle(tx: Tx, attempt_id: str) -> None:
    attempt = attempts.lock(tx, attempt_id)
    if attempt.job.state == "running" and attempt.ended_at is None and not attempt.is_kept:
        message = Message("jobs.idle", seconds=attempt.job.workload.gpu_idle_seconds)
        stopping.stop(tx, attempt, Outcome("idle", message, Blame.NOBODY))


def give_up(tx: Tx, node_id: str, attempt_id: str) -> None:
    """End an attempt that the server cannot follow. It is refunded, and its job restarts."""
    attempt = attempts.lock(tx, attempt_id)
    outcome = outcomes.platform_fault("server_error", Message("jobs.server_error"))
    for node in attempt.nodes:
        if node.agent_id == node_id:
            stopping.abandon(tx, attempt, node, outcome)
