from datetime import datetime

from sqlalchemy import ForeignKey, Index, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from gardu.messages import Message
from gardu_server.core.tables import Json, Key, Table


class Schedule(Table):
    """Its organisation's lock guards it and its runs."""

    __tablename__ = "schedules"
    __table_args__ = (Index(None, "org_id", "id"),)

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"))
    # Who last saved or resumed it, and with which key.
    member_id: Mapped[str] = mapped_column(ForeignKey("members.id"))
    key_id: Mapped[str]
    name: Mapped[str]
    spec: Mapped[Json]  # Only the keys that were given, so each run fills in the rest anew.
    # From when it was last saved or run. They are only shown.
    filled_spec: Mapped[Json]
    estimate: Mapped[Json]

    state: Mapped[str]
    reason_code: Mapped[str | None]
    reason_message: Mapped[Message | None]
    next_run_at: Mapped[datetime | None] = mapped_column(index=True)  # Only while it is active.
    last_job_id: Mapped[str | None]
    created_at: Mapped[datetime]
    replaced_at: Mapped[datetime | None]

    @property
    def cron_line(self) -> str:
        return str(self.spec["schedule"])


class Run(Table):
    """What became of one due time. Its key keeps that time from being used twice."""

    __tablename__ = "schedule_runs"
    __table_args__ = (UniqueConstraint("schedule_id", "number"),)

    schedule_id: Mapped[Key] = mapped_column(ForeignKey("schedules.id"))
    due_at: Mapped[datetime] = mapped_column(primary_key=True)
    number: Mapped[int]
    outcome: Mapped[str]
    reason_code: Mapped[str | None]
    reason_message: Mapped[Message | None]
    job_id: Mapped[str | None]
