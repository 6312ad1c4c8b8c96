from datetime import datetime

from sqlalchemy import JSON, ForeignKey, Index, Text, UniqueConstraint, false
from sqlalchemy.orm import Mapped, mapped_column

from gardu.models import AllowanceKind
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
    __table_args__ = (
        UniqueConstraint("job_id", "node_rank", "path"),
        Index(None, "job_id", "id"),
        Index(None, "org_id", "sha256"),
    )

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


class UnusedBlob(Table):
    """An object of code or of an output, which is deleted if no row names it when this expires."""

    __tablename__ = "unused_blobs"

    org_id: Mapped[Key] = mapped_column(ForeignKey("orgs.id"))
    store: Mapped[Key]  # A region's, or empty for the server's own.
    sha256: Mapped[Key]
    expires_at: Mapped[datetime] = mapped_column(index=True)
    is_deleting: Mapped[bool] = mapped_column(default=False)


class MountedCheckpoints(Table):
    """A job's folder on a shared mount."""

    __tablename__ = "mounted_checkpoints"

    job_id: Mapped[Key] = mapped_column(ForeignKey("jobs.id"))
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"), index=True)
    mount_id: Mapped[str]
    measured_bytes: Mapped[int] = mapped_column(default=0)  # As a node last saw it.
    size_bytes: Mapped[int] = mapped_column(default=0)  # As the meter counts it.
    is_deleted: Mapped[bool] = mapped_column(default=False)
    # A node has yet to delete it, or else to measure it.
    needs_node: Mapped[bool] = mapped_column(default=False, index=True)


class Allowance(Table):
    """An organisation's code, outputs or checkpoints. What is over `free_bytes` is billed."""

    __tablename__ = "storage_allowances"

    org_id: Mapped[Key] = mapped_column(ForeignKey("orgs.id"))
    kind: Mapped[AllowanceKind] = mapped_column(Text, primary_key=True)
    stored_bytes: Mapped[int]
    # None between an upgrade from 0.1.0 and the start of its meter.
    free_bytes: Mapped[int | None] = mapped_column(index=True)
    override_bytes: Mapped[int | None]  # An admin's, in place of the setting.
    byte_seconds: Mapped[str]  # Its part of the account's.
    is_announced: Mapped[bool]  # The organisation has been told that it is over.

    @property
    def billed_bytes(self) -> int:
        return 0 if self.free_bytes is None else max(0, self.stored_bytes - self.free_bytes)


class Account(Table):
    """An organisation's meter for storage. Its row lock guards all the tables here."""

    __tablename__ = "storage_accounts"

    org_id: Mapped[Key] = mapped_column(ForeignKey("orgs.id"))
    stored_bytes: Mapped[int] = mapped_column(default=0)  # In volumes.
    counted_at: Mapped[datetime]
    # The day that is being counted. These two figures outgrow 64 bits, so they are digits.
    byte_seconds: Mapped[str] = mapped_column(default="0")
    remainder: Mapped[str] = mapped_column(default="0")  # What the last day's rounding left.
    started_at: Mapped[datetime]
    price_idr_per_gb_month: Mapped[int]
    charges: Mapped[int] = mapped_column(default=0)
    owed_idr: Mapped[int] = mapped_column(default=0)
    paid_idr: Mapped[int] = mapped_column(default=0)
    due_at: Mapped[datetime] = mapped_column(index=True)


class Charge(Table):
    """Triggers refuse any UPDATE or DELETE."""

    __tablename__ = "storage_charges"

    org_id: Mapped[Key] = mapped_column(ForeignKey("orgs.id"))
    number: Mapped[int] = mapped_column(primary_key=True)
    started_at: Mapped[datetime]
    ended_at: Mapped[datetime]
    byte_seconds: Mapped[str]
    # The parts of it that were over an allowance. The rest was in volumes.
    code_byte_seconds: Mapped[str] = mapped_column(server_default="0")
    outputs_byte_seconds: Mapped[str] = mapped_column(server_default="0")
    checkpoints_byte_seconds: Mapped[str] = mapped_column(server_default="0")
    price_idr_per_gb_month: Mapped[int]
    cost_idr: Mapped[int]


class Space(Table):
    """The scope of deduplication: an organisation's volumes in a region, or a job's checkpoints."""

    __tablename__ = "spaces"

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"), index=True)
    region: Mapped[str]
    store: Mapped[str | None]
    is_billed: Mapped[bool]  # From its first byte. Checkpoints have an allowance instead.
    stored_bytes: Mapped[int] = mapped_column(default=0)
    unfinished_bytes: Mapped[int] = mapped_column(default=0)  # In chunks of no file yet.


class Chunk(Table):
    __tablename__ = "chunks"

    space_id: Mapped[Key] = mapped_column(ForeignKey("spaces.id"))
    sha256: Mapped[Key]
    # New each time, so that a late delete can never hit the same bytes uploaded again.
    object_id: Mapped[str]
    size_bytes: Mapped[int]
    state: Mapped[str]
    uses: Mapped[int] = mapped_column(default=0)
    expires_at: Mapped[datetime | None] = mapped_column(index=True)


class Volume(Table):
    __tablename__ = "volumes"
    __table_args__ = (UniqueConstraint("org_id", "name"),)

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"))
    name: Mapped[str | None]  # None once deleted, and for a job's checkpoints.
    job_id: Mapped[str | None] = mapped_column(ForeignKey("jobs.id"), unique=True)
    space_id: Mapped[str] = mapped_column(ForeignKey("spaces.id"))
    region: Mapped[str]
    version: Mapped[int] = mapped_column(default=0)
    files: Mapped[int] = mapped_column(default=0)
    size_bytes: Mapped[int] = mapped_column(default=0)
    created_at: Mapped[datetime]
    review_at: Mapped[datetime | None] = mapped_column(index=True)  # May its checkpoints go?


class File(Table):
    """It is in the volume's versions from `born` up to, and not including, `died`."""

    __tablename__ = "volume_files"
    __table_args__ = (Index(None, "volume_id", "died"),)

    volume_id: Mapped[Key] = mapped_column(ForeignKey("volumes.id"))
    path: Mapped[Key]
    born: Mapped[int] = mapped_column(primary_key=True)
    died: Mapped[int | None]
    size_bytes: Mapped[int]
    chunks: Mapped[list[str]] = mapped_column(JSON)
    is_executable: Mapped[bool]
    updated_at: Mapped[datetime]
    # Set once no snapshot holds it. It is then free, and lingers for nodes that are staging it.
    expires_at: Mapped[datetime | None] = mapped_column(index=True)


class Snapshot(Table):
    __tablename__ = "snapshots"

    volume_id: Mapped[Key] = mapped_column(ForeignKey("volumes.id"))
    name: Mapped[Key]
    version: Mapped[int]
    files: Mapped[int]
    size_bytes: Mapped[int]
    created_at: Mapped[datetime]


class Pin(Table):
    """The version that all the nodes of an attempt get."""

    __tablename__ = "pins"

    attempt_id: Mapped[Key] = mapped_column(ForeignKey("attempts.id"))
    volume_id: Mapped[Key] = mapped_column(ForeignKey("volumes.id"))
    version: Mapped[int]
    at: Mapped[datetime] = mapped_column(index=True)
