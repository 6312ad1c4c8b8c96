"""Decides that an attempt hangs: it has stopped making steps, or has shown no life at all."""

from gardu.protocol.agent import AttemptReport, Phase
from gardu_server.core.platform import Tx
from gardu_server.jobs import outcomes
from gardu_server.jobs.models import Attempt, AttemptNode
from gardu_server.jobs.outcomes import Outcome


def note_quiet(tx: Tx, node: AttemptNode, report: AttemptReport, elapsed_ms: int) -> None:
    """Before the node's own time moves on to `elapsed_ms`."""
    advance_ms = max(0, elapsed_ms - node.elapsed_ms)
    if advance_ms > tx.settings.node_dead_seconds * 1000:
        advance_ms = 0  # The node was unheard, and whatever cut it off may have held the job up.
    quiet_ms = report.quiet_ms if report.phase == Phase.RUNNING else 0
    node.quiet_ms = min(quiet_ms, (node.quiet_ms or 0) + advance_ms)


def verdict(attempt: Attempt) -> Outcome | None:
    """Only over time through which every node has been heard."""
    job, last_step_ms = attempt.job, attempt.milestones.last_step_ms
    timeout_seconds = job.spec["hang_timeout"]
    must_show_since_ms = attempt.heard_ms - timeout_seconds * 1000
    if last_step_ms is not None:
        return outcomes.hung(timeout_seconds) if last_step_ms < must_show_since_ms else None
    if job.service or job.spec["kind"] == "notebook":
        return None
    last_life_ms = max(node.elapsed_ms - (node.quiet_ms or 0) for node in attempt.nodes)
    return outcomes.lifeless(timeout_seconds) if last_life_ms < must_show_since_ms else None
