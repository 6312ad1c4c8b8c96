from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from gardu.models._base import Answer

ReservationState = Literal["offered", "booked", "active", "ended", "cancelled"]


class Reservation(Answer):
    id: str
    org_id: str
    state: ReservationState
    gpu_type: str
    region: str | None
    nodes: int
    gpus_per_node: int
    is_dedicated: bool = Field(description="Whole machines, on which nobody else runs.")
    starts_at: datetime | None = Field(description="Null in an offer that starts when booked.")
    ends_at: datetime | None
    duration: int
    price_idr: int = Field(description="For the whole window, whether used or not.")
    refunded_idr: int
    node_names: list[str]
    note: str
    created_at: datetime


class JoinToken(Answer):
    token: str
    expires_at: datetime


class MissingProtection(Answer):
    protection: str
    reason: str
    fix: str


class Node(Answer):
    id: str
    name: str
    state: str
    reason: str | None = Field(description="Why it is cordoned, or why it did not come up.")
    region: str
    fabric: str | None
    leaf: str | None
    nvlink_domain: str | None
    pool: str | None
    gpu_type: str | None
    gpus: int
    gpus_in_use: int
    runtime: str | None
    agent_version: str | None
    hardware: dict[str, Any] | None
    address: str | None
    last_heard_at: datetime | None
    cpus: float | None = Field(None, description="For all its jobs together.")
    memory_mib: int | None = Field(None, description="For all its jobs together.")
    protections: list[str] = Field([], description="Those that it has.")
    missing_protections: list[MissingProtection] = Field([], description="Each with its fix.")
    sharing: Literal["shared", "one_org", "first_org", "trusted"] | None = Field(
        None,
        description="Whom it serves: several organisations at once, one at a time, only the first "
        "that used it, or several with no isolation. Null on Kubernetes and Slurm.",
    )
    sharing_reason: str | None = None


class Pool(Answer):
    name: str
    provider: str
    spec: dict[str, Any] = Field(description="As understood, without its credentials.")
    credential_names: list[str]
    is_being_deleted: bool
    nodes_by_state: dict[str, int]
    gpus_in_use: int
    cordoned_hosts: dict[str, str] = Field(description="Of Kubernetes or Slurm, with the fault.")
    network_problem: str | None = Field(
        None, description="Why a Kubernetes pool does not keep jobs apart, and how to fix that."
    )
    last_error: str | None
    last_error_at: datetime | None


class NetworkSettings(Answer):
    """An organisation's. Its owners set the first, and the operator the others."""

    outbound_enabled: bool = Field(True, description="If not, its jobs reach nothing outside.")
    mail_allowed: bool = Field(False, description="Whether outbound mail ports are open.")
    max_mbit_per_s: int | None = Field(None, description="Outbound, for each node of a job.")
    max_gb_per_job: float | None = Field(None, description="A job that sends more is stopped.")
    rdma_pkey: int | None = Field(None, description="The key of its InfiniBand partition.")


class JobTraffic(Answer):
    job_id: str
    name: str
    org_id: str
    outbound_bytes: int = Field(description="Over all of its nodes and attempts.")
    max_mbit_per_s: int | None
