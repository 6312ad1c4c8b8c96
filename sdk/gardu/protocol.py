"""What an agent and the server say to each other. See docs/architecture.md.

Each message holds a whole state, never a change, so one that is lost or doubled does no harm.
"""

from enum import IntEnum
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, field_validator

from gardu.fields import Name, Note, Slug, Text

CPU_TYPE = "cpu"
# Past its share of the log limit, a node keeps this much of its last output for the end.
LOG_TAIL_BYTES = 64 * 1024

_Milliseconds = Annotated[int, Field(ge=0, le=10**12)]
_Offset = Annotated[int, Field(ge=0, le=10**15)]


class Phase(IntEnum):
    """How far one node has come with one attempt. It only ever rises."""

    PREPARING = 0
    READY = 1
    RUNNING = 2
    EXITED = 3  # Every process is gone, so the node's time is final.
    DONE = 4  # The log and the outputs are delivered.


class Join(BaseModel):
    token: Note
    name: Slug
    # Made by the agent and saved first, so that a join whose answer is lost can be repeated.
    credential: Annotated[Note, Field(min_length=32)]


class Hello(BaseModel):
    type: Literal["hello"] = "hello"
    gpu_type: Slug
    gpus: int = Field(ge=1, le=1024)
    address: Name


class Failure(BaseModel):
    code: Slug
    message: Annotated[Text, Field(max_length=8000)]
    platform_fault: bool = False
    retriable: bool = True  # False where the same job would only fail the same way.


class AttemptReport(BaseModel):
    attempt_id: Name
    phase: Phase
    master_port: int | None = Field(None, ge=1, le=65535)
    elapsed_ms: _Milliseconds | None = None  # Since the command started, on a monotonic clock.
    end_unknown: bool = False  # The processes vanished at some time after the last report.
    interrupted: bool = False  # The command was signalled, or was never let start.
    exit_code: int | None = Field(None, ge=0, le=255)
    failure: Failure | None = None
    log_bytes: _Offset = 0
    progress: dict[str, Any] | None = None

    @field_validator("progress")
    @classmethod
    def _has_step(cls, line: dict[str, Any] | None) -> dict[str, Any] | None:
        if line is not None and not isinstance(line.get("step"), int | float):
            raise ValueError("a progress line needs a numeric step")
        return line


class Report(BaseModel):
    type: Literal["report"] = "report"
    attempts: list[AttemptReport]
    leaving: bool = False


class LogPiece(BaseModel):
    type: Literal["log"] = "log"
    attempt_id: Name
    start: _Offset
    end: _Offset
    text: str


AgentMessage = Annotated[Hello | Report | LogPiece, Field(discriminator="type")]


class Assignment(BaseModel):
    attempt_id: str
    job_id: str
    attempt_number: int
    node_rank: int
    nodes: int
    devices: list[int]
    command: str | list[str]
    env: dict[str, str]
    code_id: str | None
    inputs: str | None
    grace_seconds: int
    master_address: str
    master_port: int | None
    phase: Phase  # As far as the server knows.
    may_start: bool
    stop_grace_seconds: int | None  # Set when the attempt must stop.
    log_received_bytes: int
    log_limit_bytes: int
    max_unpacked_bytes: int
    max_output_bytes: int


class Desired(BaseModel):
    """Everything that a node should be running. Whatever else it runs has been replaced."""

    assignments: list[Assignment]
    heartbeat_seconds: float
