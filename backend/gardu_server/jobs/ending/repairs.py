"""Ends what would otherwise wait for ever: attempts on lost nodes, and jobs past a deadline."""

from sqlalchemy import select

from gardu.messages import Message, sentences
from gardu.protocol.agent import Phase
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.fleet import nodes, provisioning
from gardu_server.identity.permissions import lock_org
from gardu_server.jobs import attempts, dependencies, outcomes, states
from gardu_server.jobs.ending import keeping, stopping
from gardu_server.jobs.models import Job
from gardu_server.jobs.outcomes import Blame, Outcome


def leave_unfit_nodes(platform: Platform) -> None:
    """End each attempt whose node is gone or never came up, and stop each on a draining one."""
    with platform.read() as tx:
        unfit = nodes.unfit_in_use(tx)
    for found in unfit:
        with suppress_and_log("unfit node", attempt_id=found.attempt_id), platform.write() as tx:
            attempt = attempts.lock(tx, found.attempt_id)
            [node] = [n for n in attempt.nodes if found.node_id in (n.node_id, n.agent_id)]
            code, message = found.failure_code, found.failure_message
            if code and message and (code in provisioning.CAUSED_BY_JOB or not attempt.launched_at):
                stopping.abandon(tx, attempt, node, outcomes.not_provided(node, code, message))
            elif found.is_gone:
                stopping.abandon(tx, attempt, node, outcomes.node_lost(node))
            elif attempt.stop_grace_seconds is not None or node.phase >= Phase.EXITED:
                continue
            elif found.is_draining:
                message = Message("jobs.drained", node=node.node_name)
                stopping.stop(tx, attempt, Outcome("drained", message, Blame.OPERATOR))
            elif not attempt.launched_at:  # Later, the agent knows whose GPU the fault is on.
                message = Message("jobs.hardware_fault", node=node.node_name)
                fault = outcomes.platform_fault("gpu_error", message, node.node_id)
                stopping.stop(tx, attempt, fault)


def enforce_deadlines(platform: Platform, *, judges_nodes: bool = True) -> None:
    with platform.read() as tx:
        query = select(Job.org_id, Job.id).where(Job.deadline_at <= tx.now)
        if not judges_nodes:  # These two wait for the clock alone.
            query = query.where((Job.state == "queued") | (Job.reason_code == keeping.KEPT))
        overdue = tx.execute(query).all()
    for org_id, job_id in overdue:
        with suppress_and_log("deadline", job_id=job_id), platform.write() as tx:
            lock_org(tx, org_id)
            job = tx.get_one(Job, job_id)
            if job.deadline_at and job.deadline_at <= tx.now:
                _time_out(tx, job)


def _time_out(tx: Tx, job: Job) -> None:
    is_held = job.reservation_id or job.reason_code == states.SWEEP_LIMIT
    if job.state == "queued" and (is_held or dependencies.is_waiting(tx, job)):
        # It waits for a reservation or for other jobs, and those have an end of their own.
        states.set_deadline(tx, job, tx.settings.queue_timeout_seconds)
        return
    if job.state == "queued":
        waited = Message("jobs.queue_timeout", seconds=tx.settings.queue_timeout_seconds)
        message = sentences(waited, job.reason_message)
        states.move(tx, job, "failed", "queue_timeout", message, is_reason=True)
        return
    attempt = attempts.current(tx, job)
    if attempt.is_kept:
        keeping.end(tx, attempt)
        return
    if job.state in ("provisioning", "starting"):
        outcome = outcomes.platform_fault("start_timeout", Message("jobs.start_timeout"))
        stopping.stop(tx, attempt, outcome)
        return
    if all(node.phase == Phase.DONE for node in attempt.nodes):  # Kubernetes does not answer.
        stopping.close(tx, attempt)
        return
    is_collecting = attempt.has_exited
    for node in attempt.nodes:
        if is_collecting:
            message = Message("jobs.collect_timeout", node=node.node_name)
            outcome = Outcome(outcomes.COLLECT_TIMEOUT, message, Blame.NOBODY)
            stopping.abandon(tx, attempt, node, outcome)
        elif node.phase < Phase.EXITED:
            stopping.abandon(tx, attempt, node, outcomes.node_lost(node))
