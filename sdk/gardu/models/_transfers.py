from datetime import datetime
from typing import Literal

from pydantic import Field

from gardu.models._base import Answer, Reason

TransferKind = Literal["import", "export", "copy"]
TransferState = Literal["queued", "running", "succeeded", "failed", "cancelled"]


class VolumeTransfer(Answer):
    id: str
    kind: TransferKind
    source: str = Field(description="A URL is shown without its password and query.")
    target: str
    state: TransferState
    reason: Reason | None = Field(description="Why it failed, or what it is trying again after.")
    files: int | None = Field(description="Null until the source has been listed.")
    size_bytes: int | None = Field(description="Null while it is not known.")
    done_files: int
    done_bytes: int = Field(description="With the files that were already there.")
    moved_bytes: int = Field(description="What really had to be moved, over all tries.")
    skipped_links: int = Field(description="Links that an export left out, since S3 has none.")
    created_at: datetime
    finished_at: datetime | None
