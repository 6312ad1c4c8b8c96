"""A stand-in for pynvml's functions. A test breaks a GPU by changing a field of its `Board`.

nvml = Nvml([Board(), Board()]).install(monkeypatch)
nvml.xid(1, 79)
nvml.boards[0].ecc_errors = 1  # Or `is_lost = True`, or `nvlinks[3] = False`.
"""

import ctypes
import re
from dataclasses import dataclass, field
from types import SimpleNamespace
from uuid import uuid4
from xml.etree import ElementTree

import pynvml

PATHS = {"PIX": 10, "PXB": 20, "PHB": 30, "NODE": 40, "SYS": 50}
NO_INSTANCE = 0xFFFFFFFF


@dataclass
class Slice:
    profile: str = "1g.10gb"
    instance: int = 1
    multiprocessors: int = 14
    memory_mib: int = 9_984
    used_mib: int = 0
    processes: list = field(default_factory=list)
    uuid: str = field(default_factory=lambda: f"MIG-{uuid4()}")


@dataclass
class Board:
    """None is what the GPU answers with "not supported"."""

    name: str = "NVIDIA H100 80GB HBM3"
    memory_mib: int | None = 81_559
    used_mib: int | None = 0
    minor: int | None = 0
    utilisation_percent: int | None = 0
    temperature_c: int | None = 30
    power_watts: float | None = 70
    power_limit_watts: float | None = 700
    energy_joules: float | None = 0
    clock_mhz: int | None = 1_980
    max_clock_mhz: int | None = 1_980
    slowdowns: int | None = 0
    ecc_errors: int | None = 0
    has_failed_remap: bool | None = False
    nvlinks: list[bool] = field(default_factory=list)
    slices: list[Slice] | None = None  # A list turns MIG on.
    is_lost: bool = False
    memory_busy_percent: int | None = None
    processes: list = field(default_factory=list)  # Each is a pid, its MiB, and C, G or C+G.
    has_display: bool = False
    uuid: str = field(default_factory=lambda: f"GPU-{uuid4()}")


def recorded_board(file):
    """From `nvidia-smi -q -x`, which has no energy counter, and no profile or UUID of a slice."""
    gpu = ElementTree.parse(file).find("gpu")

    def number(*paths, within=gpu):
        texts = (within.findtext(path, "") for path in paths)
        return next((float(t.split()[0]) for t in texts if t[:1].isdigit()), None)

    def memory(within):
        return [int(number(f"fb_memory_usage/{n}", within=within)) for n in ("total", "used")]

    def recorded_slice(mig):
        total_mib, used_mib = memory(mig)
        size = int(mig.findtext(".//multiprocessor_count"))
        profile = f"{size // 14}g.{-(-total_mib // 1024)}gb"  # As on an A100.
        return Slice(profile, int(mig.findtext("gpu_instance_id")), size, total_mib, used_mib)

    def recorded_process(info):
        used_mib = int(number("used_memory", within=info))
        return int(info.findtext("pid")), used_mib, info.findtext("type")

    return Board(
        gpu.findtext("product_name"),
        *memory(gpu),
        minor=int(gpu.findtext("minor_number")),
        utilisation_percent=number("utilization/gpu_util"),
        temperature_c=number("temperature/gpu_temp"),
        power_watts=number(".//power_draw", ".//average_power_draw"),
        power_limit_watts=number(".//enforced_power_limit", ".//current_power_limit"),
        energy_joules=None,
        clock_mhz=number("clocks/sm_clock"),
        max_clock_mhz=number("max_clocks/sm_clock"),
        ecc_errors=number("ecc_errors/volatile/dram_uncorrectable"),
        slices=[recorded_slice(mig) for mig in gpu.iter("mig_device")] or None,
        processes=[recorded_process(info) for info in gpu.iter("process_info")],
        has_display=gpu.findtext("display_active") == "Enabled",
        uuid=gpu.findtext("uuid"),
    )


def recorded_matrix(file):
    """The GPUs' part of `nvidia-smi topo -m`."""
    rows = [line.split()[1:] for line in file.read_text().splitlines() if re.match(r"GPU\d", line)]
    return [row[: len(rows)] for row in rows]


def answer(value, scale=1):
    if value is None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return round(value * scale)


class Nvml:
    def __init__(self, boards, matrix=None):
        self.boards, self.matrix = boards, matrix
        self._watched, self._events = set(), []

    def install(self, monkeypatch):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for name, function in self._functions().items():
            monkeypatch.setattr(pynvml, f"nvml{name}", function)
        return self

    def xid(self, index, code, instance=NO_INSTANCE):
        """As with the real thing, it is lost unless the GPU is being watched already."""
        if index in self._watched:
            self._events.append(
                SimpleNamespace(device=_handle(index), eventData=code, gpuInstanceId=instance)
            )

    def _board(self, handle):
        if (board := self.boards[_index(handle)]).is_lost:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return board

    def _part(self, handle):
        board, number = self._board(handle), handle.value % 100
        return board.slices[number - 1] if number else board

    def _name(self, handle):
        board, part = self._board(handle), self._part(handle)
        return board.name if part is board else f"{board.name} MIG {part.profile}"

    def _slice(self, handle, number):
        if number >= len(self._board(handle).slices):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return ctypes.c_void_p(handle.value + number + 1)

    def _link(self, a, b):
        if not self.matrix:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return self.matrix[_index(a)][_index(b)]

    def _wait(self, events, timeout_ms):
        if self._events:
            return self._events.pop(0)
        is_lost = any(self.boards[index].is_lost for index in self._watched)
        raise pynvml.NVMLError_GpuIsLost() if is_lost else pynvml.NVMLError_Timeout()

    def _functions(self):
        board, part = self._board, self._part

        def of_board(name, scale=1):
            return lambda h, *_: answer(getattr(board(h), name), scale)

        def processes(letter):
            return lambda h: [
                SimpleNamespace(pid=pid, usedGpuMemory=mib and mib * 2**20)
                for pid, mib, kind in part(h).processes
                if letter in kind
            ]

        return {
            "DeviceGetComputeRunningProcesses": processes("C"),
            "DeviceGetGraphicsRunningProcesses": processes("G"),
            "DeviceGetDisplayActive": of_board("has_display"),
            "Init": lambda: None,
            "SystemGetDriverVersion": lambda: "580.95.05",
            "SystemGetCudaDriverVersion": lambda: 13_000,
            "EventSetCreate": object,
            "EventSetWait_v2": self._wait,
            "DeviceRegisterEvents": lambda h, *_: self._watched.add(_index(h)),
            "DeviceGetCount": lambda: len(self.boards),
            "DeviceGetHandleByIndex": _handle,
            "DeviceGetUUID": lambda h: part(h).uuid,
            "DeviceGetName": self._name,
            "DeviceGetMinorNumber": of_board("minor"),
            "DeviceGetMemoryInfo": lambda h, *_: SimpleNamespace(
                total=answer(part(h).memory_mib, 2**20), used=answer(part(h).used_mib, 2**20)
            ),
            "DeviceGetUtilizationRates": lambda h: SimpleNamespace(
                gpu=answer(board(h).utilisation_percent), memory=board(h).memory_busy_percent
            ),
            "DeviceGetTemperature": of_board("temperature_c"),
            "DeviceGetPowerUsage": of_board("power_watts", 1000),
            "DeviceGetEnforcedPowerLimit": of_board("power_limit_watts", 1000),
            "DeviceGetTotalEnergyConsumption": of_board("energy_joules", 1000),
            "DeviceGetClockInfo": of_board("clock_mhz"),
            "DeviceGetMaxClockInfo": of_board("max_clock_mhz"),
            "DeviceGetCurrentClocksEventReasons": of_board("slowdowns"),
            "DeviceGetCurrentClocksThrottleReasons": of_board("slowdowns"),
            "DeviceGetTotalEccErrors": of_board("ecc_errors"),
            "DeviceGetRemappedRows": lambda h: (0, 0, 0, answer(board(h).has_failed_remap)),
            "DeviceGetNvLinkState": lambda h, n: answer(dict(enumerate(board(h).nvlinks)).get(n)),
            "DeviceGetP2PStatus": lambda a, b, _: 0 if "NV" in self._link(a, b) else 5,
            "DeviceGetTopologyCommonAncestor": lambda a, b: PATHS.get(self._link(a, b), 50),
            "DeviceGetMigMode": lambda h: [int(board(h).slices is not None)] * 2,
            "DeviceGetMaxMigDeviceCount": lambda h: 7,
            "DeviceGetMigDeviceHandleByIndex": self._slice,
            "DeviceGetGpuInstanceId": lambda h: part(h).instance,
            "DeviceGetComputeInstanceId": lambda h: 0,
            "DeviceGetAttributes": lambda h: SimpleNamespace(
                multiprocessorCount=part(h).multiprocessors
            ),
        }


def _handle(index):
    """100 is the first board, and 101 its first slice."""
    return ctypes.c_void_p((index + 1) * 100)


def _index(handle):
    return handle.value // 100 - 1
