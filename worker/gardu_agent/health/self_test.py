"""Checks of a node, for its self-test and for `gardu doctor`."""

import os
import resource
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

import httpx

from gardu.errors import GarduError
from gardu.units import format_bytes
from gardu_agent import runtimes
from gardu_agent.attempts.software import torch_check
from gardu_agent.hardware import faults, infiniband
from gardu_agent.hardware.discovery import Inventory
from gardu_agent.hardware.faults import Baseline, Fault
from gardu_agent.health import gpu_probe
from gardu_agent.node import Node
from gardu_agent.runtimes.container import ContainerRuntime

_LEAST_FREE_BYTES, _AMPLE_FREE_BYTES = 2**30, 50 * 2**30
_LEAST_LOCKED_BYTES = 2**30
_PROBES_AT_ONCE = 8
_IDLE_MIB = 256
_FIXES = {
    "container": "Install Docker or Podman, start it, and let this user use it (the docker group).",
    "sandbox": (
        "Install bubblewrap, and allow user namespaces: sysctl user.max_user_namespaces=15000. "
        "Ubuntu 24.04 also needs an AppArmor profile that gives bwrap 'userns'."
    ),
}
_START_FIX = (
    "Check the driver's libraries, its files in /dev and the fabric manager, that no process "
    "holds the GPU, and that the agent's torch is built for it."
)


class Finding(NamedTuple):
    level: Literal["ok", "warning", "failure"]
    text: str
    fix: str | None = None


def self_test(node: Node, baseline: Baseline) -> str | None:
    """The first thing that is wrong with an idle node."""
    try:
        node.runtime.probe()
        probe_gpus(node.runtime, node.inventory)
    except GarduError as error:
        return " ".join(str(error).split())
    if unusable := faults_at_start(node.runtime, node.inventory, range(node.inventory.count)):
        return unusable[0].what
    findings = [*of_gpus(node.inventory, baseline, tests_memory=True), *of_disk(node.data_dir)]
    return next((" ".join(f.text.split()) for f in findings if f.level == "failure"), None)


def probe_gpus(runtime: runtimes.Runtime, found: Inventory) -> None:
    if found.vendor:
        runtime.probe_gpus(found.vendor, found.gpus)


def start_faults(
    runtime: runtimes.Runtime, found: Inventory, devices: Iterable[int]
) -> list[Fault]:
    """For each of these idle GPUs on which CUDA does not start. `OSError` if it cannot be tried."""
    if (vendor := found.vendor) is None:
        return []
    with ThreadPoolExecutor(_PROBES_AT_ONCE) as pool:
        probes = {
            n: pool.submit(gpu_probe.problem, runtime, vendor, found.gpus[n]) for n in devices
        }
    api = vendor.api.upper()
    return [
        Fault(f"{api} cannot start on GPU {device}: {problem}", device)
        for device, probe in probes.items()
        if (problem := probe.result())
    ]


def faults_at_start(
    runtime: runtimes.Runtime, found: Inventory, idle_devices: Iterable[int]
) -> list[Fault]:
    """Why the node's GPUs must not be offered."""
    # In a pod the agent's torch is the image's, which each job checks for itself.
    vendor = None if runtime.is_single_use else found.vendor
    if vendor and (problem := torch_check.of_the_agent(vendor)):
        return [Fault(f"the agent's own {problem}; replace it or remove it", stops_jobs=False)]
    try:
        return start_faults(runtime, found, idle_devices)
    except OSError as error:
        return [Fault(f"the GPUs cannot be tried: {error.strerror or error}", stops_jobs=False)]


def of_gpus(found: Inventory, baseline: Baseline, *, tests_memory: bool) -> Iterator[Finding]:
    if (vendor := found.vendor) is None:
        return
    gpus, readings = found.gpus, vendor.read(found.gpus)
    memory = "the host's memory" if gpus[0].memory_mib is None else f"{gpus[0].memory_mib} MiB"
    yield Finding("ok", f"{found.count} × {found.gpu_type}, {memory}, {vendor.driver_version()}")
    for fault in faults.find(readings, infiniband.ports(), baseline):
        fix = "Stop the agent and reset the GPU, or reboot. If it comes back, replace the GPU."
        if fault.is_link:
            fix = (
                "Check the cable, the switch and the fabric manager. If the link is gone for good, "
                f"delete {faults.BASELINE_FILE} in the data folder and restart the agent."
            )
        yield Finding("failure", fault.what, fix)
    for device, reading in enumerate(readings):
        if reading.is_hot:
            text = f"GPU {device} is slowed down by heat, at {reading.temperature_c} °C"
            yield Finding("warning", text, "Check its fans, filters and inlet temperature.")
    if absent := sorted({f for gpu in gpus for f in gpu.device_files if not os.path.exists(f)}):
        fix = "For NVIDIA, run 'nvidia-modprobe -u -c 0' at boot."
        yield Finding("warning", f"a sandbox cannot be given {', '.join(absent)}: not there", fix)
    if tests_memory:
        with ThreadPoolExecutor() as pool:
            problems = list(pool.map(vendor.test_memory, gpus))
        for device, problem in enumerate(problems):
            if problem:
                yield Finding("failure", f"GPU {device}: {problem}", "Reset it, or replace it.")
        if not any(problems):
            yield Finding("ok", "every GPU's memory reads back what was written")


def of_network() -> Iterator[Finding]:
    ports = infiniband.ports()
    for port in ports:
        if port.is_active:
            yield Finding("ok", f"{port.name} is up at {port.rate_gbit:g} Gbit/s")
        else:
            fix = "If it is cabled, check the cable and that a subnet manager runs."
            yield Finding("warning", f"{port.name} is down", fix)
    locked_bytes = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    if ports and 0 <= locked_bytes < _LEAST_LOCKED_BYTES:
        text = f"only {format_bytes(locked_bytes)} can be locked, too little for InfiniBand"
        yield Finding("warning", text, "Start the agent with LimitMEMLOCK=infinity.")


def of_runtimes(inventories: list[Inventory]) -> Iterator[Finding]:
    findings = []
    for name, fix in _FIXES.items():
        try:
            runtime = runtimes.choose(name)
        except runtimes.Unusable as error:
            findings.append(Finding("warning", f"no {name} runtime: {error.reasons}", fix))
            continue
        findings.append(Finding("ok", f"the {name} runtime works"))
        try:
            for found in inventories:
                probe_gpus(runtime, found)
        except runtimes.Unusable as error:
            findings.append(
                Finding("failure", error.reasons, f"{error.advice[0].upper()}{error.advice[1:]}.")
            )
        for found in inventories:
            for fault in faults_at_start(runtime, found, _idle_devices(found)):
                findings.append(Finding("failure", f"{fault.what} ({name} runtime)", _START_FIX))
        if isinstance(runtime, ContainerRuntime) and not runtime.can_lock_memory:
            text = "containers cannot lock unlimited memory, which InfiniBand needs"
            findings.append(
                Finding("warning", text, "Start the engine with LimitMEMLOCK=infinity.")
            )
        if isinstance(runtime, ContainerRuntime) and runtime.network == "none":
            fix = "Let the engine make bridge networks, or set GARDU_CONTAINER_NETWORK."
            findings.append(Finding("warning", "a job on one node would have no network", fix))
    yield from findings
    if not any(finding.level == "ok" for finding in findings):
        yield Finding("failure", "jobs cannot be kept apart", "Make one of the two runtimes work.")
    if find_spec("torch") is None:
        text = "a job with no image would have no torch"
        yield Finding("warning", text, "Install gardu[train] here, or give the pool an image.")


def _idle_devices(found: Inventory) -> list[int]:
    """A probe must not take memory from a job that is running."""
    readings = found.vendor.read(found.gpus) if found.vendor else []
    return [n for n, reading in enumerate(readings) if (reading.memory_used_mib or 0) < _IDLE_MIB]


def of_disk(folder: Path) -> Iterator[Finding]:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        with tempfile.TemporaryFile(dir=existing) as file:
            file.write(b"x")
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        fix = "Mount it read-write, and let the agent's user own it."
        yield Finding("failure", f"{folder} cannot be written: {error.strerror}", fix)
        return
    free_bytes = shutil.disk_usage(existing).free
    text = f"{folder} has {free_bytes / 2**30:.0f} GiB free"
    if free_bytes >= _AMPLE_FREE_BYTES:
        yield Finding("ok", text)
    else:
        level: Literal["warning", "failure"] = "warning"
        level = "failure" if free_bytes < _LEAST_FREE_BYTES else level
        yield Finding(level, text, "Free some space, or use a larger disk.")


def of_server(url: str) -> Iterator[Finding]:
    try:
        httpx.get(f"{url}/readyz", timeout=10).raise_for_status()
    except httpx.HTTPError as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        yield Finding("failure", f"{url} is not ready: {cause}", "Check the URL and the firewall.")
        return
    if url.startswith("http:") and httpx.URL(url).host not in ("127.0.0.1", "::1", "localhost"):
        text = f"{url} is not encrypted, and secrets travel over it"
        yield Finding("warning", text, "Put a proxy with TLS in front of the API.")
    else:
        yield Finding("ok", f"{url} answers")
