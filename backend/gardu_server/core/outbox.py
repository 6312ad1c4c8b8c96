"""Tasks for the worker. Each stays here, and is sent again, until the worker has finished it."""

from datetime import datetime, timedelta

from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Mapped, mapped_column

from gardu_server.core.platform import Tx
from gardu_server.core.tables import Key, Table

LAUNCH_ATTEMPT = "gardu.launch_attempt"
ADVANCE_ALLOCATION = "gardu.tend_allocation"
SWEEP_POOL = "gardu.sweep_pool"
CHECK_NETWORK = "gardu.check_network"

_FIRST_RESEND_SECONDS = 2
_LONGEST_RESEND_SECONDS = 30


class OutboxTask(Table):
    __tablename__ = "outbox"

    task: Mapped[Key]
    subject_id: Mapped[Key]
    resends: Mapped[int]
    due_at: Mapped[datetime] = mapped_column(index=True)


def enqueue(tx: Tx, task: str, subject_id: str) -> None:
    due_at = tx.now + timedelta(seconds=_FIRST_RESEND_SECONDS)
    tx.insert_if_absent(OutboxTask, task=task, subject_id=subject_id, resends=0, due_at=due_at)
    tx.tasks.append((task, subject_id))


def finish(tx: Tx, task: str, subject_id: str) -> None:
    tx.change(delete(OutboxTask).filter_by(task=task, subject_id=subject_id))


def restart(tx: Tx, task: str, subject_id: str) -> None:
    """Send it now, with no backoff from earlier tries."""
    finish(tx, task, subject_id)
    enqueue(tx, task, subject_id)


def repeat_soon(tx: Tx, task: str, subject_id: str) -> None:
    """For a task that keeps watch, and so is not late."""
    due_at = tx.now + timedelta(seconds=_FIRST_RESEND_SECONDS)
    row = update(OutboxTask).filter_by(task=task, subject_id=subject_id)
    tx.change(row.values(resends=0, due_at=due_at))


def resent(tx: Tx) -> int:
    return tx.scalar(select(func.count()).where(OutboxTask.resends > 0)) or 0


def resend_overdue(tx: Tx) -> None:
    overdue = select(OutboxTask).where(OutboxTask.due_at <= tx.now).limit(1000)
    for row in tx.scalars(overdue.with_for_update(skip_locked=True)):
        row.resends += 1
        pause_seconds = min(_FIRST_RESEND_SECONDS * row.resends, _LONGEST_RESEND_SECONDS)
        row.due_at = tx.now + timedelta(seconds=pause_seconds)
        tx.tasks.append((row.task, row.subject_id))
