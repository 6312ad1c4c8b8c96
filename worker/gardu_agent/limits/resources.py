"""How much of the machine a node has, and how much of the node a job gets."""

import math
import os
import resource
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from gardu.errors import InputError
from gardu.protocol.agent import Assignment, Spare
from gardu.units import format_mib
from gardu_agent.limits import cgroup

# The rest is left for the system and the agent.
_JOBS_MEMORY_FRACTION = 0.9
_JOBS_PROCESSES_FRACTION = 0.8
_MOST_CPUS_WITHOUT_RESERVE = 8

_LEAST_DEFAULT_CPUS = 1
_LEAST_DEFAULT_MEMORY_MIB = 512
_MOST_PROCESSES = 32_768
_LEAST_PROCESSES = 1024  # Of a job with no GPU, however few processors it has.
_WEIGHT_WITHOUT_GPUS = 1 / 16
_LEAST_CPUS = 0.01  # The kernel's least quota.


@dataclass(frozen=True)
class Limits:
    cpus: float
    memory_mib: int
    processes: int  # Threads count too.
    gives_way: bool = False  # To the other jobs, where they want the same processor.

    @property
    def memory_bytes(self) -> int:
        return self.memory_mib * 2**20

    @property
    def weight_cpus(self) -> float:
        """What it counts for under contention."""
        return self.cpus * _WEIGHT_WITHOUT_GPUS if self.gives_way else self.cpus


class Consumption(NamedTuple):
    cpu_seconds: float
    resident_bytes: int


def consumption_of(processes: list[psutil.Process]) -> Consumption:
    cpu_seconds, resident_bytes = 0.0, 0
    for process in processes:
        with suppress(psutil.Error):
            cpu_seconds += sum(process.cpu_times()[:4])  # Its own, and its ended children's.
            resident_bytes += process.memory_info().rss
    return Consumption(cpu_seconds, resident_bytes)


def of_this_process() -> Limits:
    """The machine's, or less in a container or a Slurm allocation."""
    folders = cgroup.folders_of(os.getpid())

    def at_most(controller: str, amount: float) -> float:
        ancestors = cgroup.with_ancestors(folders[controller]) if controller in folders else ()
        return min([amount, *filter(None, (cgroup.limit_of(controller, a) for a in ancestors))])

    machine_bytes = psutil.virtual_memory().total
    memory_bytes = at_most("memory", machine_bytes)
    # Other agents may have the rest of the machine, and no cgroup divides its pids.
    processes = _processes_of_the_machine() * memory_bytes / machine_bytes
    return Limits(
        cpus=_rounded_down(at_most("cpu", len(os.sched_getaffinity(0)))),
        memory_mib=int(memory_bytes) // 2**20,
        processes=int(at_most("pids", processes)),
    )


def of_node(whole: Limits, cpus: float | None = None, memory_mib: int | None = None) -> Limits:
    """What all of a node's jobs may use together. `cpus` and `memory_mib` are the operator's."""
    if cpus is not None and not _LEAST_CPUS <= cpus <= whole.cpus:
        raise InputError(f"--cpus: give from {_LEAST_CPUS} to the {whole.cpus:g} that are here")
    if memory_mib is not None and not 0 < memory_mib <= whole.memory_mib:
        most = format_mib(whole.memory_mib)
        raise InputError(f"--memory: give from 1MiB to the {most} that are here")
    reserved_cpus = 1 if whole.cpus > _MOST_CPUS_WITHOUT_RESERVE else 0
    memory_mib = memory_mib or int(whole.memory_mib * _JOBS_MEMORY_FRACTION)
    # In step with the memory, so that agents which divide a machine's memory divide its pids too.
    processes = whole.processes * _JOBS_PROCESSES_FRACTION * memory_mib / whole.memory_mib
    return Limits(cpus or whole.cpus - reserved_cpus, memory_mib, int(processes))


def beside(
    spare: Spare, whole: Limits, cpus: float | None = None, memory_mib: int | None = None
) -> Limits:
    """As `of_node`, with the spare taken out of the defaults."""
    node = of_node(whole, cpus, memory_mib)
    if math.isnan(spare.cpus):
        raise InputError("--spare-cpus: give a number")
    cpus = cpus or _rounded_down(node.cpus - spare.cpus)
    memory_mib = memory_mib or node.memory_mib - spare.memory_mib
    if cpus < _LEAST_CPUS or _rounded_down(cpus + spare.cpus) > whole.cpus:
        raise InputError(f"--spare-cpus: leaves too few of the {whole.cpus:g} here for the GPUs")
    if memory_mib <= 0 or memory_mib + spare.memory_mib > whole.memory_mib:
        most = format_mib(whole.memory_mib)
        raise InputError(f"--spare-memory: leaves too little of the {most} here for the GPUs")
    return of_node(whole, cpus, memory_mib)


def share_of(whole: Limits, fraction: float) -> Limits:
    return Limits(
        cpus=max(_rounded_down(whole.cpus * fraction), _LEAST_CPUS),
        memory_mib=max(int(whole.memory_mib * fraction), 1),
        processes=max(int(whole.processes * fraction), 1),
    )


def of_job(job: Assignment, gpu_fraction: float, node: Limits, most_cpus: float) -> Limits:
    """What it asked for, or else its GPUs' share of the node."""
    share = share_of(node, gpu_fraction)
    least_processes = 0 if job.devices else min(_LEAST_PROCESSES, node.processes)
    cpus = job.cpus or max(share.cpus, _LEAST_DEFAULT_CPUS)
    return Limits(
        # Docker, and version 1 of cgroups, refuse more than there is.
        cpus=min(max(cpus, _LEAST_CPUS), most_cpus),
        memory_mib=job.memory_mib or max(share.memory_mib, _LEAST_DEFAULT_MEMORY_MIB),
        processes=min(max(share.processes, least_processes), _MOST_PROCESSES),
        gives_way=not job.devices,
    )


def cpu_shares(limits: Limits) -> int:
    """The weight under contention, in the unit and range of version 1."""
    return min(max(round(limits.weight_cpus * 1024), 2), 262_144)


def _processes_of_the_machine() -> int:
    kernel = Path("/proc/sys/kernel")
    files = filter(Path.exists, (kernel / "pid_max", kernel / "threads-max"))
    counts = [int(file.read_text()) for file in files]
    # All jobs are one user, so they share this limit too.
    of_one_user = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if of_one_user != resource.RLIM_INFINITY:
        counts.append(of_one_user)
    return min(counts, default=_MOST_PROCESSES)


def _rounded_down(cpus: float) -> float:
    return math.floor(round(cpus * 1000, 6)) / 1000
