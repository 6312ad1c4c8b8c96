"""What an agent answers, as JSON, on the streams `STACKS` and `USAGE`."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator

_LONGEST_LABEL = 200


def _printable(value: object) -> object:
    if not isinstance(value, str):
        return value
    return "".join(c if c.isprintable() else "\ufffd" for c in value[:_LONGEST_LABEL])


# The job chooses these, so each is made one line that cannot steer a terminal.
Label = Annotated[str, BeforeValidator(_printable)]


class Frame(BaseModel, frozen=True):
    function: Label
    file: Label
    line: int

    def __str__(self) -> str:
        return f"{self.function} ({self.file}:{self.line})"


class Thread(BaseModel):
    name: Label | None
    frames: list[Frame]  # The innermost call first.


class PythonProcess(BaseModel):
    pid: int  # As the job sees it.
    rank: int | None
    threads: list[Thread] = []  # The main one first.
    problem: Label | None = None  # Why its stack could not be read.

    @property
    def name(self) -> str:
        return f"process {self.pid}" if self.rank is None else f"rank {self.rank}"


class Stacks(BaseModel):
    processes: list[PythonProcess]
    left_out: int = 0  # Processes beyond the most that are read.


class GpuUsage(BaseModel):
    """None is what the hardware does not report."""

    model: Label
    utilisation_percent: float | None
    memory_used_mib: int | None
    memory_mib: int | None
    power_watts: float | None
    power_limit_watts: int | None


class Steps(BaseModel):
    step: float
    steps_per_second: float | None  # None until two steps have been timed.
    seconds_since_step: float | None


class Usage(BaseModel):
    cpus_used: float
    cpus: float
    memory_used_bytes: int
    memory_bytes: int
    gpus: list[GpuUsage]  # Empty on `cpu` slots.
    progress: Steps | None  # None on a node that reports no steps.


def describe_threads(threads: list[Thread]) -> list[str]:
    lines = []
    for place, thread in enumerate(threads):
        lines.append(f"  Thread {thread.name or place}" if place else "  Main thread")
        lines += [f"    {frame}" for frame in thread.frames]
    return lines
