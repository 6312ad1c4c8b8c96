"""GPU errors, as NVML reports them. Only those that are the hardware's fault matter here."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import pynvml
import structlog

from gardu.messages import Message
from gardu_agent.hardware.nvml import Device, optional
from gardu_agent.hardware.vendor import Fault

log = structlog.get_logger()

# From NVIDIA's Xid catalogue. Left out: an application's own faults, and harmless notices.
HARDWARE_XIDS = {
    **dict.fromkeys((48, 94, 95, 140), Message("agent.xid_memory")),
    **dict.fromkeys((61, 62, 119, 120), Message("agent.xid_firmware")),
    64: Message("agent.xid_bad_row"),
    74: Message("agent.xid_nvlink"),
    79: Message("agent.xid_pcie"),
    143: Message("agent.xid_initialisation"),
}
_OFF_THE_BUS = 79
_CONTAINED = 94  # The only one that stays within a slice; the others need the board reset.
_NO_INSTANCE = 0xFFFFFFFF
_MOST_EVENTS_A_CALL = 1000  # A job that faults in a loop must not hold up the agent.


class XidEvents:
    def __init__(self) -> None:
        self._events: Any = None
        self._watched_boards: set[int | None] = set()
        self._lost_uuids: set[str] = set()

    def errors(self, devices: Sequence[Device]) -> list[Fault]:
        for device in devices:
            self._watch(device)
        return [_fault(index, xid) for index, xid in dict.fromkeys(self._pending(devices))]

    def _watch(self, device: Device) -> None:
        if _address(device.board) in self._watched_boards:
            return
        self._watched_boards.add(_address(device.board))
        try:
            self._events = self._events or pynvml.nvmlEventSetCreate()
            pynvml.nvmlDeviceRegisterEvents(
                device.board, pynvml.nvmlEventTypeXidCriticalError, self._events
            )
        except pynvml.NVMLError as error:
            log.warning("a GPU's errors cannot be watched", gpu=device.board_uuid, error=str(error))

    def _pending(self, devices: Sequence[Device]) -> Iterator[tuple[int | None, int]]:
        for _ in range(_MOST_EVENTS_A_CALL if self._events else 0):
            try:
                event = pynvml.nvmlEventSetWait_v2(self._events, 0)
            except pynvml.NVMLError_GpuIsLost:
                yield from ((index, _OFF_THE_BUS) for index in self._newly_lost(devices))
                return
            except pynvml.NVMLError:
                return
            if event.eventData in HARDWARE_XIDS:
                yield from ((index, event.eventData) for index in self._affected(devices, event))

    def _affected(self, devices: Sequence[Device], event: Any) -> Sequence[int | None]:
        board = _address(event.device)
        if board not in self._watched_boards:
            return [None]
        is_contained = event.eventData == _CONTAINED and event.gpuInstanceId != _NO_INSTANCE
        return [
            index
            for index, device in enumerate(devices)
            if _address(device.board) == board
            and (not is_contained or device.gpu_instance in (None, event.gpuInstanceId))
        ]

    def _newly_lost(self, devices: Sequence[Device]) -> Sequence[int | None]:
        """The wait fails again and again once a GPU is lost, and never says which."""
        lost: dict[str, int | None] = {
            device.gpu.uuid: index for index, device in enumerate(devices) if _is_lost(device)
        } or {"unknown": None}
        indexes = [index for uuid, index in lost.items() if uuid not in self._lost_uuids]
        self._lost_uuids.update(lost)
        return indexes


def _fault(device: int | None, xid: int) -> Fault:
    what = HARDWARE_XIDS[xid]
    if device is None:
        return Fault(Message("agent.some_gpu_had_xid", what=what, xid=xid))
    return Fault(Message("agent.gpu_had_xid", device=device, what=what, xid=xid), device)


def _is_lost(device: Device) -> bool:
    try:
        optional(pynvml.nvmlDeviceGetPowerUsage, device.board)
    except pynvml.NVMLError:
        return True
    return False


def _address(handle: Any) -> int | None:
    # A GPU that has fallen off the bus no longer answers to a query of its UUID.
    return ctypes.cast(handle, ctypes.c_void_p).value
