"""The way out of every state: lost nodes and missed deadlines."""

from sqlalchemy import select

from gardu.protocol.agent import Phase
from gardu.units import format_seconds
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.fleet import nodes, provisioning
from gardu_server.identity.permissions import lock_org
from gardu_server.jobs import attempts, dependencies, outcomes, states
from gardu_server.jobs.models import Job
from gardu_server.jobs.outcomes import Blame, Outcome
from gardu_server.jobs.scheduling import queue


def leave_unfit_nodes(platform: Platform) -> None:
    """End each attempt whose node is gone or never came up, and stop each on a draining one."""
    with platform.read() as tx:
        unfit = nodes.unfit_claims(tx)
    for found in unfit:
        with suppress_and_log("unfit node", attempt_id=found.attempt_id), platform.write() as tx:
            attempt = attempts.lock(tx, found.attempt_id)
            [node] = [s for s in attempt.nodes if found.node_id in (s.node_id, s.agent_id)]
            code, message = found.failure_code, found.failure_message
            if code and message and (code in provisioning.CAUSED_BY_JOB or not attempt.launched_at):
                attempts.abandon(tx, attempt, node, outcomes.not_provided(node, code, message))
            elif found.is_gone:
                attempts.abandon(tx, attempt, node, outcomes.node_lost(node))
            elif attempt.reason_code or node.phase >= Phase.EXITED:
                continue
            elif found.is_draining:
                attempts.stop(tx, attempt, outcomes.drained(node))
            elif not attempt.launched_at:  # Later, the agent knows whose GPU the fault is on.
                attempts.stop(tx, attempt, outcomes.faulty(node))


def enforce_deadlines(platform: Platform, *, queued_only: bool = False) -> None:
    with platform.read() as tx:
        query = select(Job.org_id, Job.id).where(Job.deadline_at <= tx.now)
        overdue = tx.execute(query.filter_by(state="queued") if queued_only else query).all()
    for org_id, job_id in overdue:
        with suppress_and_log("deadline", job_id=job_id), platform.write() as tx:
            lock_org(tx, org_id)
            job = tx.get_one(Job, job_id)
            if job.deadline_at and job.deadline_at <= tx.now:
                _time_out(tx, job)


def _time_out(tx: Tx, job: Job) -> None:
    is_held = job.reservation_id or job.reason_code == queue.SWEEP_LIMIT
    if job.state == "queued" and (is_held or dependencies.is_waiting(tx, job)):
        # The end of that reservation, or of those jobs, is its way out.
        states.set_deadline(tx, job, tx.settings.queue_timeout_seconds)
        return
    if job.state == "queued":
        waited = format_seconds(tx.settings.queue_timeout_seconds)
        message = f"The job waited {waited} and did not start. {job.reason_message or ''}".strip()
        states.move(tx, job, "failed", "queue_timeout", message, is_reason=True)
        return
    attempt = attempts.current(tx, job)
    if job.state in ("provisioning", "starting"):
        attempts.stop(
            tx,
            attempt,
            outcomes.platform_fault("start_timeout", "The nodes did not get ready in time."),
        )
        return
    is_collecting = all(node.phase >= Phase.EXITED for node in attempt.nodes)
    for node in attempt.nodes:
        if is_collecting:
            message = f"The node {node.node_name} did not deliver the outputs in time."
            outcome = Outcome(attempts.COLLECT_TIMEOUT, message, Blame.NOBODY)
            attempts.abandon(tx, attempt, node, outcome)
        elif node.phase < Phase.EXITED:
            attempts.abandon(tx, attempt, node, outcomes.node_lost(node))
