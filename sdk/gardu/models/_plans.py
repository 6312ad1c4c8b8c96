from typing import Any, Literal

from pydantic import Field

from gardu.models._base import Answer


class MemoryUse(Answer):
    """GiB on the fullest GPU, at its peak."""

    weights: float
    gradients: float = 0
    optimizer: float = 0
    activations: float
    logits: float = 0
    kv_cache: float = 0
    recurrent_state: float = Field(0, description="Of Mamba and linear attention layers.")
    buffers: float


class FaultOutlook(Answer):
    expected: float = Field(description="How many faults will stop the job.")
    lost_hours: float = Field(description="Redoing work and restarting. Part of `hours`.")
    saving_hours: float = Field(description="Waiting for checkpoints. Part of `hours`.")
    checkpoint_interval_seconds: int


class ServingOutlook(Answer):
    """Tokens are output tokens, with every place taken by a request of the full context."""

    concurrency: int
    max_concurrency: int = Field(description="As many as the KV cache could hold.")
    kv_cache_bytes_per_token: int = Field(description="On average over the context.")
    tokens_per_s_per_request: float
    first_token_seconds: float
    idr_per_million_tokens: int | None
    idr_per_million_tokens_with_ppn: int | None


class PlanOption(Answer):
    """Ranges are the least and the most to expect. Money is before PPN, unless it says so."""

    gpu_type: str
    region: str | None
    gpus: int
    nodes: int
    gpus_per_node: int
    # With `int` first, a response writes false as 0.
    layout: dict[str, bool | int] = Field(description="In serving, `dp` counts the replicas.")
    global_batch: int | None = None
    best_for: list[Literal["cheapest", "fastest", "deadline", "budget"]] = Field([])
    availability: Literal["now", "queue", "over_quota", "never"] | None = Field(
        description="Null where no platform was asked."
    )
    fits: bool
    memory_gib_per_gpu: float = Field(description="Peak allocated.")
    usable_gib_per_gpu: float
    memory: MemoryUse
    tokens_per_s_per_gpu: float
    tokens_per_s: float
    tokens_per_s_range: tuple[float, float]
    mfu: float | None = None
    time_shares: dict[str, float] = Field(description="Of a step, by cause. They add up to 1.")
    bottleneck: str = Field(description="One of the `time_shares`.")
    bottleneck_link: str | None = Field(None, description="Such as NVLink, if it is traffic.")
    scaling_efficiency: float | None = Field(
        None, description="A GPU's speed here, over its best at any count that was searched."
    )
    price_idr_per_gpu_hour: int | None
    hours: float | None = Field(None, description="From the start to the end, without queueing.")
    hours_range: tuple[float, float] | None = None
    gpu_hours: float | None = Field(None, description="Those that are paid for.")
    cost_idr: int | None = None
    cost_with_ppn_idr: int | None = None
    cost_range_idr: tuple[int, int] | None = None
    kwh: float | None = Field(None, description="The GPUs' own.")
    faults: FaultOutlook | None = None
    serving: ServingOutlook | None = None
    spec: dict[str, Any] = Field({}, description="A job that runs it, or an endpoint.")


class Plan(Answer):
    understood: str = Field(description="The request in words, with what was left out filled in.")
    parameters: int
    active_parameters: int = Field(description="Those that one token uses.")
    options: list[PlanOption] = Field(description="Best first.")
    stops_paying_above_gpus: int | None = Field(
        None, description="With more of the first option's GPUs, each does under 80% of its best."
    )
    reason: str | None = Field(None, description="Why the first option is not what was asked for.")
    smallest: PlanOption | None = Field(None, description="What would hold it, if nothing does.")
    notes: list[str] = Field([])


class RunFigures(Answer):
    tokens_per_s: float | None
    memory_gib_per_gpu: float | None
    seconds: float | None = Field(description="Billed, less what was refunded.")
    cost_idr: int | None


class Assumption(Answer):
    name: str
    value: float
    is_given: bool = Field(description="Or else it is the default.")
    meaning: str


class OwnershipMonth(Answer):
    """All that has been paid by the end of this month."""

    month: int
    buying_idr: int
    renting_idr: int


class BuyOrRent(Answer):
    """All before PPN."""

    gpu_type: str
    cheaper: Literal["buy", "rent"]
    purchase_idr: int
    monthly_idr: dict[str, int] = Field(description="What owning costs, by cause.")
    owning_idr_per_month: int
    renting_idr_per_month: int
    owning_idr_per_gpu_hour: int = Field(description="For each hour that is used.")
    kwh_per_month: float
    break_even_utilisation_percent: float | None = Field(
        description="Above it, buying is cheaper. Null if even full use is not enough."
    )
    break_even_month: int | None = Field(
        description="When rent has cost more than buying, with no resale. Null if never."
    )
    months: list[OwnershipMonth]
    assumptions: list[Assumption]
