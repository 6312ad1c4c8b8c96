"""What a node has to offer: its GPUs as NVML reports them, or else slots of the type `cpu`."""

import os
import re
from dataclasses import dataclass

import pynvml

from gardu.errors import GarduError
from gardu.protocol import CPU_TYPE

_BRAND_WORDS = {"nvidia", "geforce", "tesla", "generation"}


@dataclass(frozen=True)
class Gpu:
    uuid: str  # NVML's numbering need not match CUDA's, so a GPU is always named by this.
    model: str
    memory_mib: int | None  # None on a machine whose GPU shares the host's memory.


@dataclass(frozen=True)
class Inventory:
    gpu_type: str
    count: int
    uuids: tuple[str, ...] = ()


def type_name(gpu: Gpu) -> str:
    """The name that customers ask for and admins price: `NVIDIA H100 80GB HBM3` is `h100`."""
    words = [
        word for word in re.findall(r"[a-z0-9]+", gpu.model.lower()) if word not in _BRAND_WORDS
    ]
    if not words or not re.fullmatch(r"[ahb][0-9]00", words[0]):
        return "-".join(words) or "gpu"
    name = words[0]
    if name == "a100" and gpu.memory_mib:
        name += "-80gb" if gpu.memory_mib > 60_000 else "-40gb"
    return "-".join([name, *(form for form in ("pcie", "nvl") if form in words)])


def discover() -> list[Gpu]:
    """The GPUs that `CUDA_VISIBLE_DEVICES` allows; none where there is no driver."""
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return []
    except pynvml.NVMLError as error:
        raise GarduError(f"the NVIDIA driver is not working: {error}; check nvidia-smi") from None
    try:
        found = [_describe(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        raise GarduError(f"a GPU cannot be read: {error}; check nvidia-smi") from None
    finally:
        pynvml.nvmlShutdown()
    return visible(found, os.environ.get("CUDA_VISIBLE_DEVICES"))


def visible(gpus: list[Gpu], setting: str | None) -> list[Gpu]:
    if setting is None:
        return gpus
    names = [name.strip() for name in setting.split(",") if name.strip()]
    return [
        gpu
        for index, gpu in enumerate(gpus)
        if any(name == str(index) or gpu.uuid.startswith(name) for name in names)
    ]


def inventory(gpus: list[Gpu]) -> Inventory:
    if not gpus:
        return Inventory(CPU_TYPE, os.cpu_count() or 1)
    types = sorted({type_name(gpu) for gpu in gpus})
    if len(types) > 1:
        raise GarduError(
            f"this machine mixes {' and '.join(types)}; run one agent for each type, "
            "and pick its GPUs with CUDA_VISIBLE_DEVICES"
        )
    return Inventory(types[0], len(gpus), tuple(gpu.uuid for gpu in gpus))


def _describe(index: int) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    try:
        memory_mib = pynvml.nvmlDeviceGetMemoryInfo(handle).total // 2**20
    except pynvml.NVMLError_NotSupported:
        memory_mib = None
    return Gpu(pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), memory_mib)
