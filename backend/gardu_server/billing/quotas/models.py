from datetime import datetime

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from gardu_server.core.tables import Key, Table


class Quota(Table):
    __tablename__ = "quotas"

    org_id: Mapped[Key] = mapped_column(ForeignKey("orgs.id"))
    max_gpus: Mapped[int | None]
    max_queued_jobs: Mapped[int | None]
    max_gpu_hours_per_month: Mapped[float | None]
    max_storage_gb: Mapped[float | None]


class Share(Table):
    """A limit on the GPUs of one type, or of one project, inside the organisation's own."""

    __tablename__ = "quota_shares"

    org_id: Mapped[Key] = mapped_column(ForeignKey("orgs.id"))
    kind: Mapped[Key]  # "gpu_type" or "project".
    name: Mapped[Key]
    max_gpus: Mapped[int]


class QuotaRequest(Table):
    __tablename__ = "quota_requests"

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"), index=True)
    member_id: Mapped[str] = mapped_column(ForeignKey("members.id"))
    limit: Mapped[str]
    gpu_type: Mapped[str | None]
    project: Mapped[str | None]
    value: Mapped[float]
    reason: Mapped[str]
    state: Mapped[str] = mapped_column(index=True)
    note: Mapped[str] = mapped_column(default="")
    created_at: Mapped[datetime]
    decided_at: Mapped[datetime | None]
