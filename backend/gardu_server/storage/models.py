from datetime import datetime

from sqlalchemy import JSON, ForeignKey, Index, Text, UniqueConstraint, false, text
from sqlalchemy.orm import Mapped, mapped_column

from gardu.models import AllowanceKind, EntryKind
from gardu_server.core.tables import Key, Table


class Code(Table):
    __tablename__ = "code"
    __table_args__ = (UniqueConstraint("org_id", "sha256"),)

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"))
    sha256: Mapped[str]
    size_bytes: Mapped[int]
    created_at: Mapped[datetime]


class UnusedBlob(Table):
    """An object of code or of an old output, to delete if no row names it when this expires."""

    __tablename__ = "unused_blobs"

    org_id: Mapped[Key] = mapped_column(ForeignKey("orgs.id"))
    store: Mapped[Key]  # A region's, or empty for the server's own.
    sha256: Mapped[Key]
    expires_at: Mapped[datetime] = mapped_column(index=True)
    is_deleting: Mapped[bool] = mapped_column(default=False)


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
    """The scope of deduplication: a region's volumes or outputs, or one job's checkpoints."""

    __tablename__ = "spaces"

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"), index=True)
    region: Mapped[str]
    store: Mapped[str | None]
    is_billed: Mapped[bool]  # From its first byte. The others have an allowance instead.
    holds_outputs: Mapped[bool] = mapped_column(default=False, server_default=false())
    stored_bytes: Mapped[int] = mapped_column(default=0)
    unfinished_bytes: Mapped[int] = mapped_column(default=0)  # In chunks of no file yet.


class Chunk(Table):
    __tablename__ = "chunks"

    space_id: Mapped[Key] = mapped_column(ForeignKey("spaces.id"))
    sha256: Mapped[Key]
    # New each time, so that a late delete can never hit the same bytes uploaded again.
    # Empty for an output of 0.1.0, whose object is named by its content alone.
    object_id: Mapped[str]
    pack_id: Mapped[str | None] = mapped_column(index=True)  # It then has no object of its own.
    pack_offset: Mapped[int | None]
    size_bytes: Mapped[int]
    state: Mapped[str]
    uses: Mapped[int] = mapped_column(default=0)
    expires_at: Mapped[datetime | None] = mapped_column(index=True)


class Pack(Table):
    __tablename__ = "packs"

    id: Mapped[Key]
    space_id: Mapped[str] = mapped_column(ForeignKey("spaces.id"))
    sha256: Mapped[str]
    size_bytes: Mapped[int]
    review_at: Mapped[datetime | None] = mapped_column(index=True)  # It may hold deleted chunks.


class Volume(Table):
    __tablename__ = "volumes"
    __table_args__ = (UniqueConstraint("org_id", "name"),)

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"))
    name: Mapped[str | None]  # None once deleted, and for a job's checkpoints or outputs.
    private_member_id: Mapped[str | None]  # Only this member and the owners may use it.
    job_id: Mapped[str | None] = mapped_column(ForeignKey("jobs.id"), unique=True)
    outputs_job_id: Mapped[str | None] = mapped_column(index=True, unique=True)
    space_id: Mapped[str] = mapped_column(ForeignKey("spaces.id"))
    region: Mapped[str]
    version: Mapped[int] = mapped_column(default=0)
    # The rows of files that were removed up to this version may be gone.
    forgotten_version: Mapped[int] = mapped_column(default=0, server_default="0")
    flush_number: Mapped[int] = mapped_column(default=0, server_default="0")  # See `writers.flush`.
    needs_release: Mapped[bool] = mapped_column(default=False, server_default=false(), index=True)
    files: Mapped[int] = mapped_column(default=0)
    folders: Mapped[int] = mapped_column(default=0, server_default="0")
    size_bytes: Mapped[int] = mapped_column(default=0)
    created_at: Mapped[datetime]
    review_at: Mapped[datetime | None] = mapped_column(index=True)  # May its checkpoints go?


_IS_OUTPUT = text("output_id IS NOT NULL")
_BYTE_ORDER = Text().with_variant(Text(collation="C"), "postgresql")


class File(Table):
    """Or a folder or link. It is in the versions from `born` up to, and not including, `died`."""

    __tablename__ = "volume_files"
    __table_args__ = (
        Index(None, "volume_id", "born", "path"),
        Index(None, "volume_id", "died", "path"),
        Index(None, "output_id", sqlite_where=_IS_OUTPUT, postgresql_where=_IS_OUTPUT),
    )

    volume_id: Mapped[Key] = mapped_column(ForeignKey("volumes.id"))
    path: Mapped[Key] = mapped_column(_BYTE_ORDER)
    born: Mapped[int] = mapped_column(primary_key=True)
    died: Mapped[int | None]
    kind: Mapped[EntryKind] = mapped_column(Text, server_default="file")
    size_bytes: Mapped[int]
    chunks: Mapped[list[str]] = mapped_column(JSON)
    mode: Mapped[int] = mapped_column(server_default=str(0o644))
    modified_ns: Mapped[int] = mapped_column(server_default="0")
    target: Mapped[str | None]
    stamp: Mapped[str | None]
    updated_at: Mapped[datetime]
    # Who has written it, if a node has: the id of its mirror, and its job and attempt.
    writer: Mapped[str | None]
    job_id: Mapped[str | None]
    attempt: Mapped[int | None]
    output_id: Mapped[str | None]
    sha256: Mapped[str | None]  # Of a whole output, if it has several chunks.
    # Set once no snapshot holds it. It is then free, and lingers for nodes that are staging it.
    expires_at: Mapped[datetime | None] = mapped_column(index=True)

    @property
    def is_executable(self) -> bool:
        return self.kind == "file" and bool(self.mode & 0o100)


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


class Mirror(Table):
    """A folder on a shared mount, which nodes keep in step with a volume or a job's checkpoints."""

    __tablename__ = "mirrors"

    subject_id: Mapped[Key]  # The volume's, or the job's.
    mount_id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"), index=True)
    request_number: Mapped[int] = mapped_column(default=0)  # It rises with each thing to be done.
    needs_node: Mapped[bool] = mapped_column(default=False, server_default=false(), index=True)
    needs_scan: Mapped[bool] = mapped_column(default=False, server_default=false())
    is_deleted: Mapped[bool] = mapped_column(default=False, server_default=false())


class Writer(Table):
    """A node whose job can write to a volume."""

    __tablename__ = "volume_writers"

    volume_id: Mapped[Key] = mapped_column(ForeignKey("volumes.id"))
    attempt_id: Mapped[Key] = mapped_column(index=True)
    node_id: Mapped[Key]
    job_id: Mapped[str]
    mount_id: Mapped[str | None]
    flush_number: Mapped[int]
