from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from gardu.models._base import Answer

Role = Literal["owner", "member", "billing", "viewer"]


QuotaLimit = Literal["max_gpus", "max_queued_jobs", "max_gpu_hours_per_month", "max_storage_gb"]


class QuotaShare(Answer):
    """A limit on the GPUs of one type or one project."""

    kind: Literal["gpu_type", "project"]
    name: str
    max_gpus: int
    gpus_in_use: int


class QuotaRequest(Answer):
    id: str
    org_id: str
    member_id: str
    limit: QuotaLimit
    gpu_type: str | None
    project: str | None
    value: float
    reason: str
    state: Literal["pending", "approved", "declined"]
    note: str = Field(description="The admin's.")
    created_at: datetime
    decided_at: datetime | None


class Invitation(Answer):
    email: str
    expires_at: datetime


class Quota(Answer):
    """Each limit, null where there is none, and its current use."""

    max_gpus: int | None
    max_queued_jobs: int | None
    max_gpu_hours_per_month: float | None
    max_storage_gb: float | None
    gpus_in_use: int
    queued_jobs: int
    gpu_hours_this_month: float
    storage_gb: float
    shares: list[QuotaShare]
    max_cpus: int | None = Field(None, description="For jobs with no GPU. Null is the default.")
    default_max_cpus: int = 0
    cpus_in_use: float = 0

    @property
    def cpus_allowed(self) -> int:
        return self.default_max_cpus if self.max_cpus is None else self.max_cpus


class Org(Answer):
    id: str
    name: str
    created_at: datetime


class NewOrg(Org):
    api_key: str = Field(description="The owner's first key. It is shown only this once.")


class Project(Answer):
    id: str
    name: str
    created_at: datetime


class Member(Answer):
    id: str
    name: str
    email: str | None
    role: Role
    user_id: str | None = Field(None, description="Set once they have signed in to the dashboard.")
    is_invited: bool = Field(
        False, description="They have yet to accept. Until then they get no key and no other email."
    )
    created_at: datetime


class ApiKey(Answer):
    id: str
    name: str
    prefix: str
    member_id: str | None
    endpoint: str | None = Field(description="With this or a rate, it can only call models.")
    requests_per_minute: int | None
    tokens_per_minute: int | None
    created_at: datetime
    revoked_at: datetime | None


class NewApiKey(ApiKey):
    api_key: str = Field(description="Shown only this once.")


class Identity(Answer):
    key_id: str
    role: Role | Literal["admin"]
    org_id: str | None
    org_name: str | None
    member_id: str | None


class AuditEntry(Answer):
    id: str
    at: datetime
    actor: str = Field(description="The id of the key that acted, or `system`.")
    action: str
    org_id: str | None
    subject: str
    details: dict[str, Any]
