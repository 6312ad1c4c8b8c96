"""Files that an attempt could not deliver. Their node keeps them for a time, for their owner."""

from datetime import timedelta

from sqlalchemy import ColumnElement, delete, select

from gardu import models as answers
from gardu.protocol import agent
from gardu.units import format_seconds
from gardu_server.core import bus
from gardu_server.core.errors import Conflict, NotFound
from gardu_server.core.ids import new_id, new_secret
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Platform, Tx
from gardu_server.fleet import allocations, nodes
from gardu_server.identity.permissions import get_scoped, lock_org, scoped
from gardu_server.jobs import logs, states
from gardu_server.jobs.models import Attempt, AttemptNode, Undelivered

# A download keeps its files a little longer, though not so long as to keep a machine for ever.
_WHILE_FETCHING, _LONGEST_EXTENSION = timedelta(minutes=5), timedelta(hours=6)


class NodeAway(Conflict):
    def __init__(self, node: str) -> None:
        super().__init__(f"The node {node} is not answering. Try again, or ask an admin.")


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
    message = (
        f"The files that were not delivered stay on {row.node} for "
        f"{format_seconds(kept_seconds)}, until {_local_time(tx, row)}. "
        f"Fetch them with 'gardu download {row.job_id}', or from the job's page."
    )
    states.record_event(tx, attempt.job, "files_kept", message)
    logs.note(tx, row.job_id, message)


def first_to_expire(tx: Tx, attempt_id: str) -> Undelivered | None:
    query = select(Undelivered).filter_by(attempt_id=attempt_id).order_by(Undelivered.expires_at)
    return tx.scalars(query).first()


def reminder(tx: Tx, row: Undelivered) -> str:
    """What the job's reason, and so its owner's email, says of them."""
    return (
        f"The files that were not delivered are kept until {_local_time(tx, row)}. "
        f"Fetch them with 'gardu download {row.job_id}', or from the job's page."
    )


def of_node(tx: Tx, node_id: str) -> list[agent.Undelivered]:
    rows = tx.scalars(select(Undelivered).filter_by(agent_id=node_id).where(_is_kept(tx)))
    return [agent.Undelivered.model_validate(row, from_attributes=True) for row in rows]


def list_kept(tx: Tx, org_id: str, job_id: str, paging: PageRequest) -> Rows[answers.Undelivered]:
    query = scoped(Undelivered, org_id).filter_by(job_id=job_id).where(_is_kept(tx))
    rows = paginate(tx, query, Undelivered.id, paging, newest_first=True)
    return Rows([answers.Undelivered.model_validate(row) for row in rows.items], rows.next_cursor)


def ask_node(tx: Tx, org_id: str, job_id: str, undelivered_id: str, skip_files: int) -> Undelivered:
    """Have the node send them, under the row's new `fetch_id`."""
    lock_org(tx, org_id)
    row = get_scoped(tx, Undelivered, org_id, "output", id=undelivered_id, job_id=job_id)
    if row.expires_at <= tx.now:
        raise NotFound("output")
    if not nodes.is_ready(tx, row.agent_id):
        raise NodeAway(row.node)
    row.fetch_id, row.skip_files = new_secret("fetch"), skip_files
    _prolong(tx, row)
    tx.wake(bus.node_topic(row.agent_id))
    return row


def note_fetching(tx: Tx, org_id: str, undelivered_id: str) -> None:
    lock_org(tx, org_id)
    if row := tx.get(Undelivered, undelivered_id):
        _prolong(tx, row)


def expire(platform: Platform) -> None:
    """The node then deletes them. A gang that was made for the attempt alone is ended."""
    with platform.read() as tx:
        overdue = tx.scalars(select(Undelivered).where(~_is_kept(tx))).all()
    for row in overdue:
        with suppress_and_log("undelivered files", job_id=row.job_id), platform.write() as tx:
            lock_org(tx, row.org_id)
            tx.change(delete(Undelivered).filter_by(id=row.id).where(~_is_kept(tx)))
            attempt = tx.get_one(Attempt, row.attempt_id)
            if attempt.closed_at and first_to_expire(tx, attempt.id) is None:
                allocations.end_gang(tx, attempt.id)
            tx.wake(bus.node_topic(row.agent_id))


def _prolong(tx: Tx, row: Undelivered) -> None:
    row.expires_at = min(max(row.expires_at, tx.now + _WHILE_FETCHING), row.extensible_until)
    nodes.keep_files_until(tx, row.agent_id, row.expires_at)


def _is_kept(tx: Tx) -> ColumnElement[bool]:
    return Undelivered.expires_at > tx.now


def _local_time(tx: Tx, row: Undelivered) -> str:
    return f"{row.expires_at.astimezone(tx.settings.time_zone):%Y-%m-%d %H:%M %Z}"
