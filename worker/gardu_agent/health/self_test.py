"""The tests that a node must pass before it takes jobs: at its start, and after a fault."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from gardu.errors import GarduError
from gardu.messages import Message, message_of
from gardu_agent.attempts.software import torch_check
from gardu_agent.hardware import faults, infiniband
from gardu_agent.hardware.discovery import Inventory
from gardu_agent.hardware.faults import Baseline
from gardu_agent.hardware.vendor import Fault
from gardu_agent.health import gpu_probe, occupancy
from gardu_agent.node import Node
from gardu_agent.runtimes.base import Runtime
from gardu_agent.storage import file_tree

LEAST_FREE_BYTES = 2**30
_PROBES_AT_ONCE = 8
_FABRIC_NOT_READY = 802  # CUDA_ERROR_SYSTEM_NOT_READY.


def first_problem(node: Node, baseline: Baseline) -> Message | None:
    """Of a node whose GPUs are idle."""
    found = node.inventory
    try:
        node.runtime.probe()
        require_gpu_access(node.runtime, found)
    except GarduError as error:
        return message_of(error)
    broken = occupancy.faults(node.runtime, found, range(found.count))
    broken = broken or faults_at_start(node.runtime, found, range(found.count))
    if found.vendor and not broken:
        readings = found.vendor.read(found.gpus)
        broken = list(faults.find(readings, infiniband.ports(), baseline)) or memory_faults(found)
    if broken:
        return broken[0].what
    free_bytes, about_disk = check_disk(node.data_dir)
    return about_disk if (free_bytes or 0) < LEAST_FREE_BYTES else None


def require_gpu_access(runtime: Runtime, found: Inventory) -> None:
    if found.vendor:
        runtime.probe_gpus(found.vendor, found.gpus)


def faults_at_start(runtime: Runtime, found: Inventory, idle_devices: Iterable[int]) -> list[Fault]:
    """Why the node's GPUs must not be offered."""
    # In a pod the agent's torch is the image's, which each job checks for itself.
    vendor = None if runtime.is_single_use else found.vendor
    if vendor and (problem := torch_check.of_the_agent(vendor)):
        return [Fault(Message("agent.own_torch_unusable", problem=problem), stops_jobs=False)]
    try:
        return probe_faults(runtime, found, idle_devices)
    except OSError as error:
        what = Message("agent.gpus_not_tried", cause=error.strerror or str(error))
        return [Fault(what, stops_jobs=False)]


def probe_faults(runtime: Runtime, found: Inventory, devices: Iterable[int]) -> list[Fault]:
    """For each of these idle GPUs on which CUDA does not start. `OSError` if it cannot be tried."""
    vendor, broken = found.vendor, list[Fault]()
    if vendor is None:
        return []
    with ThreadPoolExecutor(_PROBES_AT_ONCE) as pool:
        probes = {
            n: pool.submit(gpu_probe.start_problem, runtime, vendor, found.gpus[n]) for n in devices
        }
    for device, probe in probes.items():
        if problem := probe.result():
            api = vendor.api.upper()
            what = Message("agent.gpu_does_not_start", api=api, device=device, problem=problem)
            awaits_fabric = problem.params.get("status") == _FABRIC_NOT_READY
            broken.append(Fault(what, device, awaits_fabric=awaits_fabric))
    return broken


def memory_faults(found: Inventory) -> list[Fault]:
    if found.vendor is None:
        return []
    with ThreadPoolExecutor() as pool:
        problems = list(pool.map(partial(gpu_probe.memory_problem, found.vendor), found.gpus))
    return [
        Fault(Message("agent.gpu_memory_test_failed", device=device, problem=problem), device)
        for device, problem in enumerate(problems)
        if problem
    ]


def check_disk(folder: Path) -> tuple[int | None, Message]:
    """Its free bytes, or None if it cannot be written, and the same in words."""
    existing = file_tree.nearest_existing(folder)
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(b"x")
            os.fsync(file.fileno())
    except OSError as error:
        return None, Message("agent.folder_not_writable", folder=folder, cause=error.strerror)
    free_bytes = shutil.disk_usage(existing).free
    return free_bytes, Message("agent.free_space", folder=folder, gib=free_bytes / 2**30)
