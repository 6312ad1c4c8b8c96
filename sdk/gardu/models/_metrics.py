from typing import Literal

from pydantic import Field

from gardu.models._base import Answer, Reason
from gardu.models._jobs import JobState

Goal = Literal["min", "max"]


class MetricPoint(Answer):
    step: float
    value: float | Literal["NaN", "Infinity", "-Infinity"] = Field(
        description="Text where JSON cannot carry the number."
    )


class Metric(Answer):
    """A number from a job's progress lines, or a scalar from its TensorBoard event files."""

    name: str
    last: MetricPoint
    least: MetricPoint | None = Field(description="Of its finite values, in all attempts.")
    greatest: MetricPoint | None
    points: list[MetricPoint] = Field(description="Thinned to at most 512. Empty in a comparison.")


class ComparedJob(Answer):
    id: str
    name: str
    state: JobState
    reason: Reason | None
    seconds: int = Field(description="Its billed time.")
    cost_idr: int
    refunded_idr: int
    variables: dict[str, str | None] = Field(
        description="The variables and settings that differ between the jobs. Null is not set."
    )
    metrics: list[Metric] = Field(description="After the first 100 jobs, only the compared one.")
    curve: list[MetricPoint] = Field(
        [], description="Of the comparison's metric. Only the first 25 jobs have it."
    )

    def last(self, metric: str | None) -> float | None:
        """The last value of that metric, if the job has it."""
        return next((float(one.last.value) for one in self.metrics if one.name == metric), None)


class Comparison(Answer):
    metric: str | None = Field(description="The jobs are ranked by its last value.")
    goal: Goal | None = Field(description="Null if no metric was named, and none is a result.")
    best_job_id: str | None
    metric_names: list[str] = Field(description="Of all the jobs.")
    jobs: list[ComparedJob] = Field(description="The best first.")
