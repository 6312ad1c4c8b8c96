import hashlib
import json
from datetime import datetime
from typing import Any

from pydantic import BaseModel
from sqlalchemy import ForeignKey, Index, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from gardu.messages import Message, verbatim
from gardu.parsing import parse_memory_mib
from gardu_server.core.tables import Json, Key, Table
from gardu_server.identity.permissions import Caller


class ResolvedSpec(BaseModel):
    """What the server reads of a stored `EndpointSpec`, whose defaults have been filled in."""

    name: str
    command: str | list[str] | None
    health_path: str
    engine: str | None
    engine_args: list[str]
    adapters: dict[str, str]
    max_model_len: int | None
    gpu_type: str
    tier: str
    region: str | None
    nodes: int
    gpus_per_node: int
    cpus: float | None = None
    memory: str | None = None
    min_replicas: int
    max_replicas: int
    target_in_flight: int
    max_in_flight: int
    max_queued: int
    queue_timeout: int
    scale_down_delay: int

    @property
    def price_key(self) -> tuple[object, ...]:
        """While this stays the same, an update keeps the price."""
        return (self.gpu_type, self.tier, self.region) if self.gpus_per_node else self.size

    @property
    def size(self) -> tuple[int, int]:
        """A replica's thousandths of a processor and its MiB, if it has no GPU."""
        memory_mib = parse_memory_mib(self.memory) if self.memory else 0
        return self.nodes * round((self.cpus or 0) * 1000), self.nodes * memory_mib


def stored_reason(code: str, message: Message) -> dict[str, Any]:
    return {"code": code, "message": message.to_json()}


class Endpoint(Table):
    __tablename__ = "endpoints"
    __table_args__ = (UniqueConstraint("org_id", "name"),)

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"))
    member_id: Mapped[str] = mapped_column(ForeignKey("members.id"))
    name: Mapped[str | None]  # None once it is deleted.
    created_at: Mapped[datetime]
    stored_spec: Mapped[Json] = mapped_column("spec")
    template: Mapped[Json] = mapped_column("blueprint")  # A `ReplicaTemplate`.
    is_proven: Mapped[bool]  # A replica of this template has served.
    fallback: Mapped[Json | None]  # What to roll back to, until an update has run well for a while.

    price_idr_per_gpu_hour: Mapped[int]  # With no GPU, for a whole replica. So is the next.
    next_price_idr_per_gpu_hour: Mapped[int | None]
    price_changes_at: Mapped[datetime | None]  # It stays once the change is made.

    wanted_replicas: Mapped[int]
    is_stopped: Mapped[bool] = mapped_column(index=True)
    crashes: Mapped[int]
    crashed_at: Mapped[datetime | None]
    failure: Mapped[Json | None]  # The last crash, as a `stored_reason`.
    # What a replica waits for, as a `stored_reason`. Its `is_total` means that none is starting.
    blocked_by: Mapped[Json | None] = mapped_column("hindrance")

    @property
    def spec(self) -> ResolvedSpec:
        return ResolvedSpec.model_validate(self.stored_spec)

    @property
    def submitter(self) -> Caller:
        """Of its replicas' jobs."""
        return Caller("system", "member", self.org_id, self.member_id)

    @property
    def revision(self) -> str:
        """A replica is replaced when this changes."""
        terms = json.dumps([self.template, self.price_idr_per_gpu_hour], sort_keys=True)
        return hashlib.sha256(terms.encode()).hexdigest()[:16]

    @property
    def reason(self) -> tuple[str, Message] | None:
        stored = self.blocked_by or self.failure
        if not stored:
            return None
        code, message = stored["code"], stored["message"]
        # Release 0.1.0 stored English.
        return code, verbatim(message) if isinstance(message, str) else Message.from_json(message)


class Replica(Table):
    __tablename__ = "replicas"
    __table_args__ = (Index(None, "endpoint_id", "job_id"),)

    job_id: Mapped[Key] = mapped_column(ForeignKey("jobs.id"))
    endpoint_id: Mapped[str] = mapped_column(ForeignKey("endpoints.id"))
    revision: Mapped[str]
    created_at: Mapped[datetime]
    retired_at: Mapped[datetime | None]
    is_open: Mapped[bool] = mapped_column(index=True)  # False once its end is handled.


class SharedModel(Table):
    __tablename__ = "shared_models"

    name: Mapped[Key]
    endpoint_id: Mapped[str] = mapped_column(ForeignKey("endpoints.id"), index=True)
    input_price_idr_per_million: Mapped[int]
    output_price_idr_per_million: Mapped[int]


class Gateway(Table):
    """One API process."""

    __tablename__ = "gateways"

    id: Mapped[Key]
    seen_at: Mapped[datetime]
    batch: Mapped[int]  # The last one that was counted.
    loads: Mapped[Json]  # By endpoint that has had a request lately: those open, on average.


class Minute(Table):
    __tablename__ = "endpoint_minutes"

    endpoint_id: Mapped[Key] = mapped_column(ForeignKey("endpoints.id"))
    minute: Mapped[int] = mapped_column(primary_key=True, index=True)  # Since 1970.
    counts: Mapped[Json]


class KeyPace(Table):
    """How far into the future a key has used its rates up, in seconds since 1970."""

    __tablename__ = "key_paces"

    key_id: Mapped[Key] = mapped_column(ForeignKey("api_keys.id"))
    unit: Mapped[Key]
    until_s: Mapped[float]


class TokenAccount(Table):
    __tablename__ = "token_accounts"

    org_id: Mapped[Key] = mapped_column(ForeignKey("orgs.id"))
    owed_micro_idr: Mapped[int] = mapped_column(default=0)
    paid_idr: Mapped[int] = mapped_column(default=0)
    collected_at: Mapped[datetime | None]
    due_at: Mapped[datetime | None] = mapped_column(index=True)


class TokenRecord(Table):
    __tablename__ = "token_records"

    org_id: Mapped[Key] = mapped_column(ForeignKey("orgs.id"))
    id: Mapped[Key]  # Of the next four, in their order.
    started_at: Mapped[datetime]
    model: Mapped[str]
    input_price_idr_per_million: Mapped[int]
    output_price_idr_per_million: Mapped[int]
    requests: Mapped[int]
    input_tokens: Mapped[int]
    output_tokens: Mapped[int]

    @property
    def cost_micro_idr(self) -> int:
        read_micro_idr = self.input_tokens * self.input_price_idr_per_million
        return read_micro_idr + self.output_tokens * self.output_price_idr_per_million
