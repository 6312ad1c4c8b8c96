"""Finds what is left on GPUs that no job holds."""

from collections.abc import Sequence
from contextlib import suppress

import psutil

from gardu.messages import Message
from gardu_agent.hardware.discovery import Inventory
from gardu_agent.hardware.vendor import Fault, Occupancy
from gardu_agent.runtimes.base import Runtime

_DRIVERS_OWN_MIB = 512  # An idle GPU reports some memory as used: about 300 MiB on an MI300X.


def faults(runtime: Runtime, found: Inventory, devices: Sequence[int]) -> list[Fault]:
    """Each keeps new jobs away, and stops none."""
    if found.vendor is None:
        return []
    occupancies = found.vendor.occupancy([found.gpus[device] for device in devices])
    return [
        Fault(problem, device, stops_jobs=False)
        for device, occupancy in zip(devices, occupancies, strict=True)
        if (problem := _problem(runtime, device, occupancy))
    ]


def unused(found: Inventory, devices: Sequence[int]) -> list[int]:
    """Those that nothing is on, though a job has them."""
    if found.vendor is None:
        return []
    occupancies = found.vendor.occupancy([found.gpus[device] for device in devices])
    return [
        device
        for device, occupancy in zip(devices, occupancies, strict=True)
        if all(process.is_graphics for process in occupancy.processes)
        and _unexplained_mib(occupancy) <= _DRIVERS_OWN_MIB
    ]


def _unexplained_mib(occupancy: Occupancy) -> int:
    """A server with no screen may still run a display server, which holds a little."""
    return (occupancy.memory_used_mib or 0) - sum(one.memory_mib for one in occupancy.processes)


def _problem(runtime: Runtime, device: int, occupancy: Occupancy) -> Message | None:
    # A desktop, and a machine for trusted users, is shared with its owner's programs on purpose.
    is_shared = occupancy.has_display or not runtime.is_isolated
    for process in occupancy.processes:
        if not (is_shared or process.is_graphics) or _is_a_jobs(process.pid, runtime):
            return Message("agent.gpu_has_a_process", device=device, pid=str(process.pid))
    used_mib = _unexplained_mib(occupancy)
    if not is_shared and used_mib > _DRIVERS_OWN_MIB:
        return Message("agent.gpu_has_memory_in_use", device=device, size=used_mib * 2**20)
    return None


def _is_a_jobs(pid: int, runtime: Runtime) -> bool:
    with suppress(psutil.Error):
        process, user = psutil.Process(pid), runtime.job_user
        return bool(user and process.uids().real == user[0]) or "GARDU_JOB_ID" in process.environ()
    return False
