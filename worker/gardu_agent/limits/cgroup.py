"""Reads and removes cgroups, of either version. The supervisor imports this, so it stays light."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress

CONTROLLERS = ("cpu", "memory", "pids")
_NEAR_LIMIT_FRACTION = 0.95
_REMOVAL_SECONDS = 30  # A process that is stuck in a driver may never end.


def folders_of(pid: int) -> dict[str, str]:
    """The process's cgroup for each controller, and under "" its cgroup of version 2."""
    mounts = [line.split() for line in read("/proc/self", "mountinfo").splitlines()]
    folders: dict[str, str] = {}
    for line in read(f"/proc/{pid}", "cgroup").splitlines():
        _, listed, path = line.split(":", 2)
        names = listed.split(",")
        for _, _, _, root, mount_point, *_, kind, _, options in mounts:
            is_of_version_1 = kind == "cgroup" and names[0] in options.split(",")
            if is_of_version_1 or (kind == "cgroup2" and not listed):
                below = os.path.relpath(path, root)
                folder = os.path.normpath(f"{mount_point}/{below}")
                # Two dots lead out of what this mount, or this cgroup namespace, shows.
                if ".." not in f"{below}/{path}".split("/") and _is_cgroup(folder):
                    folders |= dict.fromkeys(names, folder)
    if "" in folders:
        return dict.fromkeys(CONTROLLERS, folders[""]) | folders
    return folders


def _is_cgroup(folder: str) -> bool:
    return os.path.exists(f"{folder}/cgroup.procs")


def is_version_2(folder: str) -> bool:
    return os.path.exists(f"{folder}/cgroup.controllers")


def with_ancestors(folder: str) -> Iterator[str]:
    while _is_cgroup(folder):
        yield folder
        folder = os.path.dirname(folder)


def limit_of(controller: str, folder: str) -> float | None:
    """In cores, bytes or processes. Only this cgroup's own, and None if it has none."""
    with suppress(ValueError):  # It says "max", or the file is not there.
        if controller == "pids":
            return int(read(folder, "pids.max"))
        if controller == "memory":
            return int(read(folder, "memory.max") or read(folder, "memory.limit_in_bytes"))
        of_version_1 = read(folder, "cpu.cfs_quota_us") + read(folder, "cpu.cfs_period_us")
        quota_us, period_us = map(int, (read(folder, "cpu.max") or of_version_1).split())
        return quota_us / period_us if quota_us > 0 else None
    return None


def passed_limit(folders: dict[str, str]) -> tuple[str, int] | None:
    """The controller that has killed or refused a process, and its limit.

    It is `node` if the kernel killed a process because the machine itself was short of memory.
    """
    memory, pids = folders.get("memory"), folders.get("pids")
    if memory:
        limit_bytes = int(limit_of("memory", memory) or 0)
        events = _counters(memory, "memory.events") or _counters(memory, "memory.oom_control")
        if events.get("oom_kill") and limit_bytes:
            # Version 1 does not count how often it ran out, so there its peak has to tell.
            ran_out = events["oom"] > 0 if "oom" in events else _came_near(memory, limit_bytes)
            return "memory" if ran_out else "node", limit_bytes
    if pids:
        limit = int(limit_of("pids", pids) or 0)
        peak = int(read(pids, "pids.peak") or limit)  # A refusal by an ancestor is counted too.
        if _counters(pids, "pids.events").get("max") and 0 < limit <= peak:
            return "pids", limit
    return None


def working_set_bytes(folder: str) -> int:
    """The memory in use, less the cached files that the kernel would drop first."""
    used_bytes = int(read(folder, "memory.current") or read(folder, "memory.usage_in_bytes") or 0)
    kinds = _counters(folder, "memory.stat")
    return max(0, used_bytes - kinds.get("total_inactive_file", kinds.get("inactive_file", 0)))


def _came_near(folder: str, limit_bytes: int) -> bool:
    peak_bytes = int(read(folder, "memory.max_usage_in_bytes") or limit_bytes)
    return peak_bytes >= limit_bytes * _NEAR_LIMIT_FRACTION


def _counters(folder: str, name: str) -> dict[str, int]:
    return {key: int(count) for key, count in map(str.split, read(folder, name).splitlines())}


def members(folder: str) -> list[int]:
    # One of another PID namespace is listed as 0, which in a call would mean the caller.
    return [int(pid) for pid in read(folder, "cgroup.procs").split() if pid != "0"]


def remove(folder: str) -> None:
    """Kill whatever is still in it."""
    deadline = time.monotonic() + _REMOVAL_SECONDS
    while os.path.isdir(folder) and time.monotonic() < deadline:
        for inner, _, _ in os.walk(folder, topdown=False):
            for pid in members(inner):
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            try:
                os.rmdir(inner)
            except OSError:  # It is busy until its last process has ended.
                time.sleep(0.01)


def read(folder: str, name: str) -> str:
    try:
        with open(f"{folder}/{name}", errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""
