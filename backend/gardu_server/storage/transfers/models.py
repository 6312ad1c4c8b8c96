from datetime import datetime

from sqlalchemy import ForeignKey, Index, LargeBinary, Text
from sqlalchemy.orm import Mapped, mapped_column

from gardu.messages import Message
from gardu.models import TransferKind, TransferState
from gardu_server.core.tables import Json, Key, Table


class Transfer(Table):
    __tablename__ = "volume_transfers"
    __table_args__ = (Index(None, "org_id", "id"),)

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"))
    kind: Mapped[TransferKind] = mapped_column(Text)
    source: Mapped[str]  # As it is shown, like `target`.
    target: Mapped[str]
    source_volume_id: Mapped[str | None] = mapped_column(ForeignKey("volumes.id"))
    target_volume_id: Mapped[str | None] = mapped_column(ForeignKey("volumes.id"))
    options: Mapped[Json]  # An `Options`.
    # The outside address in full, since its query may hold a signature. None once it has ended.
    sealed_url: Mapped[bytes | None] = mapped_column(LargeBinary)
    state: Mapped[TransferState] = mapped_column(Text)
    reason_code: Mapped[str | None]
    reason_message: Mapped[Message | None]
    files: Mapped[int | None]
    size_bytes: Mapped[int | None]
    done_files: Mapped[int] = mapped_column(default=0)
    done_bytes: Mapped[int] = mapped_column(default=0)
    moved_bytes: Mapped[int] = mapped_column(default=0)
    skipped_links: Mapped[int] = mapped_column(default=0)
    multipart_upload: Mapped[Json | None]  # The large object that an export is writing.
    lease_token: Mapped[str | None]
    # From when any worker may take it, which is the end of its lease. None once it has ended.
    due_at: Mapped[datetime | None] = mapped_column(index=True)
    created_at: Mapped[datetime]
    finished_at: Mapped[datetime | None] = mapped_column(index=True)


class FetchedChunk(Table):
    """A stored chunk of a large file that is not whole yet, from which any import goes on."""

    __tablename__ = "fetched_chunks"

    volume_id: Mapped[Key] = mapped_column(ForeignKey("volumes.id"))
    stamp: Mapped[Key]
    number: Mapped[int] = mapped_column(primary_key=True)
    sha256: Mapped[str]
    created_at: Mapped[datetime] = mapped_column(index=True)
