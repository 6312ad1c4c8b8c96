"""What `gardu doctor` checks, and how to fix each finding."""

import os
import resource
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

import httpx2

from gardu.errors import GarduError
from gardu.units import format_bytes
from gardu.urls import tls_context
from gardu_agent import protections, runtimes
from gardu_agent.hardware import discovery, faults, infiniband
from gardu_agent.hardware.discovery import Inventory
from gardu_agent.hardware.faults import Baseline
from gardu_agent.health import self_test
from gardu_agent.runtimes.container import ContainerRuntime

_AMPLE_FREE_BYTES = 50 * 2**30
_LEAST_LOCKED_BYTES = 2**30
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


def check_machine(data_dir: Path, *, tests_memory: bool) -> Iterator[Finding]:
    inventories = []
    try:
        inventories = discovery.discover()
        for found in inventories:
            baseline = Baseline(data_dir if len(inventories) == 1 else None)
            yield from _check_gpus(found, baseline, tests_memory=tests_memory)
        if not inventories:
            fix = "If it has GPUs, install NVIDIA's driver, or ROCm with amd-smi."
            yield Finding("warning", "no GPU is found, so it offers cpu slots", fix)
    except GarduError as error:
        yield Finding(
            "failure", str(error), "Reinstall the driver to match the kernel, and reboot."
        )
    yield from _check_network()
    yield from _check_runtimes(inventories, data_dir)


def _check_gpus(found: Inventory, baseline: Baseline, *, tests_memory: bool) -> Iterator[Finding]:
    vendor = found.vendor
    if vendor is None:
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
        yield Finding("failure", str(fault.what), fix)
    for device, reading in enumerate(readings):
        if reading.is_hot:
            text = f"GPU {device} is slowed down by heat, at {reading.temperature_c} °C"
            yield Finding("warning", text, "Check its fans, filters and inlet temperature.")
    absent = sorted({file for gpu in gpus for file in gpu.device_files if not os.path.exists(file)})
    if absent:
        fix = "For NVIDIA, run 'nvidia-modprobe -u -c 0' at boot."
        yield Finding("warning", f"a sandbox cannot be given {', '.join(absent)}: not there", fix)
    if tests_memory:
        broken = self_test.memory_faults(found)
        for fault in broken:
            yield Finding("failure", str(fault.what), "Reset it, or replace it.")
        if not broken:
            yield Finding("ok", "every GPU's memory reads back what was written")


def _check_network() -> Iterator[Finding]:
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


def _check_runtimes(inventories: list[Inventory], data_dir: Path) -> Iterator[Finding]:
    has_one = False
    for name, fix in _FIXES.items():
        try:
            runtime = runtimes.choose(name)
        except runtimes.Unusable as error:
            yield Finding("warning", f"no {name} runtime: {error.reason}", fix)
            continue
        has_one = True
        yield Finding("ok", f"the {name} runtime works")
        try:
            for found in inventories:
                self_test.require_gpu_access(runtime, found)
        except runtimes.Unusable as error:
            advice = str(error.advice)
            yield Finding("failure", str(error.reason), f"{advice[0].upper()}{advice[1:]}.")
        for found in inventories:
            for fault in self_test.faults_at_start(runtime, found, _idle_devices(found)):
                yield Finding("failure", f"{fault.what} ({name} runtime)", _START_FIX)
        if isinstance(runtime, ContainerRuntime) and not runtime.can_lock_memory:
            text = "containers cannot lock unlimited memory, which InfiniBand needs"
            yield Finding("warning", text, "Start the engine with LimitMEMLOCK=infinity.")
        yield from _check_protections(runtime, data_dir)
    if not has_one:
        yield Finding("failure", "jobs cannot be kept apart", "Make one of the two runtimes work.")
    if find_spec("torch") is None:
        text = "a job with no image would have no torch"
        yield Finding("warning", text, "Install gardu[train] here, or give the pool an image.")


def _check_protections(runtime: runtimes.Runtime, data_dir: Path) -> Iterator[Finding]:
    missing = protections.find_missing(runtime, data_dir)
    if not missing:
        yield Finding("ok", f"with the {runtime.name} runtime, organisations can share this node")
    names_by_cause: dict[tuple[str, str], list[str]] = {}
    for lack in missing:
        name = lack.protection.replace("_", " ")
        names_by_cause.setdefault((str(lack.reason), str(lack.fix)), []).append(name)
    for (reason, fix), names in names_by_cause.items():
        text = f"with the {runtime.name} runtime, this node serves one organisation at a time"
        yield Finding("warning", f"{text}. Missing: {', '.join(names)}, because {reason}", fix)


def _idle_devices(found: Inventory) -> list[int]:
    """A probe must not take memory from a job that is running."""
    readings = found.vendor.read(found.gpus) if found.vendor else []
    return [n for n, reading in enumerate(readings) if (reading.memory_used_mib or 0) < _IDLE_MIB]


def check_disk(folder: Path) -> Finding:
    free_bytes, message = self_test.check_disk(folder)
    text, fix = str(message), "Free some space, or use a larger disk."
    if free_bytes is None:
        return Finding("failure", text, "Mount it read-write, and let the agent's user own it.")
    if free_bytes >= _AMPLE_FREE_BYTES:
        return Finding("ok", text)
    return Finding("failure" if free_bytes < self_test.LEAST_FREE_BYTES else "warning", text, fix)


def check_server(url: str) -> Finding:
    try:
        httpx2.get(f"{url}/readyz", timeout=10, verify=tls_context(url)).raise_for_status()
    except httpx2.HTTPError as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        return Finding("failure", f"{url} is not ready: {cause}", "Check the URL and the firewall.")
    if url.startswith("http:") and httpx2.URL(url).host not in ("127.0.0.1", "::1", "localhost"):
        text = f"{url} is not encrypted, and secrets travel over it"
        return Finding("warning", text, "Put a proxy with TLS in front of the API.")
    return Finding("ok", f"{url} answers")
