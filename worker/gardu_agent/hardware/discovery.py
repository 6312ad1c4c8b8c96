"""What a node has to offer: GPUs of one type, or else slots of the type `cpu`."""

import os
import re
from dataclasses import dataclass

from gardu.errors import GarduError
from gardu.protocol.agent import CPU_TYPE, Wiring
from gardu_agent.hardware.vendor import Gpu, Vendor

_BRAND_WORDS = {"nvidia", "geforce", "tesla", "generation", "amd", "instinct"}
_SLUG_LENGTH = 63


@dataclass(frozen=True)
class Inventory:
    gpu_type: str
    count: int
    gpus: tuple[Gpu, ...] = ()
    vendor: Vendor | None = None


def type_name(gpu: Gpu) -> str:
    """The name that customers ask for and admins price: `NVIDIA H100 80GB HBM3` is `h100`."""
    suffix = ""
    if gpu.slice_profile:
        # `+me` and `-me` are different profiles, so the plus does not become a dash.
        suffix = "-mig-" + re.sub(r"[^a-z0-9.-]", ".", gpu.slice_profile.lower())
    return _whole_type(gpu)[: _SLUG_LENGTH - len(suffix)] + suffix


def discover() -> list[Inventory]:
    found = []
    for vendor in _vendors():
        by_type: dict[str, list[Gpu]] = {}
        for gpu in vendor.gpus():
            by_type.setdefault(type_name(gpu), []).append(gpu)
        found += [Inventory(name, len(gpus), tuple(gpus), vendor) for name, gpus in by_type.items()]
    return sorted(found, key=lambda inventory: inventory.gpu_type)


def choose(found: list[Inventory], gpu_type: str | None) -> Inventory:
    if gpu_type == CPU_TYPE or (gpu_type is None and not found):
        return Inventory(CPU_TYPE, os.cpu_count() or 1)
    types = " and ".join(inventory.gpu_type for inventory in found)
    if gpu_type is None and len(found) > 1:
        raise GarduError(f"this machine mixes {types}; run one agent for each, with --gpu-type")
    for inventory in found:
        if gpu_type in (None, inventory.gpu_type):
            return inventory
    raise GarduError(f"this machine has no {gpu_type}; it has {types or 'no GPU'}")


def _vendors() -> list[Vendor]:
    # Imported late, so that to name an Inventory does not cost loading NVML's bindings.
    from gardu_agent.hardware.amd import Amd
    from gardu_agent.hardware.nvidia import Nvidia

    return [Nvidia(), Amd()]


def _whole_type(gpu: Gpu) -> str:
    words = [
        word for word in re.findall(r"[a-z0-9]+", gpu.model.lower()) if word not in _BRAND_WORDS
    ]
    if instinct := [word for word in words if re.fullmatch(r"mi[0-9]+[a-z]?", word)]:
        return str(instinct[0])
    if not words or not re.fullmatch(r"[ahb][0-9]00", words[0]):
        return "-".join(words) or "gpu"
    name: str = words[0]
    if name == "a100" and gpu.slice_profile:  # A slice's memory says nothing of its board's.
        name += "-80gb" if "80gb" in words else "-40gb"
    elif name == "a100" and gpu.memory_mib:
        name += "-80gb" if gpu.memory_mib > 60_000 else "-40gb"
    return "-".join([name, *(form for form in ("pcie", "nvl") if form in words)])


def wiring_of(matrix: list[list[str]]) -> Wiring:
    """The groups that the scheduler places by, from the links between the GPUs."""
    return Wiring(
        nvlink=_labels(matrix, {"NVLINK"}),
        pcie_switch=_labels(matrix, {"PIX", "PXB"}),
        # NVLINK hides a pair's PCIe path, so only a SYS shows that two are on different sockets.
        numa=_labels(matrix, {"NVLINK", "PIX", "PXB", "PHB", "NODE"}),
    )


def _labels(matrix: list[list[str]], joining: set[str]) -> list[int]:
    """Groups in which every two are joined, so a DGX-1's mesh is two fours and not one eight."""
    groups: list[list[int]] = []
    labels = []
    for gpu, row in enumerate(matrix):
        group = next((g for g in groups if all(row[other] in joining for other in g)), [])
        if not group:
            groups.append(group)
        group.append(gpu)
        labels.append(group[0])
    return labels
