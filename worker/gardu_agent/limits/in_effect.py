"""Finds out which limits a process really has. A rootless engine drops them without a word."""

import math

import psutil

from gardu_agent.limits import cgroup
from gardu_agent.limits.resources import Limits


def limiting_folders(pid: int, limits: Limits) -> dict[str, str]:
    """For each controller that holds the process to these limits, the cgroup that does it."""
    wanted = {"cpu": limits.cpus, "memory": limits.memory_bytes, "pids": limits.processes}
    own, found = cgroup.folders_of(pid), {}
    for controller in wanted.keys() & own.keys():
        for folder in cgroup.with_ancestors(own[controller]):
            limit = cgroup.limit_of(controller, folder)
            # systemd rounds to a hundredth of a core.
            if limit and math.isclose(limit, wanted[controller], abs_tol=0.011):
                found[controller] = folder
                break
    if "memory" in found and _may_swap(found["memory"], limits):
        del found["memory"]
    return found


def _may_swap(folder: str, limits: Limits) -> bool:
    if not psutil.swap_memory().total:
        return False
    if cgroup.is_version_2(folder):
        return cgroup.read(folder, "memory.swap.max") != "0\n"
    with_swap = cgroup.read(folder, "memory.memsw.limit_in_bytes")
    return with_swap != f"{limits.memory_bytes}\n"
