"""The GPUs and MIG slices that NVML finds, with the handles to ask it about them."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from gardu.errors import GarduError
from gardu_agent.hardware.vendor import Gpu

_SHARED_FILES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
_GONE = (
    pynvml.NVML_ERROR_GPU_IS_LOST,
    pynvml.NVML_ERROR_GPU_NOT_FOUND,
    pynvml.NVML_ERROR_RESET_REQUIRED,
)


@dataclass(frozen=True)
class Device:
    gpu: Gpu
    handle: Any
    board: Any  # The handle of the whole GPU, which is `handle` unless this is a slice.
    board_index: int
    board_uuid: str
    gpu_instance: int | None = None
    share: float = 1.0  # Of the board's power.


def optional(query: Callable[..., Any], *arguments: object) -> Any:
    """None for what this GPU or driver does not report. It raises only if the GPU is gone."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _GONE:
            raise
        return None


def devices(proc_root: Path) -> list[Device]:
    count = pynvml.nvmlDeviceGetCount()
    found = [device for index in range(count) for device in _on_board(index, proc_root)]
    if count and not found:
        raise GarduError(
            "MIG is on, but no slice has been made; make some with `nvidia-smi mig -cgi PROFILE "
            "-C`, or turn it off with `nvidia-smi -mig 0`"
        )
    return found


def _on_board(index: int, proc_root: Path) -> list[Device]:
    board = pynvml.nvmlDeviceGetHandleByIndex(index)
    uuid, model = pynvml.nvmlDeviceGetUUID(board), pynvml.nvmlDeviceGetName(board)
    limit_milliwatts = optional(pynvml.nvmlDeviceGetEnforcedPowerLimit, board)
    minor = optional(pynvml.nvmlDeviceGetMinorNumber, board)  # Not the index; absent under WSL.
    files = _SHARED_FILES if minor is None else (*_SHARED_FILES, f"/dev/nvidia{minor}")

    def watts(share: float) -> int | None:
        return round(limit_milliwatts * share / 1000) if limit_milliwatts else None

    mig_modes = optional(pynvml.nvmlDeviceGetMigMode, board)  # The current and the pending.
    if not mig_modes or mig_modes[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        gpu = Gpu(uuid, model, _memory_mib(board), None, watts(1), files)
        return [Device(gpu, board, board, index, uuid)]

    handles = _slices(board)
    sizes = [pynvml.nvmlDeviceGetAttributes(handle).multiprocessorCount for handle in handles]
    found = []
    for handle, size in zip(handles, sizes, strict=True):
        share = size / sum(sizes)  # Of the slices that exist, so that their energy adds up.
        instance = pynvml.nvmlDeviceGetGpuInstanceId(handle)
        compute_instance = pynvml.nvmlDeviceGetComputeInstanceId(handle)
        gpu = Gpu(
            uuid=pynvml.nvmlDeviceGetUUID(handle),
            model=model,
            memory_mib=_memory_mib(handle),
            slice_profile=_profile(pynvml.nvmlDeviceGetName(handle)),
            power_limit_watts=watts(share),
            device_files=files + _capability_files(proc_root, minor, instance, compute_instance),
        )
        found.append(Device(gpu, handle, board, index, uuid, instance, share))
    return found


def _slices(board: object) -> list[Any]:
    handles = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(board)):
        with suppress(pynvml.NVMLError_NotFound):  # The numbering may have gaps.
            handles.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(board, index))
    return handles


def _profile(slice_name: str) -> str:
    if not (found := re.search(r"\bMIG (\S+)", slice_name)):
        raise GarduError(f"the driver names no profile for a slice of {slice_name}; update it")
    return found[1]


def _memory_mib(handle: object) -> int | None:
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total) // 2**20 or None
    except pynvml.NVMLError_NotSupported:
        return None


def _capability_files(
    proc_root: Path, minor: int | None, instance: int, compute_instance: int
) -> tuple[str, ...]:
    """The right to use a slice is the right to read two files, whose numbers the driver lists."""
    prefix = f"gpu{minor}/gi{instance}"
    wanted = f"{prefix}/access", f"{prefix}/ci{compute_instance}/access"
    try:
        lines = (proc_root / "driver/nvidia-caps/mig-minors").read_text().splitlines()
    except OSError as error:
        raise GarduError(f"MIG slices cannot be kept apart: {error}; check the driver") from None
    rows = (line.partition(" ") for line in lines)
    return tuple(f"/dev/nvidia-caps/nvidia-cap{n.strip()}" for name, _, n in rows if name in wanted)
