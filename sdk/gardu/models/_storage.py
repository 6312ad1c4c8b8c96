from datetime import datetime

from pydantic import Field

from gardu.models._base import Answer


class Volume(Answer):
    id: str
    name: str
    region: str
    files: int
    size_bytes: int
    created_at: datetime


class VolumeFile(Answer):
    path: str
    size_bytes: int
    chunks: list[str] = Field(description="The SHA-256 of each 16 MiB of it.")
    is_executable: bool
    updated_at: datetime | None = None


class Changed(Answer):
    missing: list[str] = Field(description="Chunks to upload first. If any, nothing was changed.")


class Snapshot(Answer):
    name: str
    files: int
    size_bytes: int
    created_at: datetime


class Restored(Answer):
    volume: Volume
    saved_as: str | None = Field(description="A new snapshot of what no other one held.")


class Storage(Answer):
    stored_bytes: int = Field(description="A chunk counts once in a region, however often used.")
    price_idr_per_gb_month: int = Field(description="For 10^9 bytes through 30 days.")
    owed_idr: int = Field(description="What the wallet could not pay yet.")


class StorageCharge(Answer):
    started_at: datetime
    ended_at: datetime
    byte_seconds: int
    price_idr_per_gb_month: int
    cost_idr: int
