from datetime import datetime

from sqlalchemy import ForeignKey, Index, UniqueConstraint, false
from sqlalchemy.orm import Mapped, mapped_column

from gardu_server.core.tables import Key, Table


class Code(Table):
    __tablename__ = "code"
    __table_args__ = (UniqueConstraint("org_id", "sha256"),)

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"))
    sha256: Mapped[str]
    size_bytes: Mapped[int]
    created_at: Mapped[datetime]


class Output(Table):
    __tablename__ = "outputs"
    __table_args__ = (UniqueConstraint("job_id", "node_rank", "path"), Index(None, "job_id", "id"))

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"))
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"))
    node_rank: Mapped[int]
    path: Mapped[str]
    store: Mapped[str | None]  # A region's, or else the server's own.
    sha256: Mapped[str]
    size_bytes: Mapped[int]
    attempt: Mapped[int | None]
    is_from_job_folder: Mapped[bool] = mapped_column(default=False, server_default=false())


class OutputTotal(Table):
    """Kept as files arrive: adding up a million rows for each of them would never end."""

    __tablename__ = "output_totals"

    job_id: Mapped[Key] = mapped_column(ForeignKey("jobs.id"))
    files: Mapped[int]
    size_bytes: Mapped[int]
