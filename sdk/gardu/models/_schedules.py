from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from gardu.models._base import Answer, Reason
from gardu.models._jobs import Estimate, JobState

SCHEDULE_PREFIX = "schedule_"  # Of a schedule's id.


class ScheduledRun(Answer):
    """What became of one due time."""

    due_at: datetime
    outcome: Literal["submitted", "skipped", "refused"]
    reason: Reason | None = Field(description="Why it has no job.")
    job_id: str | None
    job_state: JobState | None


class Schedule(Answer):
    id: str
    name: str
    schedule: str = Field(description="The cron line.")
    time_zone: str = Field(description="The organisation's.")
    state: Literal["active", "paused", "deleted"]
    reason: Reason | None = Field(description="Why it is paused.")
    next_run_at: datetime | None
    last_run: ScheduledRun | None
    spec: dict[str, Any] = Field(description="As it was submitted.")
    estimate: Estimate = Field(description="Of one run, when it was last saved or run.")
    member_id: str = Field(description="In whose name its jobs are submitted.")
    created_at: datetime
    replaced_at: datetime | None


class TimeZone(Answer):
    time_zone: str = Field(description="Such as `Asia/Makassar`.")
