"""GPU errors, as NVML reports them. Only those that are the hardware's fault matter here."""

import ctypes
from collections.abc import Iterator, Sequence

import pynvml

from gardu.protocol import Failure

# From NVIDIA's Xid catalogue. Left out: an application's own faults, and harmless notices.
HARDWARE_XIDS = {
    **dict.fromkeys((48, 94, 95, 140), "an uncorrectable memory error"),
    **dict.fromkeys((61, 62, 119, 120), "a firmware failure"),
    64: "a bad memory row that cannot be remapped",
    74: "a failed NVLink connection",
    79: "no answer on PCIe",
    143: "a failure to initialise",
}


def failure_for(xid: int) -> Failure | None:
    if xid not in HARDWARE_XIDS:
        return None
    message = f"a GPU had a hardware error: {HARDWARE_XIDS[xid]} (Xid {xid})."
    return Failure(code="gpu_error", message=message, platform_fault=True)


class XidEvents:
    def __init__(self, uuids: Sequence[str]) -> None:
        pynvml.nvmlInit()
        self._events = pynvml.nvmlEventSetCreate()
        self._device_by_address: dict[int | None, int] = {}
        for device, uuid in enumerate(uuids):
            handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            pynvml.nvmlDeviceRegisterEvents(
                handle, pynvml.nvmlEventTypeXidCriticalError, self._events
            )
            self._device_by_address[_address(handle)] = device

    def pending(self) -> Iterator[tuple[int | None, int]]:
        """Each new event's device, or None if it cannot be told, and its Xid."""
        while True:
            try:
                event = pynvml.nvmlEventSetWait_v2(self._events, 0)
            except pynvml.NVMLError_GpuIsLost:
                yield None, 79
                return
            except pynvml.NVMLError:
                return
            yield self._device_by_address.get(_address(event.device)), event.eventData


def _address(handle: "ctypes._Pointer[ctypes.Structure]") -> int | None:
    # A GPU that has fallen off the bus no longer answers to a query of its UUID.
    return ctypes.cast(handle, ctypes.c_void_p).value
