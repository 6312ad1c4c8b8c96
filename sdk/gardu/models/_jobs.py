from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from gardu.models._base import Answer, Reason
from gardu.models._plans import RunFigures

JobState = Literal[
    "queued", "provisioning", "starting", "running", "stopping", "succeeded", "failed", "cancelled"
]

FINAL_STATES: tuple[JobState, ...] = ("succeeded", "failed", "cancelled")


class Goodput(Answer):
    """Where the billed time went, in seconds of the whole gang. The first four add up to it."""

    computing_seconds: float
    starting_seconds: float
    checkpointing_seconds: float
    lost_seconds: float
    refunded_seconds: float


class Attempt(Answer):
    id: str
    number: int
    nodes: list[str]
    started_at: datetime | None
    ended_at: datetime | None
    reason: Reason | None
    reservation_id: str | None = Field(description="Inside a reservation, the price is 0.")
    gpu_seconds: int
    price_idr_per_gpu_hour: int
    billed_seconds: int = Field(0, description="Its length, rounded up.")
    price_idr_per_hour: int = Field(0, description="Of all its nodes, with or without GPUs.")
    cost_idr: int
    refunded_idr: int
    outbound_bytes: int | None = Field(None, description="Null unless it has a private network.")


class QueuePlace(Answer):
    position: int = Field(description="From 1, among the jobs that wait for this GPU type.")
    estimated_start_at: datetime | None = Field(
        description="If every job runs to its limit. Null where it depends on a top-up or a repair."
    )


class DeliveryProgress(Answer):
    """What a job's nodes had left to save when its command ended, and how much they have saved."""

    files: int
    size_bytes: int
    done_files: int
    done_bytes: int


class Advice(Answer):
    code: str = Field(description="`gpus_idle`, `starved_for_data`, `throttled` or `straggler`.")
    message: str
    wasted_idr: int = Field(description="An estimate, at the job's price.")


class Job(Answer):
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
    cpus: float | None = Field(None, description="On each node. Null is its GPUs' share.")
    memory: str | None = Field(None, description="On each node. Null is its GPUs' share.")
    gpu_type: str
    region: str | None
    tier: str
    topology: str
    priority: int
    reservation: str | None
    after: list[str]
    outputs_from: list[str] = Field([], description="It waits for these jobs too.")
    sweep_id: str | None
    schedule: str | None = Field(None, description="Set if this is a schedule, and not one run.")
    schedule_id: str | None = Field(None, description="Of the schedule that submitted it.")
    endpoint_id: str | None = Field(description="Of a replica.")
    project: str
    code: str | None
    inputs: str | None
    outputs: list[str] | None = None
    env: dict[str, str]
    labels: dict[str, str]
    max_runtime: int | None
    max_cost_idr: int | None
    grace_period: int
    hang_timeout: int
    idle_timeout: int | None
    retries: int
    keep_on_failure: int | None = None
    exclusive: bool
    image: str | None
    registry_secret: str | None
    requirements: list[str]
    python: str | None = None
    setup: str | None = None
    secrets: list[str]
    state: JobState
    reason: Reason | None
    queue: QueuePlace | None = Field(description="While it waits.")
    exit_code: int | None
    progress: dict[str, Any] | None = Field(
        description="Its latest line with a `step`. A NaN or an infinity is null, and is named in "
        "the line's `non_finite`."
    )
    delivery: DeliveryProgress | None = Field(
        None, description="While its files are being saved, after its command has ended."
    )
    price_idr_per_gpu_hour: int
    gpu_seconds: int
    billed_seconds: int = Field(0, description="Of all its attempts.")
    price_idr_per_hour: int = Field(0, description="Of all its nodes, with or without GPUs.")
    cost_idr: int
    refunded_idr: int
    goodput: Goodput
    energy_kwh: float | None = Field(description="Of its GPUs, where they report power.")
    advice: list[Advice]
    predicted: RunFigures | None = Field(None, description="The planner's, for a recipe.")
    actual: RunFigures | None = Field(None, description="Of a recipe that has ended.")
    attempts: list[Attempt]
    member_id: str
    created_at: datetime
    finished_at: datetime | None


class Software(Answer):
    """What a job ran with, on its first node."""

    python: str | None = Field(description="Null if its image has none.")
    image: str | None = Field(description="The image's id.")
    packages: dict[str, str] = Field(description="Each one's version, by its name.")
    installed: list[str] = Field(description="Those that the node or the image did not have.")


class DevMachine(Answer):
    name: str
    volume: str = Field(description="Its home.")
    job: Job = Field(description="Of its latest start.")
    spec: dict[str, Any] = Field(description="That job's, without what was left at its default.")


class Sweep(Answer):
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


class JobEvent(Answer):
    at: datetime
    state: JobState
    reason: Reason


class Estimate(Answer):
    gpu_type: str
    region: str | None = Field(description="Set if its data or the price list decides it.")
    jobs: int = Field(description="More than 1 for a sweep.")
    gpus: int = Field(description="Of each job.")
    price_idr_per_gpu_hour: int
    price_idr_per_hour: int = Field(description="Of each job.")
    cpus: float | None = Field(None, description="Of each job on all its nodes, if it has no GPU.")
    memory_mib: int | None = Field(None, description="Likewise.")
    max_cost_idr: int | None = Field(
        description="The most that the job or the whole sweep can cost, if it has a limit."
    )
    hold_idr: int = Field(description="What the wallet must have available for the job to start.")


class Sample(Answer):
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


class CurvePoint(Answer):
    step: float
    loss: float | None
    non_finite_loss: Literal["NaN", "Infinity", "-Infinity"] | None = Field(
        None, description="A loss that JSON cannot carry. `loss` is then null."
    )
    tokens_per_s: float | None


class Secret(Answer):
    name: str
    updated_at: datetime


class Code(Answer):
    id: str
    sha256: str
    size_bytes: int
    created_at: datetime | None = None
    left_out: list[str] = Field([], description="What the Python client did not upload.")


class CodeChoice(Answer):
    needs: list[str] = Field(description="If any, ask again with their `contents`.")
    chosen: list[str]
    left_out: list[str] = Field(description="A folder's name ends in a slash.")


class Output(Answer):
    id: str
    path: str
    node_rank: int
    size_bytes: int
    sha256: str
    attempt: int | None = Field(None, description="The number of the one that wrote it.")
    is_from_job_folder: bool = Field(False, description="Or else from `GARDU_OUTPUT_DIR`.")


class Undelivered(Answer):
    """One node's files that passed a limit or could not be stored."""

    id: str
    attempt: int
    node: str
    node_rank: int
    expires_at: datetime = Field(description="The node then deletes them.")


class Recipe(Answer):
    name: str
    description: str
    options: dict[str, Any] = Field(description="A JSON schema.")
