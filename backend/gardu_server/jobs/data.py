"""What storage needs to know of jobs, and the rounds in which a gang uploads its checkpoints."""

from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import select

from gardu.protocol.agent import Attached, Round
from gardu_server.core.platform import Tx
from gardu_server.fleet import inventory
from gardu_server.jobs import attempts, reports
from gardu_server.jobs.models import Job


class Grant(NamedTuple):
    org_id: str
    job_id: str
    region: str
    volumes: list[Attached]
    stores_checkpoints: bool
    resume_from: str | None


def grant(tx: Tx, node_id: str, attempt_id: str) -> Grant:
    attempt, seat = reports.require_seat(tx, node_id, attempt_id)
    job, region = attempt.job, inventory.region_of(tx, seat.node_id)
    return Grant(
        job.org_id, job.id, region, job.volumes, attempt.stores_checkpoints, job.spec["resume_from"]
    )


def note_round(tx: Tx, node_id: str, attempt_id: str, round_: Round) -> bool:
    """Return whether every node has now saved it. Only then does its checkpoint count."""
    attempt, seat = reports.require_seat(tx, node_id, attempt_id)
    if seat.node_rank == 0 and round_.number > attempt.begun_round:
        attempt.begun_round, attempt.round_snapshot_ms = round_.number, round_.snapshot_ms
    if round_.is_saved:
        seat.saved_round = max(seat.saved_round, round_.number)
    attempts.wake_agents(tx, attempt)
    if not attempt.settled_round < attempt.begun_round <= min(s.saved_round for s in attempt.seats):
        return False
    attempt.settled_round, first = attempt.begun_round, attempt.seats[0]
    if attempt.round_snapshot_ms is not None:
        first.snapshot_ms = max(attempt.round_snapshot_ms, first.snapshot_ms or 0)
    return True


def org_ids_of(tx: Tx, job_ids: Collection[str]) -> dict[str, str]:
    return dict(tx.execute(select(Job.id, Job.org_id).where(Job.id.in_(job_ids))).all())


def user_of(tx: Tx, org_id: str, volume_id: str) -> str | None:
    """An unfinished job that names it."""
    unfinished = select(Job.id).filter_by(org_id=org_id, finished_at=None)
    return tx.scalar(unfinished.where(Job.volume_ids.contains(volume_id, autoescape=True)).limit(1))


def needed_at(tx: Tx, org_id: str, job_id: str) -> datetime:
    """The last moment at which a job's checkpoints were of use, to it or to one that resumes it."""
    specs = tx.scalars(select(Job.spec).filter_by(org_id=org_id, finished_at=None))
    is_wanted = any(spec["resume_from"] == job_id for spec in specs)
    return tx.now if is_wanted else tx.get_one(Job, job_id).finished_at or tx.now
