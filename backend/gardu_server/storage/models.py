from datetime import datetime

from sqlalchemy import ForeignKey, UniqueConstraint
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
    __table_args__ = (UniqueConstraint("job_id", "node_rank", "path"),)

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"))
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"))
    node_rank: Mapped[int]
    path: Mapped[str]
    store: Mapped[str | None]  # A region's, or else the server's own.
    sha256: Mapped[str]
    size_bytes: Mapped[int]
