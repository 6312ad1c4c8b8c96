"""What the API answers. Unknown fields are ignored, so an older client reads a newer server."""

from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

Role = Literal["owner", "member", "billing", "viewer"]
JobState = Literal[
    "queued", "provisioning", "starting", "running", "stopping", "succeeded", "failed", "cancelled"
]
RefundState = Literal["paid", "pending", "approved", "declined"]
ReservationState = Literal["offered", "booked", "active", "ended", "cancelled"]
FINAL_STATES: tuple[JobState, ...] = ("succeeded", "failed", "cancelled")

_Item = TypeVar("_Item")


class _Answer(BaseModel):
    # Built on first use: a command that needs two of these should not pay for all.
    model_config = ConfigDict(from_attributes=True, defer_build=True)


class Page(_Answer, Generic[_Item]):
    items: list[_Item]
    next_cursor: str | None = None


class FieldProblem(_Answer):
    field: str
    message: str


class Problem(_Answer):
    """An RFC 9457 problem."""

    type: str = "about:blank"
    title: str
    status: int
    code: str
    detail: str
    errors: list[FieldProblem] = []


class Reason(_Answer):
    code: str
    message: str


class Goodput(_Answer):
    """Where the billed time went, in seconds of the whole gang. The first four add up to it."""

    computing_seconds: float
    starting_seconds: float
    checkpointing_seconds: float
    lost_seconds: float
    refunded_seconds: float


class Attempt(_Answer):
    id: str
    number: int
    nodes: list[str]
    started_at: datetime | None
    ended_at: datetime | None
    reason: Reason | None
    reservation_id: str | None = Field(description="Inside a reservation, the price is 0.")
    gpu_seconds: int
    price_idr_per_gpu_hour: int
    cost_idr: int
    refunded_idr: int


class QueuePlace(_Answer):
    position: int = Field(description="From 1, among the jobs that wait for this GPU type.")
    estimated_start_at: datetime | None = Field(
        description="If every job runs to its limit. Null where it depends on a top-up or a repair."
    )


class Advice(_Answer):
    code: str = Field(description="`gpus_idle`, `starved_for_data`, `throttled` or `straggler`.")
    message: str
    wasted_idr: int = Field(description="An estimate, at the job's price.")


class Job(_Answer):
    """The spec as understood, and how the job has fared."""

    id: str
    name: str
    kind: str
    command: str | list[str] | None
    recipe: dict[str, Any] | None
    volumes: list[str]
    resume_from: str | None
    nodes: int
    gpus_per_node: int
    gpu_type: str
    region: str | None
    tier: str
    topology: str
    priority: int
    reservation: str | None
    after: list[str]
    sweep_id: str | None
    endpoint_id: str | None = Field(description="Of a replica.")
    project: str
    code: str | None
    inputs: str | None
    env: dict[str, str]
    labels: dict[str, str]
    max_runtime: int | None
    max_cost_idr: int | None
    grace_period: int
    hang_timeout: int
    idle_timeout: int | None
    retries: int
    exclusive: bool
    image: str | None
    registry_secret: str | None
    requirements: list[str]
    secrets: list[str]
    state: JobState
    reason: Reason | None
    queue: QueuePlace | None = Field(description="While it waits.")
    exit_code: int | None
    progress: dict[str, Any] | None
    price_idr_per_gpu_hour: int
    gpu_seconds: int
    cost_idr: int
    refunded_idr: int
    goodput: Goodput
    energy_kwh: float | None = Field(description="Of its GPUs, where they report power.")
    advice: list[Advice]
    attempts: list[Attempt]
    member_id: str
    created_at: datetime
    finished_at: datetime | None


class Sweep(_Answer):
    id: str
    name: str
    state: Literal["running", "succeeded", "failed", "cancelled"] = Field(
        description="`running` until every job has ended."
    )
    grid: dict[str, list[str]]
    max_concurrent: int | None
    job_ids: list[str] = Field(description="In the grid's order; its last name changes fastest.")
    jobs_by_state: dict[JobState, int]
    cost_idr: int
    refunded_idr: int
    created_at: datetime


class Replica(_Answer):
    job_id: str
    state: Literal["waiting", "starting", "ready", "retiring"]
    is_current: bool = Field(description="False while an update replaces it.")


class PriceChange(_Answer):
    at: datetime
    price_idr_per_hour: int


class Endpoint(_Answer):
    id: str
    name: str
    model: str | None
    engine: str | None = Field(description="Null for a command of your own.")
    gpu_type: str
    min_replicas: int
    max_replicas: int
    spec: dict[str, Any] = Field(description="As understood.")
    state: Literal["idle", "starting", "ready", "updating", "stopped", "deleted"]
    reason: Reason | None = Field(description="Why it has fewer replicas than it wants.")
    wanted_replicas: int
    ready_replicas: int
    replicas: list[Replica]
    newest_job_id: str | None = Field(description="Of its newest replica, even if that has ended.")
    price_idr_per_hour: int = Field(description="Of each replica.")
    price_change: PriceChange | None = Field(description="Shown a day before it applies.")
    cost_idr: int
    refunded_idr: int
    created_at: datetime


class Traffic(_Answer):
    requests: int
    errors: int = Field(description="Requests that the endpoint failed.")
    refused: int = Field(description="Requests that were wrong, unpaid or over a limit.")
    input_tokens: int
    output_tokens: int
    first_token_ms_median: int | None = Field(description="Of streams, with their wait.")
    first_token_ms_p95: int | None
    output_tokens_per_s: float | None = Field(description="As one request sees it.")


class TrafficStep(Traffic):
    started_at: datetime


class EndpointFigures(Traffic):
    cost_idr: int = Field(description="Of its replicas, before refunds.")
    step_seconds: int
    steps: list[TrafficStep] = Field(description="Those that had a request.")


class SharedModel(_Answer):
    name: str
    input_price_idr_per_million: int
    output_price_idr_per_million: int


class TokenUsage(_Answer):
    """One model at one price, through a quarter of an hour."""

    started_at: datetime
    model: str
    requests: int
    input_tokens: int
    output_tokens: int
    input_price_idr_per_million: int
    output_price_idr_per_million: int
    cost_micro_idr: int = Field(description="In millionths of a rupiah: tokens times prices.")


class Reservation(_Answer):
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


class JobEvent(_Answer):
    at: datetime
    state: JobState
    reason: Reason


class Estimate(_Answer):
    gpu_type: str
    jobs: int = Field(description="More than 1 for a sweep.")
    gpus: int = Field(description="Of each job.")
    price_idr_per_gpu_hour: int
    price_idr_per_hour: int = Field(description="Of each job.")
    max_cost_idr: int | None = Field(
        description="The most that the job or the whole sweep can cost, if it has a limit."
    )
    hold_idr: int = Field(description="What the wallet must have available for the job to start.")


class Sample(_Answer):
    """One GPU through one stretch of time. Null is what the hardware does not report."""

    at: datetime = Field(description="When the stretch ended.")
    seconds: float
    node: str
    device: int
    utilisation_percent: float | None
    memory_used_mib: int | None = Field(description="The most.")
    temperature_c: float | None = Field(description="The highest.")
    power_watts: float | None
    energy_kwh: float | None
    hot_seconds: float = Field(description="Slowed down by heat.")
    power_capped_seconds: float


class Secret(_Answer):
    name: str
    updated_at: datetime


class Code(_Answer):
    id: str
    sha256: str
    size_bytes: int


class Output(_Answer):
    id: str
    path: str
    node_rank: int
    size_bytes: int
    sha256: str


class Limits(_Answer):
    max_body_bytes: int
    max_prompt_bytes: int
    max_upload_bytes: int
    max_unpacked_bytes: int
    max_log_bytes: int
    max_output_bytes: int
    max_output_files: int
    max_volume_files: int
    max_checkpoint_bytes: int
    max_grace_seconds: int


class Recipe(_Answer):
    name: str
    description: str
    options: dict[str, Any] = Field(description="A JSON schema.")


class Volume(_Answer):
    id: str
    name: str
    region: str
    files: int
    size_bytes: int
    created_at: datetime


class VolumeFile(_Answer):
    path: str
    size_bytes: int
    chunks: list[str] = Field(description="The SHA-256 of each 16 MiB of it.")
    is_executable: bool
    updated_at: datetime | None = None


class Changed(_Answer):
    missing: list[str] = Field(description="Chunks to upload first. If any, nothing was changed.")


class Snapshot(_Answer):
    name: str
    files: int
    size_bytes: int
    created_at: datetime


class Restored(_Answer):
    volume: Volume
    saved_as: str | None = Field(description="A new snapshot of what no other one held.")


class Storage(_Answer):
    stored_bytes: int = Field(description="A chunk counts once in a region, however often used.")
    price_idr_per_gb_month: int = Field(description="For 10^9 bytes through 30 days.")
    owed_idr: int = Field(description="What the wallet could not pay yet.")


class StorageCharge(_Answer):
    started_at: datetime
    ended_at: datetime
    byte_seconds: int
    price_idr_per_gb_month: int
    cost_idr: int


class GpuType(_Answer):
    name: str
    price_idr_per_gpu_hour: int
    spot_price_idr_per_gpu_hour: int


class Wallet(_Answer):
    balance_idr: int
    held_idr: int
    available_idr: int


class WalletEntry(_Answer):
    id: str
    at: datetime
    kind: str
    amount_idr: int = Field(description="Positive into the wallet, negative out of it.")
    balance_after_idr: int
    job_id: str | None
    note: str


class Refund(_Answer):
    id: str
    org_id: str
    job_id: str
    attempt_id: str
    cause: str
    seconds: int
    amount_idr: int = Field(description="What the lost time had cost.")
    paid_idr: int = Field(description="Less than the amount while an admin has yet to decide.")
    state: RefundState
    note: str
    created_at: datetime


class UsageGroup(_Answer):
    key: str
    gpu_seconds: int
    gpu_hours: float
    cost_idr: int


class Usage(_Answer):
    gpu_seconds: int
    gpu_hours: float
    cost_idr: int
    refunded_idr: int
    groups: list[UsageGroup]


class Quota(_Answer):
    """Each limit, null where there is none, and its current use."""

    max_gpus: int | None
    max_queued_jobs: int | None
    max_gpu_hours_per_month: float | None
    max_storage_gb: float | None
    gpus_in_use: int
    queued_jobs: int
    gpu_hours_this_month: float
    storage_gb: float


class Org(_Answer):
    id: str
    name: str
    created_at: datetime


class NewOrg(Org):
    api_key: str = Field(description="The owner's first key. It is shown only this once.")


class Project(_Answer):
    id: str
    name: str
    created_at: datetime


class Member(_Answer):
    id: str
    name: str
    email: str | None
    role: Role
    created_at: datetime


class ApiKey(_Answer):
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


class Identity(_Answer):
    key_id: str
    role: Role | Literal["admin"]
    org_id: str | None
    org_name: str | None
    member_id: str | None


class AuditEntry(_Answer):
    id: str
    at: datetime
    actor: str = Field(description="The id of the key that acted, or `system`.")
    action: str
    org_id: str | None
    subject: str
    details: dict[str, Any]


class JoinToken(_Answer):
    token: str
    expires_at: datetime


class Node(_Answer):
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
    hardware: dict[str, Any] | None
    address: str | None
    last_heard_at: datetime | None


class Pool(_Answer):
    name: str
    provider: str
    spec: dict[str, Any] = Field(description="As understood, without its credentials.")
    credential_names: list[str]
    is_being_deleted: bool
    nodes_by_state: dict[str, int]
    gpus_in_use: int
    cordoned_hosts: dict[str, str] = Field(description="Of Kubernetes or Slurm, with the fault.")
    last_error: str | None
    last_error_at: datetime | None


class BooksReport(_Answer):
    wallets: int
    entries: int
    attempts: int
    differences: list[str]
