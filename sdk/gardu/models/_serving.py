from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from gardu.models._base import Answer, Reason


class Replica(Answer):
    job_id: str
    state: Literal["waiting", "starting", "ready", "retiring"]
    is_current: bool = Field(description="False while an update replaces it.")


class PriceChange(Answer):
    at: datetime
    price_idr_per_hour: int


class Endpoint(Answer):
    id: str
    name: str
    model: str | None
    engine: str | None = Field(description="Null for a command of your own.")
    url: str | None = Field(
        None,
        description="Where a browser opens a command's pages. Null for a model, and if the "
        "operator has set no domain for them.",
    )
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


class Traffic(Answer):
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


class SharedModel(Answer):
    name: str
    input_price_idr_per_million: int
    output_price_idr_per_million: int


class TokenUsage(Answer):
    """One model at one price, through a quarter of an hour."""

    started_at: datetime
    model: str
    requests: int
    input_tokens: int
    output_tokens: int
    input_price_idr_per_million: int
    output_price_idr_per_million: int
    cost_micro_idr: int = Field(description="In millionths of a rupiah: tokens times prices.")
