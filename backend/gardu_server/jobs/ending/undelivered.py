"""Files that an attempt could not deliver. Their node keeps them for a time, for their owner."""

from datetime import timedelta

from sqlalchemy import ColumnElement, delete, select

from gardu.messages import Message
from gardu.protocol import agent
from gardu_server.core import bus
from gardu_server.core.errors import Conflict, NotFound
from gardu_server.core.ids import new_id, new_secret
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.fleet import allocations, nodes
from gardu_server.identity.permissions import get_scoped, lock_org
from gardu_server.jobs import logs, states
from gardu_server.jobs.models import Attempt, AttemptNode, Job, Undelivered

# A download keeps its files a little longer, though not so long as to keep a machine for ever.
_WHILE_FETCHING, _LONGEST_EXTENSION = timedelta(minutes=5), timedelta(hours=6)


class NodeAway(Conflict):
    def __init__(self, node: str) -> None:
        super().__init__(Message("jobs.node_not_answering", node=node))


def keep(tx: Tx, attempt: Attempt, node: AttemptNode) -> None:
    """The caller holds the organisation's lock."""
    kept_seconds = tx.settings.undelivered_kept_seconds
    if nodes.is_rented(tx, node.agent_id):
        kept_seconds = min(kept_seconds, tx.settings.undelivered_rented_seconds)
    expires_at = tx.now + timedelta(seconds=kept_seconds)
    row = Undelivered(
        id=new_id("und"),
        org_id=attempt.org_id,
        job_id=attempt.job_id,
        attempt_id=attempt.id,
        attempt=attempt.number,
        node_rank=node.node_rank,
        agent_id=node.agent_id,
        node=node.node_name,
        expires_at=expires_at,
        extensible_until=expires_at + _LONGEST_EXTENSION,
    )
    tx.add(row)
    nodes.keep_files_until(tx, node.agent_id, row.expires_at)
    message = Message(
        "jobs.files_kept", node=row.node, seconds=kept_seconds, **_how_to_fetch(tx, row)
    )
    states.record_event(tx, attempt.job, "files_kept", message)
    logs.note(tx, row.job_id, str(message))


def reminder(tx: Tx, attempt_id: str) -> Message | None:
    """For the job's reason, and so for its owner's email."""
    row = _first_to_expire(tx, attempt_id)
    return Message("jobs.files_reminder", **_how_to_fetch(tx, row)) if row else None


def of_node(tx: Tx, node_id: str) -> list[agent.Undelivered]:
    rows = tx.scalars(select(Undelivered).filter_by(agent_id=node_id).where(is_kept(tx)))
    return [agent.Undelivered.model_validate(row, from_attributes=True) for row in rows]


def ask_node(platform: Platform, job: Job, undelivered_id: str, skip_files: int) -> Undelivered:
    """Have the node send them, under the row's new `fetch_id`."""
    with platform.write() as tx:
        lock_org(tx, job.org_id)
        noun = Message("jobs.noun_output")
        row = get_scoped(tx, Undelivered, job.org_id, noun, id=undelivered_id, job_id=job.id)
        if row.expires_at <= tx.now:
            raise NotFound(noun)
        if not nodes.is_ready(tx, row.agent_id):
            raise NodeAway(row.node)
        row.fetch_id, row.skip_files = new_secret("fetch"), skip_files
        _prolong(tx, row)
        tx.wake(bus.node_topic(row.agent_id))
    return row


def extend(platform: Platform, org_id: str, undelivered_id: str) -> None:
    with platform.write() as tx:
        lock_org(tx, org_id)
        if row := tx.get(Undelivered, undelivered_id):
            _prolong(tx, row)


def expire(platform: Platform) -> None:
    """The node then deletes them. A gang that was made for the attempt alone is ended."""
    with platform.read() as tx:
        overdue = tx.scalars(select(Undelivered).where(~is_kept(tx))).all()
    for row in overdue:
        with suppress_and_log("undelivered files", job_id=row.job_id), platform.write() as tx:
            lock_org(tx, row.org_id)
            tx.change(delete(Undelivered).filter_by(id=row.id).where(~is_kept(tx)))
            attempt = tx.get_one(Attempt, row.attempt_id)
            if attempt.closed_at and _first_to_expire(tx, attempt.id) is None:
                allocations.end_gang(tx, attempt.id)
            tx.wake(bus.node_topic(row.agent_id))


def _prolong(tx: Tx, row: Undelivered) -> None:
    row.expires_at = min(max(row.expires_at, tx.now + _WHILE_FETCHING), row.extensible_until)
    nodes.keep_files_until(tx, row.agent_id, row.expires_at)


def is_kept(tx: Tx) -> ColumnElement[bool]:
    return Undelivered.expires_at > tx.now


def _how_to_fetch(tx: Tx, row: Undelivered) -> dict[str, str]:
    until = row.expires_at.astimezone(tx.settings.time_zone)
    return {"job_id": row.job_id, "until": f"{until:%Y-%m-%d %H:%M %Z}"}


def _first_to_expire(tx: Tx, attempt_id: str) -> Undelivered | None:
    query = select(Undelivered).filter_by(attempt_id=attempt_id).order_by(Undelivered.expires_at)
    return tx.scalars(query).first()
