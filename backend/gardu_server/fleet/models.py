from datetime import datetime

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from gardu_server.core.tables import Json, Key, Table


class _Located:
    """How a machine is joined to others, as the operator says."""

    fabric: Mapped[str | None]
    leaf: Mapped[str | None]
    nvlink_domain: Mapped[str | None]


class Node(_Located, Table):
    __tablename__ = "nodes"

    id: Mapped[Key]
    name: Mapped[str] = mapped_column(unique=True)
    state: Mapped[str]
    region: Mapped[str]
    gpu_type: Mapped[str | None]
    gpus: Mapped[int] = mapped_column(default=0)
    wiring: Mapped[Json | None]
    address: Mapped[str | None]
    credential_hash: Mapped[str | None] = mapped_column(unique=True)
    # Names the agent's live connection. A node with none gets no new work.
    connection_id: Mapped[str | None]
    is_draining: Mapped[bool] = mapped_column(default=False)
    last_heard_at: Mapped[datetime | None]
    # A machine that joined by hand has no pool.
    pool: Mapped[str | None] = mapped_column(ForeignKey("pools.name"))
    machine: Mapped[Json | None]  # What the pool's provider is to make.
    provisioned_at: Mapped[datetime | None]


class Pool(Table):
    __tablename__ = "pools"

    name: Mapped[Key]
    provider: Mapped[str]
    config: Mapped[Json]


class JoinToken(_Located, Table):
    __tablename__ = "join_tokens"

    token_hash: Mapped[Key]
    region: Mapped[str]
    for_node_id: Mapped[str | None] = mapped_column(ForeignKey("nodes.id"))
    expires_at: Mapped[datetime]


class Claim(Table):
    """A GPU in use. The primary key is what keeps one from being booked twice."""

    __tablename__ = "claims"

    node_id: Mapped[Key] = mapped_column(ForeignKey("nodes.id"))
    device: Mapped[int] = mapped_column(primary_key=True)
    attempt_id: Mapped[str] = mapped_column(ForeignKey("attempts.id"), index=True)
