"""AMD's GPUs, through the `amd-smi` program."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import structlog

from gardu.errors import GarduError
from gardu_agent.hardware import amd_smi, kfd
from gardu_agent.hardware.amd_smi import Row, field, number, whole
from gardu_agent.hardware.child import ChildFailed
from gardu_agent.hardware.vendor import Gpu, GpuProcess, Occupancy, Reading, Vendor

log = structlog.get_logger()

_FAILURES_BEFORE_MISSING = 3  # One slow answer is no reason to end every job on the node.
_HEAT_LIMITS = ("prochot", "socket_thermal", "vr_thermal", "hbm_thermal")


class Amd(Vendor):
    """It has nothing like an Xid that is quick to ask for, so its faults show only in `read`."""

    api = "hip"
    poll_seconds = 15.0  # Each reading starts amd-smi, a Python program, three times.

    def __init__(self, sys_root: Path = Path("/sys")) -> None:
        self._sys_root = sys_root
        self._slot_by_uuid: dict[str, str] = {}
        self._static_by_slot: dict[str, Row] = {}
        self._failures_in_a_row = 0

    def gpus(self) -> list[Gpu]:
        nodes = kfd.nodes(self._sys_root)
        allowed = kfd.visible(nodes)
        # The driver alone does not make a ROCm machine: any Ryzen with graphics has it.
        if not (allowed and amd_smi.program()):
            return []
        try:
            self._static_by_slot |= _by_slot(amd_smi.rows("list"), amd_smi.rows("static"))
        except ChildFailed as error:
            raise GarduError(
                f"the AMD driver is not working: {error}; check `amd-smi list`, and that this "
                "user is in the groups render and video"
            ) from None
        found = []
        for node in allowed:
            if sum(other.pci_slot == node.pci_slot for other in nodes) > 1:
                raise GarduError(
                    f"the GPU at {node.pci_slot} is partitioned, and only whole AMD GPUs can be "
                    "offered; set its compute partition to SPX with `amd-smi set`"
                )
            if node.uuid:
                found.append(self._describe(node, node.uuid))
            else:
                # Its number would mean another GPU in a sandbox that hides some of them.
                log.warning("an AMD GPU with no unique id is not offered", pci=node.pci_slot)
        return found

    def driver_version(self) -> str:
        versions = (field(row, "driver", "version") for row in self._static_by_slot.values())
        return str(next(filter(None, versions), "unknown"))

    def links(self, gpus: Sequence[Gpu]) -> list[list[str]] | None:
        slots = [self._slot_by_uuid[gpu.uuid] for gpu in gpus]
        try:
            rows = {_slot(row): row for row in amd_smi.rows("topology").values()}
            return [[self._link(a, b, rows[a]["links"]) for b in slots] for a in slots]
        except (ChildFailed, KeyError):
            return None

    def read(self, gpus: Sequence[Gpu]) -> list[Reading]:
        try:
            listed = amd_smi.rows("list")  # Afresh, since the numbers move up when a GPU goes.
            metrics = _by_slot(listed, amd_smi.rows("metric"))
        except ChildFailed as error:
            log.warning("the GPUs cannot be read", error=str(error))
            self._failures_in_a_row += 1
            is_missing = self._failures_in_a_row >= _FAILURES_BEFORE_MISSING
            return [Reading(is_missing=is_missing)] * len(gpus)
        self._failures_in_a_row = 0
        links = {}
        with suppress(ChildFailed):  # It came with ROCm 6.4.
            links = _by_slot(listed, amd_smi.rows("xgmi", "--link-status"))
        slots = [self._slot_by_uuid.get(gpu.uuid, "") for gpu in gpus]
        return [_reading(metrics.get(slot), links.get(slot)) for slot in slots]

    def occupancy(self, gpus: Sequence[Gpu]) -> list[Occupancy]:
        try:
            listed = amd_smi.rows("list")
            processes = _by_slot(listed, amd_smi.rows("process"))
            metrics = _by_slot(listed, amd_smi.rows("metric", "--mem-usage"))
        except ChildFailed as error:
            log.warning("the GPUs' processes cannot be read", error=str(error))
            return [Occupancy()] * len(gpus)
        found = []
        for gpu in gpus:
            slot = self._slot_by_uuid[gpu.uuid]
            used_mib = whole(metrics.get(slot), "mem_usage", "used_vram")
            own_mib = used_mib if gpu.memory_mib else None
            found.append(Occupancy(_processes(processes.get(slot)), own_mib, self._displays(slot)))
        return found

    def _displays(self, slot: str) -> bool:
        connectors = self._sys_root.glob(f"bus/pci/devices/{slot}.*/drm/card*/card*-*/enabled")
        return any(file.read_text().strip() == "enabled" for file in connectors)

    def environment(self, gpus: Sequence[Gpu]) -> dict[str, str]:
        # UUIDs mean the same in a sandbox as on the host. HIP then counts within them.
        return {
            "ROCR_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus),
            "HIP_VISIBLE_DEVICES": ",".join(map(str, range(len(gpus)))),
        }

    def engine_arguments(self, gpus: Sequence[Gpu], engine: str) -> list[str]:
        files = dict.fromkeys(file for gpu in gpus for file in gpu.device_files)
        return [word for file in files for word in ("--device", file)]

    def _describe(self, node: kfd.Node, uuid: str) -> Gpu:
        row = self._static_by_slot.get(node.pci_slot)
        if not (model := field(row, "asic", "market_name")):
            raise GarduError(f"the GPU at {node.pci_slot} cannot be read; check `amd-smi static`")
        self._slot_by_uuid[uuid] = node.pci_slot
        is_unified = "MI300A" in model.upper()  # What it calls VRAM is the host's memory too.
        return Gpu(
            uuid=uuid,
            model=model,
            memory_mib=None if is_unified else whole(row, "vram", "size"),
            power_limit_watts=whole(row, "limit", "ppt0", "socket_power_limit")  # Later ROCm 7.
            or whole(row, "limit", "socket_power"),
            device_files=("/dev/kfd", node.render_file),
        )

    def _link(self, source: str, target: str, links: list[Row]) -> str:
        if source == target:
            return "X"
        if any(_slot(link) == target and link.get("link_type") == "XGMI" for link in links):
            return "NVLINK"
        # amd-smi does not say which PCIe bridges lie between two GPUs.
        sockets = {field(self._static_by_slot[slot], "numa", "node") for slot in (source, target)}
        return "NODE" if len(sockets) == 1 else "SYS"


def _slot(row: Row) -> str:
    return str(row.get("bdf")).lower().partition(".")[0]


def _by_slot(listed: dict[int, Row], rows: dict[int, Row]) -> dict[str, Row]:
    return {_slot(listed[index]): row for index, row in rows.items() if index in listed}


def _processes(row: Row | None) -> list[GpuProcess]:
    """Those with memory on it: a process may be listed under GPUs that it does not use."""
    found = []
    for entry in field(row, "process_list") or ():
        pid = whole(entry, "process_info", "pid")  # With no process, this holds a sentence.
        size_bytes = whole(entry, "process_info", "memory_usage", "vram_mem")
        if pid and size_bytes:
            found.append(GpuProcess(pid, size_bytes // 2**20))
    return found


def _reading(metrics: Row | None, links: Row | None) -> Reading:
    def is_limited_by(limit: str) -> bool:
        return field(metrics, "throttle", f"{limit}_violation_status") in ("ACTIVE", True)

    reading = Reading(
        utilisation_percent=number(metrics, "usage", "gfx_activity"),
        memory_used_mib=whole(metrics, "mem_usage", "used_vram"),
        temperature_c=number(metrics, "temperature", "hotspot")
        or number(metrics, "temperature", "edge"),
        power_watts=number(metrics, "power", "socket_power"),
        energy_joules=number(metrics, "energy", "total_energy_consumption"),
        clock_mhz=whole(metrics, "clock", "gfx_0", "clk"),
        max_clock_mhz=whole(metrics, "clock", "gfx_0", "max_clk"),
        is_hot=any(map(is_limited_by, _HEAT_LIMITS)),
        is_power_capped=is_limited_by("ppt"),
        uncorrected_errors=whole(metrics, "ecc", "total_uncorrectable_count") or 0,
        links_up=_links_up(field(links, "link_status")),
        memory_busy_percent=number(metrics, "usage", "umc_activity"),
    )
    return Reading(is_missing=True) if metrics is None or reading == Reading() else reading


def _links_up(statuses: object) -> int | None:
    """U is up, D down and X disabled. Two links to the same peer are written `U/U`."""
    states = "/".join(map(str, statuses)).split("/") if isinstance(statuses, list) else []
    return states.count("U") if {"U", "D"} & set(states) else None
