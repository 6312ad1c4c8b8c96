"""All that the rest of the agent knows about a maker of GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from gardu.messages import Message


@dataclass(frozen=True)
class Gpu:
    """What a job can be given: a whole GPU, or a MIG slice of one."""

    uuid: str  # Each library numbers GPUs its own way, so one is always named by this.
    model: str
    memory_mib: int | None  # None on a machine whose GPU shares the host's memory.
    slice_profile: str | None = None  # Such as `1g.10gb`.
    power_limit_watts: int | None = None  # For a slice, its share.
    device_files: tuple[str, ...] = ()  # What a process must open to use this GPU and no other.


@dataclass(frozen=True)
class Reading:
    """One GPU at one moment. None is what the hardware does not report."""

    utilisation_percent: float | None = None
    memory_used_mib: int | None = None
    temperature_c: float | None = None
    power_watts: float | None = None
    energy_joules: float | None = None  # A counter, which starts again with the driver.
    clock_mhz: int | None = None
    max_clock_mhz: int | None = None
    is_hot: bool = False  # Slowed down by heat.
    is_power_capped: bool = False
    uncorrected_errors: int = 0  # Of its memory, since the driver started.
    links_up: int | None = None  # To other GPUs: NVLink or xGMI.
    is_missing: bool = False  # It no longer answers.
    memory_busy_percent: float | None = None  # Of the time, being read or written.


class GpuProcess(NamedTuple):
    pid: int
    memory_mib: int = 0
    is_graphics: bool = False  # Such as a display server.


class Occupancy(NamedTuple):
    """What is on one GPU."""

    processes: Sequence[GpuProcess] = ()
    memory_used_mib: int | None = None  # None where the memory is not this GPU's alone.
    has_display: bool = False


class Fault(NamedTuple):
    what: Message
    device: int | None = None  # None where it is no one GPU's, or cannot be told.
    is_link: bool = False  # Then only jobs that send over it are hurt.
    stops_jobs: bool = True  # Or it only keeps new ones away.
    awaits_fabric: bool = False  # It passes once the NVSwitches have been set up.


class Vendor(Protocol):
    api: Literal["cuda", "hip"]
    poll_seconds: float  # How often `read` can be afforded.

    def gpus(self) -> list[Gpu]:
        """Those that this process's environment allows; none where there is no driver."""

    def driver_version(self) -> str: ...

    def newest_cuda_major(self) -> int | None:
        """The last major release of CUDA that the driver runs, where it says."""
        return None

    def links(self, gpus: Sequence[Gpu]) -> list[list[str]] | None:
        """The matrix of `nvidia-smi topo -m`: X, NVLINK, PIX, PXB, PHB, NODE or SYS."""

    def read(self, gpus: Sequence[Gpu]) -> list[Reading]:
        """One for each GPU. It does not raise."""

    def occupancy(self, gpus: Sequence[Gpu]) -> list[Occupancy]:
        """One for each GPU. It does not raise: `read` finds a GPU that does not answer."""

    def errors(self, gpus: Sequence[Gpu]) -> list[Fault]:
        """The hardware's own errors since the last call, never an application's. It is quick."""
        return []

    def environment(self, gpus: Sequence[Gpu]) -> dict[str, str]:
        """The variables that point a process at these GPUs alone."""

    def engine_arguments(self, gpus: Sequence[Gpu], engine: str) -> list[str]:
        """What gives a `docker` or `podman` container these GPUs and their driver."""
