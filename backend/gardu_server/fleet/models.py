from datetime import datetime
from typing import Any

from sqlalchemy import JSON, ForeignKey, Index, LargeBinary, false, true
from sqlalchemy.orm import Mapped, mapped_column

from gardu.messages import Message
from gardu_server.core.tables import Json, Key, Table


class _Located:
    """How a machine is joined to others, as the operator says."""

    fabric: Mapped[str | None]
    leaf: Mapped[str | None]
    nvlink_domain: Mapped[str | None]


class Node(_Located, Table):
    """A machine, or a pool's placeholder for one. Jobs are placed on either."""

    __tablename__ = "nodes"

    id: Mapped[Key]
    name: Mapped[str] = mapped_column(unique=True)
    state: Mapped[str]
    region: Mapped[str]
    gpu_type: Mapped[str | None]
    gpus: Mapped[int] = mapped_column(default=0)
    wiring: Mapped[Json | None]
    hardware: Mapped[Json | None]
    host_memory_mib: Mapped[int | None]
    # What all its jobs may use together. None until an agent has said.
    allocatable_millicpus: Mapped[int | None]
    allocatable_memory_mib: Mapped[int | None]
    # Beside that, for jobs with no GPU alone. None if its agent cannot run those.
    spare_millicpus: Mapped[int | None]
    spare_memory_mib: Mapped[int | None]
    # As in `Hello`: None from an agent that knows of no protections.
    missing_protections: Mapped[list[Any] | None] = mapped_column(JSON(none_as_null=True))
    is_protected: Mapped[bool] = mapped_column(default=False, server_default=false())  # Lacks none.
    has_network: Mapped[bool] = mapped_column(default=False, server_default=false())
    has_gang_network: Mapped[bool] = mapped_column(default=False, server_default=false())
    agent_version: Mapped[str | None]
    runtime: Mapped[str | None]
    takes_images: Mapped[bool] = mapped_column(default=False)
    has_shared_dir: Mapped[bool] = mapped_column(default=False)
    mount_id: Mapped[str | None]
    keeps_files_until: Mapped[datetime | None]  # Those that an attempt could not deliver.
    cached_volume_ids: Mapped[list[str]] = mapped_column(JSON, default=list)
    address: Mapped[str | None]
    host: Mapped[str | None]  # The machine that Kubernetes or Slurm put it on.
    credential_hash: Mapped[str | None] = mapped_column(unique=True)
    # Names the agent's live connection. A node with none gets no new work.
    connection_id: Mapped[str | None]
    last_heard_at: Mapped[datetime | None]

    is_cordoned: Mapped[bool] = mapped_column(default=False)
    is_draining: Mapped[bool] = mapped_column(default=False)
    fault: Mapped[Message | None]  # Of its hardware.
    self_test_id: Mapped[str | None]  # The one that it is to run.

    pool: Mapped[str | None] = mapped_column(ForeignKey("pools.name"), index=True)
    machine: Mapped[Json | None]  # What a provider is to make. None if it joined by hand.
    allocation_id: Mapped[str | None] = mapped_column(ForeignKey("allocations.id"), index=True)
    attempt_id: Mapped[str | None] = mapped_column(index=True)  # If it is made for that alone.
    is_retired: Mapped[bool] = mapped_column(default=False)  # Its pool no longer lists it.
    idle_since: Mapped[datetime | None]
    boot_error: Mapped[Message | None]
    retry_at: Mapped[datetime | None]


class Pool(Table):
    __tablename__ = "pools"

    name: Mapped[Key]
    provider: Mapped[str]
    spec: Mapped[Json]
    sealed_credentials: Mapped[bytes | None] = mapped_column(LargeBinary)
    credential_names: Mapped[list[str]] = mapped_column(JSON, default=list)

    # What the scheduler and the scaling need of the spec.
    min_nodes: Mapped[int]
    idle_seconds: Mapped[int]
    boot_seconds: Mapped[int]
    is_single_use: Mapped[bool] = mapped_column(default=False)
    is_exclusive: Mapped[bool] = mapped_column(default=False)
    has_fixed_hosts: Mapped[bool] = mapped_column(default=False)
    powered_gpus: Mapped[int | None]  # How many may work at once within its power budget.
    image: Mapped[str | None]
    allowed_destinations: Mapped[list[str] | None] = mapped_column(JSON)
    # Nothing isolates its jobs, and nobody chose that, so it serves whoever used it first.
    is_for_first_org: Mapped[bool] = mapped_column(default=False, server_default=false())
    first_org_id: Mapped[str | None]

    # On Kubernetes: whether its network enforces policies.
    is_network_checked: Mapped[bool] = mapped_column(default=False, server_default=false())
    network_problem: Mapped[Message | None]
    network_check_id: Mapped[str | None]  # Names the pods of a check that is under way.

    # The machines that Kubernetes or Slurm must avoid, each with its fault's message.
    cordoned_hosts: Mapped[Json] = mapped_column(default=dict)
    failures: Mapped[int] = mapped_column(default=0)  # Since a machine last came up.
    retry_at: Mapped[datetime | None]
    last_error: Mapped[Message | None]
    last_error_at: Mapped[datetime | None]
    sweep_due_at: Mapped[datetime]
    deleted_at: Mapped[datetime | None]


class OrgNetwork(Table):
    """`gardu.models.NetworkSettings`. An organisation with no row has the defaults."""

    __tablename__ = "org_networks"

    org_id: Mapped[Key] = mapped_column(ForeignKey("orgs.id"))
    outbound_enabled: Mapped[bool]
    mail_allowed: Mapped[bool]
    max_mbit_per_s: Mapped[int | None]
    max_gb_per_job: Mapped[float | None]
    rdma_pkey: Mapped[int | None] = mapped_column(unique=True)


class Allocation(Table):
    """What a provider makes at one go: a machine, or a gang. The row exists before it and after."""

    __tablename__ = "allocations"

    id: Mapped[Key]  # Also its name at the provider.
    pool: Mapped[str] = mapped_column(ForeignKey("pools.name"), index=True)
    state: Mapped[str]
    job: Mapped[Json | None]  # For a gang: `allocations.JobInfo`.
    since: Mapped[datetime]  # When it was asked for, or asked to end.
    has_been_up: Mapped[bool] = mapped_column(default=False)
    failure_code: Mapped[str | None]
    failure_message: Mapped[Message | None]
    # Its pods may exist. One that an earlier release made was never kept waiting.
    is_admitted: Mapped[bool] = mapped_column(default=False, server_default=true())

    @property
    def org_id(self) -> str | None:
        return self.job["org_id"] if self.job else None

    @property
    def runs_own_image(self) -> bool:
        """Then its agents are the customer's programs, and nothing that they say is trusted."""
        return bool(self.job and self.job["image"])


class Installation(Table):
    """One row. Its mark is in the name of all that this installation has a provider make."""

    __tablename__ = "installation"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    mark: Mapped[str]


class JoinToken(_Located, Table):
    __tablename__ = "join_tokens"

    token_hash: Mapped[Key]
    region: Mapped[str]
    pool: Mapped[str | None]
    for_node_id: Mapped[str | None] = mapped_column(ForeignKey("nodes.id"), index=True)
    expires_at: Mapped[datetime]


class Claim(Table):
    """A GPU in use. The primary key is what keeps one from being booked twice."""

    __tablename__ = "claims"

    node_id: Mapped[Key] = mapped_column(ForeignKey("nodes.id"))
    device: Mapped[int] = mapped_column(primary_key=True)
    attempt_id: Mapped[str] = mapped_column(ForeignKey("attempts.id"), index=True)


class CpuClaim(Table):
    """A node that an attempt with no GPU is using."""

    __tablename__ = "cpu_claims"

    attempt_id: Mapped[Key] = mapped_column(ForeignKey("attempts.id"))
    node_id: Mapped[Key] = mapped_column(ForeignKey("nodes.id"))


class Delivering(Table):
    """An attempt that has given up a node's GPUs, and is still saving its files from there."""

    __tablename__ = "delivering"

    attempt_id: Mapped[Key] = mapped_column(ForeignKey("attempts.id"))
    node_id: Mapped[Key] = mapped_column(ForeignKey("nodes.id"))


class Capacity(Table):
    """How many GPUs of a type the fleet has had from this time on."""

    __tablename__ = "capacities"

    gpu_type: Mapped[Key]
    since: Mapped[datetime] = mapped_column(primary_key=True)
    gpus: Mapped[int]


class PoolFiles(Table):
    """Files of an organisation on a pool's host, due for deletion once `erased_at` is set."""

    __tablename__ = "pool_leftovers"

    pool: Mapped[Key]
    org_id: Mapped[Key]
    host: Mapped[Key]
    erased_at: Mapped[datetime | None]


class Sample(Table):
    """One GPU through one stretch of time. Each figure is a sum or a peak, so rows can merge."""

    __tablename__ = "gpu_samples"
    __table_args__ = (
        Index(None, "step_seconds", "at_s"),
        Index(None, "job_id", "id"),
        Index(None, "node", "id"),
    )

    id: Mapped[Key]  # Sorts by time.
    at_s: Mapped[int]
    step_seconds: Mapped[int]  # 0 as the node sent it.
    node: Mapped[str]
    device: Mapped[int]
    job_id: Mapped[str | None]
    seconds: Mapped[float]
    busy_seconds: Mapped[float | None]
    energy_joules: Mapped[float | None]
    hot_seconds: Mapped[float]
    power_capped_seconds: Mapped[float]
    memory_used_mib: Mapped[int | None]
    temperature_c: Mapped[float | None]


class GpuTotal(Table):
    """One GPU through one attempt. It outlives the samples; `advice.Tally` has its meaning."""

    __tablename__ = "gpu_totals"

    attempt_id: Mapped[Key] = mapped_column(ForeignKey("attempts.id"))
    node_rank: Mapped[int] = mapped_column(primary_key=True)
    device: Mapped[int] = mapped_column(primary_key=True)
    samples: Mapped[int]
    seconds: Mapped[float]
    energy_joules: Mapped[float | None]
    idle_seconds: Mapped[float]
    idle_streak_seconds: Mapped[float]
    working_seconds: Mapped[float]
    busy_seconds: Mapped[float]
    clock_seconds: Mapped[float]
    starved_seconds: Mapped[float]
    throttled_seconds: Mapped[float]
