"""How often this fleet breaks a job, for choosing how often to checkpoint."""

from datetime import timedelta

from sqlalchemy import func, select

from gardu_server.core.platform import Tx
from gardu_server.jobs.models import Attempt, AttemptNode
from gardu_server.jobs.outcomes import Blame

_WINDOW = timedelta(days=30)
# A cautious first guess, of one fault in this much of a node's work, which the record outweighs.
_PRIOR = timedelta(days=30)


def node_mtbf_seconds(tx: Tx) -> float:
    """A busy node's mean time between the platform's faults."""

    def measure() -> float:
        recent = (Attempt.closed_at >= tx.now - _WINDOW) & Attempt.started_at.is_not(None)
        busy_ms = tx.scalar(select(func.sum(AttemptNode.elapsed_ms)).join(Attempt).where(recent))
        faults = tx.scalar(
            select(func.count(Attempt.id)).where(recent, Attempt.blame == Blame.PLATFORM)
        )
        return (int(busy_ms or 0) / 1000 + _PRIOR.total_seconds()) / ((faults or 0) + 1)

    return tx.platform.cached("node_mtbf_seconds", timedelta(minutes=10), measure)
