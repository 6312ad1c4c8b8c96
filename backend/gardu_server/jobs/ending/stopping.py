"""Stops an attempt, and closes it once its nodes are done. Callers lock the organisation."""

from datetime import timedelta

from gardu.messages import Message, sentences
from gardu.models import FINAL_STATES
from gardu.protocol.agent import Phase
from gardu_server.billing.metering import meters
from gardu_server.core import metrics
from gardu_server.core.platform import Tx
from gardu_server.fleet import allocations, nodes
from gardu_server.jobs import attempts, outcomes, states
from gardu_server.jobs.ending import conclusion, keeping, undelivered
from gardu_server.jobs.models import Attempt, AttemptNode, Job
from gardu_server.jobs.outcomes import Blame, Outcome

# Nodes' times are known only to a heartbeat or so, so events this close count as simultaneous.
_SAME_MOMENT_MS = 3000
# Most deliveries end sooner, and their attempts are then closed in one step.
_BRIEF_DELIVERY = timedelta(seconds=1)


def cancel(tx: Tx, job: Job) -> None:
    if job.state == "queued":
        states.move(tx, job, "cancelled", "cancelled", outcomes.CANCELLED.message, is_reason=True)
    elif job.state not in FINAL_STATES:
        job.cancel_requested = True
        stop(tx, attempts.current(tx, job), outcomes.CANCELLED)


def stop(tx: Tx, attempt: Attempt, outcome: Outcome, *, heard_ms: int | None = None) -> None:
    """End the whole gang. The first cause stands, unless `outcome` turns out to have caused it.

    `heard_ms` is when the node that `outcome` is about was last known to be running.
    """
    if attempt.closed_at:
        return
    job = attempt.job
    if attempt.is_kept:
        if outcome.blame != Blame.JOB:  # Why it is kept no longer.
            states.record_event(tx, job, outcome.code, outcome.message)
        keeping.end(tx, attempt)
    is_first = attempt.reason_code is None
    if is_first or _is_root_cause(attempt, outcome, heard_ms):
        attempt.reason_code, attempt.reason_message = outcome.code, outcome.message
        attempt.blame, attempt.exit_code = outcome.blame, outcome.exit_code
        attempt.is_secondary = outcome.is_secondary
        if outcome.node_id:
            job.suspect_node_ids = sorted({*job.suspect_node_ids, outcome.node_id})
        if job.state == "stopping":
            job.reason_code, job.reason_message = outcome.code, outcome.message
            states.record_event(tx, job, outcome.code, outcome.message)
        else:
            states.move(tx, job, "stopping", outcome.code, outcome.message, is_reason=True)
        if is_first:
            attempt.stopped_at_ms = max(node.elapsed_ms for node in attempt.nodes)
            if attempt.ended_at:  # Only the outputs are left, and they keep their time.
                states.set_deadline(tx, job, tx.settings.collect_timeout_seconds)
    # A rank that crashes while the gang is stopping does not cut the others' grace period short.
    if is_first or outcome.blame == Blame.PLATFORM:
        graces = (job.grace_seconds, outcome.grace_seconds, attempt.stop_grace_seconds)
        attempt.stop_grace_seconds = min(grace for grace in graces if grace is not None)
    attempts.wake_agents(tx, attempt)
    if attempt.launched_at is None:
        for node in attempt.nodes:
            node.phase = Phase.DONE
    settle(tx, attempt)


def give_way(tx: Tx, attempt: Attempt, outcome: Outcome) -> None:
    """For one with no GPU. If it is stopping already, it keeps its reason and loses its time."""
    if attempt.has_exited:
        return
    if attempt.stop_grace_seconds is None:
        stop(tx, attempt, outcome)
    elif attempt.stop_grace_seconds > outcomes.GIVING_WAY_SECONDS:
        attempt.stop_grace_seconds = outcomes.GIVING_WAY_SECONDS
        attempts.wake_agents(tx, attempt)


def _is_root_cause(attempt: Attempt, outcome: Outcome, heard_ms: int | None) -> bool:
    if attempt.is_secondary and outcome.blame == Blame.JOB:
        return not outcome.is_secondary
    if attempt.blame == Blame.PLATFORM or outcome.blame != Blame.PLATFORM or heard_ms is None:
        return False
    if attempt.blame != Blame.JOB:
        return True  # It was being stopped gracefully, and the fault took its last chance to save.
    if attempt.is_secondary and attempt.was_kept and outcome.code == "gpu_error":
        return True  # Its node ran on while the GPU was probed, so the times do not tell.
    # When a node dies, its peers crash on the broken connection long before it is missed.
    return heard_ms <= (attempt.stopped_at_ms or 0) + _SAME_MOMENT_MS


def abandon(tx: Tx, attempt: Attempt, node: AttemptNode, outcome: Outcome) -> None:
    """Stop waiting for a node. If it comes back, it finds the attempt gone and kills it."""
    if node.phase == Phase.DONE:
        return
    node.is_cut_off = node.phase < Phase.EXITED
    node.phase, node.finished_well = Phase.DONE, False
    if node.has_undelivered and outcome.code != outcomes.COLLECT_TIMEOUT:
        # The node is lost. The operator's own may come back with them; a rented one is replaced.
        node.has_undelivered = not nodes.is_rented(tx, node.agent_id)
    if node.has_undelivered:
        undelivered.keep(tx, attempt, node)
    stop(tx, attempt, outcome, heard_ms=node.elapsed_ms if node.is_cut_off else None)


def settle(tx: Tx, attempt: Attempt) -> None:
    """Once every command has ended, free the GPUs. Once every node is done, close the attempt."""
    if attempt.closed_at or not attempt.has_exited:
        return
    if attempt.is_kept:
        keeping.end(tx, attempt)
    job, is_done = attempt.job, all(node.phase == Phase.DONE for node in attempt.nodes)
    if attempt.is_timed_by_pods:  # It is billed until its pods are gone, and closed then.
        if (is_done and allocations.end_gang(tx, attempt.id)) or job.deadline_at is None:
            states.set_deadline(tx, job, tx.settings.collect_timeout_seconds)
        return
    if attempt.started_at and attempt.ended_at is None:
        attempt.ended_at = attempt.started_at + timedelta(milliseconds=attempt.heard_ms)
        states.set_deadline(tx, job, tx.settings.collect_timeout_seconds)
    if is_done:
        close(tx, attempt)
    elif attempt.ended_at and tx.now - attempt.ended_at >= _BRIEF_DELIVERY:
        _leave_to_deliver(tx, attempt)


def _leave_to_deliver(tx: Tx, attempt: Attempt) -> None:
    """Saving files needs no GPU, so the bill is fixed and the next job may start meanwhile."""
    job = attempt.job
    if job.state == "running":
        states.move(tx, job, "stopping", "delivering", Message("jobs.delivering"), is_reason=True)
        states.set_deadline(tx, job, tx.settings.collect_timeout_seconds)
    delivering = [node for node in attempt.nodes if node.phase < Phase.DONE]
    if attempt.freed_at or attempt.has_own_agents or any(node.crowds_disk for node in delivering):
        return
    attempt.freed_at = tx.now
    meters.close(tx, attempt.id, attempt.billed_ms)
    nodes.begin_delivery(tx, attempt.id, [node.node_id for node in delivering])
    nodes.release(tx, attempt.id, has_gpus=job.gpus_per_node > 0)


def close(tx: Tx, attempt: Attempt) -> None:
    if attempt.is_timed_by_pods and attempt.started_at:
        attempt.ended_at = attempt.started_at + timedelta(milliseconds=attempt.billed_ms)
        if attempt.blame == Blame.PLATFORM and not attempt.is_disrupted:
            unconfirmed = Message("jobs.fault_unconfirmed")
            attempt.blame = Blame.JOB
            attempt.reason_message = sentences(attempt.reason_message, unconfirmed)
    attempt.closed_at, attempt.sealed_secrets, attempt.ssh_key = tx.now, None, None
    if attempt.freed_at:
        nodes.end_delivery(tx, attempt.id)
    else:
        meters.close(tx, attempt.id, attempt.billed_ms)
        nodes.release(tx, attempt.id, has_gpus=attempt.job.gpus_per_node > 0)
    if attempt.has_own_agents:
        if not any(node.has_undelivered for node in attempt.nodes):  # Or when those expire.
            allocations.end_gang(tx, attempt.id)
    elif attempt.launched_at is None:
        allocations.end_soon(tx, [node.node_id for node in attempt.nodes])
    conclusion.conclude(tx, attempt)
    tx.after_commit.append(metrics.ATTEMPTS_ENDED.labels(attempt.blame or Blame.NOBODY).inc)
