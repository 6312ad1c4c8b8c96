"""NVIDIA's GPUs and MIG slices, through NVML."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import pynvml

from gardu.errors import GarduError
from gardu_agent.hardware import nvml
from gardu_agent.hardware.nvml import Device, optional
from gardu_agent.hardware.vendor import Fault, Gpu, GpuProcess, Occupancy, Reading, Vendor
from gardu_agent.hardware.xid import XidEvents

_PATHS = {
    pynvml.NVML_TOPOLOGY_INTERNAL: "PIX",  # Two GPUs on one card.
    pynvml.NVML_TOPOLOGY_SINGLE: "PIX",
    pynvml.NVML_TOPOLOGY_MULTIPLE: "PXB",
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: "PHB",
    pynvml.NVML_TOPOLOGY_NODE: "NODE",
}
# Plain HwSlowdown is in neither: it also shows for a moment whenever the clock changes.
_HEAT = (
    pynvml.nvmlClocksEventReasonSwThermalSlowdown | pynvml.nvmlClocksEventReasonHwThermalSlowdown
)
_POWER = pynvml.nvmlClocksEventReasonSwPowerCap | pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown


class Nvidia(Vendor):
    """Its other methods are about what `gpus` returned. NVML stays open for their handles."""

    api = "cuda"
    poll_seconds = 2.0

    def __init__(self, proc_root: Path = Path("/proc")) -> None:
        self._proc_root = proc_root
        self._devices: dict[str, Device] = {}
        self._xids = XidEvents()

    def gpus(self) -> list[Gpu]:
        try:
            pynvml.nvmlInit()
        except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
            return []
        except pynvml.NVMLError as error:
            raise GarduError(
                f"the NVIDIA driver is not working: {error}; check nvidia-smi"
            ) from None
        try:
            found = nvml.devices(self._proc_root)
        except pynvml.NVMLError as error:
            raise GarduError(f"a GPU cannot be read: {error}; check nvidia-smi") from None
        if found and not os.path.exists("/dev/nvidia-uvm") and shutil.which("nvidia-modprobe"):
            # CUDA would make this file on first use, which in a sandbox it cannot.
            subprocess.run(["nvidia-modprobe", "-u", "-c", "0"], capture_output=True, check=False)
        self._devices |= {device.gpu.uuid: device for device in found}
        setting = os.environ.get("CUDA_VISIBLE_DEVICES")
        return [device.gpu for device in found if setting is None or _is_named(device, setting)]

    def driver_version(self) -> str:
        return str(optional(pynvml.nvmlSystemGetDriverVersion) or "unknown")

    def newest_cuda_major(self) -> int | None:
        version = optional(pynvml.nvmlSystemGetCudaDriverVersion)  # 12080 is 12.8.
        return int(version) // 1000 if version else None

    def links(self, gpus: Sequence[Gpu]) -> list[list[str]] | None:
        if any(gpu.slice_profile for gpu in gpus):
            return None  # Slices cannot use the links between their boards.
        boards = [self._devices[gpu.uuid].board for gpu in gpus]
        matrix = [["X"] * len(boards) for _ in boards]
        try:
            for a, b in combinations(range(len(boards)), 2):
                matrix[a][b] = matrix[b][a] = _link(boards[a], boards[b])
        except pynvml.NVMLError:
            return None
        return matrix

    def read(self, gpus: Sequence[Gpu]) -> list[Reading]:
        readings = []
        for gpu in gpus:
            try:
                readings.append(_read(self._devices[gpu.uuid]))
            except (KeyError, pynvml.NVMLError):
                readings.append(Reading(is_missing=True))
        return readings

    def occupancy(self, gpus: Sequence[Gpu]) -> list[Occupancy]:
        found = []
        for gpu in gpus:
            try:
                found.append(self._occupancy(self._devices[gpu.uuid]))
            except pynvml.NVMLError:
                found.append(Occupancy())
        return found

    def _occupancy(self, device: Device) -> Occupancy:
        processes = {}
        for query, is_graphics in (
            (pynvml.nvmlDeviceGetComputeRunningProcesses, False),
            (pynvml.nvmlDeviceGetGraphicsRunningProcesses, True),  # A browser is in both.
        ):
            for process in optional(query, device.handle) or ():
                memory_mib = (process.usedGpuMemory or 0) // 2**20
                processes[process.pid] = GpuProcess(process.pid, memory_mib, is_graphics)
        # The compute instances of one GPU instance share its memory.
        place = device.board_uuid, device.gpu_instance
        sharers = [d for d in self._devices.values() if (d.board_uuid, d.gpu_instance) == place]
        has_own_memory = device.gpu.memory_mib and len(sharers) == 1
        return Occupancy(
            list(processes.values()),
            _memory_used_mib(device.handle) if has_own_memory else None,
            bool(optional(pynvml.nvmlDeviceGetDisplayActive, device.board)),
        )

    def errors(self, gpus: Sequence[Gpu]) -> list[Fault]:
        return self._xids.errors([self._devices[gpu.uuid] for gpu in gpus])

    def environment(self, gpus: Sequence[Gpu]) -> dict[str, str]:
        return {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus)}

    def engine_arguments(self, gpus: Sequence[Gpu], engine: str) -> list[str]:
        if engine == "podman":
            return [word for gpu in gpus for word in ("--device", f"nvidia.com/gpu={gpu.uuid}")]
        uuids = ",".join(gpu.uuid for gpu in gpus)
        # CUDA's images set this to `all`, and NVIDIA's runtime would obey them.
        variable = ["--env", f"NVIDIA_VISIBLE_DEVICES={uuids or 'void'}"]
        # Docker reads the value as a line of CSV, so the quotes have to reach it.
        return ["--gpus", f'"device={uuids}"', *variable] if gpus else variable


def _is_named(device: Device, setting: str) -> bool:
    """By number, or by the start of a UUID. To name a board is to name all its slices."""
    return any(
        name == str(device.board_index)
        or device.gpu.uuid.startswith(name)
        or device.board_uuid.startswith(name)
        for name in map(str.strip, setting.split(","))
        if name
    )


def _link(first: object, second: object) -> str:
    status = optional(
        pynvml.nvmlDeviceGetP2PStatus, first, second, pynvml.NVML_P2P_CAPS_INDEX_NVLINK
    )
    if status == pynvml.NVML_P2P_STATUS_OK:
        return "NVLINK"
    return _PATHS.get(pynvml.nvmlDeviceGetTopologyCommonAncestor(first, second), "SYS")


def _read(device: Device) -> Reading:
    board, is_whole = device.board, device.gpu_instance is None
    rates = optional(pynvml.nvmlDeviceGetUtilizationRates, board) if is_whole else None
    milliwatts = optional(pynvml.nvmlDeviceGetPowerUsage, board)
    millijoules = optional(pynvml.nvmlDeviceGetTotalEnergyConsumption, board)
    slowdowns = _slowdowns(board)
    reading = Reading(
        utilisation_percent=None if rates is None else rates.gpu,
        memory_used_mib=_memory_used_mib(device.handle) if device.gpu.memory_mib else None,
        temperature_c=optional(pynvml.nvmlDeviceGetTemperature, board, pynvml.NVML_TEMPERATURE_GPU),
        power_watts=None if milliwatts is None else milliwatts * device.share / 1000,
        energy_joules=None if millijoules is None else millijoules * device.share / 1000,
        clock_mhz=optional(pynvml.nvmlDeviceGetClockInfo, board, pynvml.NVML_CLOCK_SM),
        max_clock_mhz=optional(pynvml.nvmlDeviceGetMaxClockInfo, board, pynvml.NVML_CLOCK_SM),
        is_hot=bool(slowdowns & _HEAT),
        is_power_capped=bool(slowdowns & _POWER),
        uncorrected_errors=_uncorrected_errors(board),
        links_up=_links_up(board) if is_whole else None,
        memory_busy_percent=None if rates is None else rates.memory,
    )
    # A dead GPU may answer everything with "unknown error" and never with "lost".
    return Reading(is_missing=True) if reading == Reading() else reading


def _memory_used_mib(handle: object) -> int | None:
    # The first version of the query counts what the driver reserves as used.
    for version in (pynvml.nvmlMemory_v2, None):
        if (found := optional(pynvml.nvmlDeviceGetMemoryInfo, handle, version)) is not None:
            return int(found.used) // 2**20
    return None


def _slowdowns(board: object) -> int:
    reasons = optional(pynvml.nvmlDeviceGetCurrentClocksEventReasons, board)
    if reasons is None:  # Older drivers know only the older name.
        reasons = optional(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, board)
    return int(reasons or 0)


def _uncorrected_errors(board: object) -> int:
    count = optional(
        pynvml.nvmlDeviceGetTotalEccErrors,
        board,
        pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
        pynvml.NVML_VOLATILE_ECC,
    )
    *_, has_failed_remap = optional(pynvml.nvmlDeviceGetRemappedRows, board) or [False]
    return int(count or 0) + bool(has_failed_remap)


def _links_up(board: object) -> int | None:
    states = [
        optional(pynvml.nvmlDeviceGetNvLinkState, board, link)
        for link in range(pynvml.NVML_NVLINK_MAX_LINKS)
    ]
    has_links = any(state is not None for state in states)
    return states.count(pynvml.NVML_FEATURE_ENABLED) if has_links else None
