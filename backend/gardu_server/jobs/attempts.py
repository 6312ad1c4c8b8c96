"""Looks up attempts, for every step of a job's life."""

from sqlalchemy import select

from gardu.messages import Message
from gardu.protocol.agent import Phase
from gardu_server.core import bus
from gardu_server.core.errors import NotFound
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import get_locked
from gardu_server.jobs.models import Attempt, AttemptNode, Job


def lock(tx: Tx, attempt_id: str) -> Attempt:
    return get_locked(tx, Attempt, Message("jobs.noun_attempt"), attempt_id)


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
        raise NotFound(Message("jobs.noun_attempt_on_node"))
    return found


def ask_for_links(tx: Tx, attempt_id: str, node_rank: int) -> None:
    node = lock(tx, attempt_id).nodes[node_rank]
    node.needs_links = True
    tx.wake(bus.node_topic(node.agent_id))


def wake_agents(tx: Tx, attempt: Attempt) -> None:
    tx.wake(*(bus.node_topic(node.agent_id) for node in attempt.nodes))
