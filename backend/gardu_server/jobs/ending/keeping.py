"""`keep_on_failure`: a failed attempt goes on running, and is billed, so that people can get in.

Its failure is recorded at once as the attempt's first cause. Only the order to stop waits, until
the job's deadline or until anything else stops the attempt.
"""

from datetime import timedelta

from gardu.messages import Message, lines
from gardu.protocol.agent import AttemptReport, Phase
from gardu_server.core.platform import Tx
from gardu_server.jobs import attempts, logs, outcomes, states
from gardu_server.jobs.models import Attempt
from gardu_server.jobs.outcomes import Blame, Outcome

KEPT = "kept_after_failure"


def applies(attempt: Attempt, report: AttemptReport, failure: Outcome) -> bool:
    is_whole = report.phase == Phase.RUNNING and (report.is_kept or failure.code == outcomes.HUNG)
    is_wanted = attempt.job.keep_seconds is not None and failure.blame == Blame.JOB
    return is_whole and is_wanted and attempt.job.state == "running"


def keep(tx: Tx, attempt: Attempt, failure: Outcome) -> None:
    """Nodes repeat their failures. A later one counts only if the first was its result."""
    job, is_first = attempt.job, not attempt.is_kept
    if not (is_first or (attempt.is_secondary and not failure.is_secondary)):
        return
    attempt.reason_code, attempt.reason_message = failure.code, failure.message
    attempt.blame, attempt.exit_code = failure.blame, failure.exit_code
    attempt.is_secondary = failure.is_secondary
    if is_first:
        attempt.stopped_at_ms = max(node.elapsed_ms for node in attempt.nodes)
        job.deadline_at = tx.now + timedelta(seconds=job.keep_seconds or 0)
        logs.note(tx, job.id, str(_terms(tx, attempt)))
    job.reason_code, job.reason_message = KEPT, lines(_terms(tx, attempt), failure.message)
    states.record_event(tx, job, KEPT, job.reason_message)


def _terms(tx: Tx, attempt: Attempt) -> Message:
    job = attempt.job
    until = (job.deadline_at or tx.now).astimezone(tx.settings.time_zone)
    return Message(
        "jobs.kept_after_failure",
        job_id=job.id,
        until=f"{until:%Y-%m-%d %H:%M:%S %Z}",
        price_idr=job.terms.idr_per_hour,
    )


def end(tx: Tx, attempt: Attempt) -> None:
    """Stop a kept attempt, for the failure that it was kept after."""
    job, code, message = attempt.job, attempt.reason_code, attempt.reason_message
    if not (code and message):
        raise ValueError(f"{attempt.id} has not failed")
    states.move(tx, job, "stopping", code, message, is_reason=True)
    attempt.stop_grace_seconds = min(job.grace_seconds, outcomes.PEER_GRACE_SECONDS)
    attempts.wake_agents(tx, attempt)
