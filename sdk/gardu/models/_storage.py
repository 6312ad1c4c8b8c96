from datetime import datetime
from typing import Literal, NamedTuple

from pydantic import Field

from gardu.models._base import Answer

AllowanceKind = Literal["code", "outputs", "checkpoints"]
EntryKind = Literal["file", "folder", "link"]


class Volume(Answer):
    id: str
    name: str
    region: str
    files: int
    size_bytes: int
    created_at: datetime
    private_member_id: str | None = Field(
        None, description="If it is private, the one member who may use it beside the owners."
    )


class VolumeFile(Answer):
    path: str
    size_bytes: int
    chunks: list[str] = Field(description="The SHA-256 of each 16 MiB of it.")
    is_executable: bool
    updated_at: datetime | None = None
    kind: EntryKind = "file"
    mode: int | None = Field(None, description="Its permission bits.")
    modified_ns: int | None = Field(None, description="Its own time, in nanoseconds since 1970.")
    target: str | None = Field(None, description="Of a link.")


class Entry(NamedTuple):
    """A file, folder or link in a manifest, with the fields of a `VolumeFile` in this order."""

    path: str
    kind: EntryKind
    size_bytes: int
    mode: int
    modified_ns: int
    target: str | None
    chunks: list[str]
    stamp: str | None = None  # By which its uploader knows its source again.
    attempt: int | None = None  # The number of the attempt that wrote it.


class Manifest(Answer):
    version: int = Field(description="All of its pages show this one version of the volume.")
    size_bytes: int | None = Field(description="Of all its pages. Only the first one has it.")
    entries: list[Entry]
    next_cursor: str | None


class Changed(Answer):
    missing: list[str] = Field(description="Chunks to upload first. If any, nothing was changed.")


class Snapshot(Answer):
    name: str
    files: int
    size_bytes: int
    created_at: datetime
    lacks_recent_writes: bool = Field(
        False, description="On taking it: a running job was still saving files, which it lacks."
    )


class Restored(Answer):
    volume: Volume
    saved_as: str | None = Field(description="A new snapshot of what no other one held.")


class Allowance(Answer):
    kind: AllowanceKind
    stored_bytes: int
    free_bytes: int
    billed_bytes: int = Field(description="What is stored over `free_bytes`.")
    cost_idr_per_month: int = Field(description="If `billed_bytes` stayed the same for 30 days.")


class FreeStorage(Answer):
    """An organisation's own allowances. Null is the platform's default."""

    code_gb: float | None
    outputs_gb: float | None
    checkpoints_gb: float | None


class JobStorage(Answer):
    job_id: str
    name: str | None
    member_id: str
    finished_at: datetime | None
    outputs_bytes: int
    checkpoints_bytes: int


class Deleted(Answer):
    size_bytes: int


class Storage(Answer):
    stored_bytes: int = Field(
        description="In volumes. A chunk counts once in a region, however often used."
    )
    allowances: list[Allowance] = Field([], description="For code, outputs and checkpoints.")
    billed_bytes: int = Field(0, description="`stored_bytes`, and all that is over an allowance.")
    price_idr_per_gb_month: int = Field(description="For 10^9 bytes through 30 days.")
    owed_idr: int = Field(description="What the wallet could not pay yet.")


class StorageCharge(Answer):
    started_at: datetime
    ended_at: datetime
    byte_seconds: int = Field(description="Of volumes, and of the three parts that follow.")
    code_byte_seconds: int = Field(0, description="Over the allowance.")
    outputs_byte_seconds: int = Field(0, description="Over the allowance.")
    checkpoints_byte_seconds: int = Field(0, description="Over the allowance.")
    price_idr_per_gb_month: int
    cost_idr: int
