import json
import os

import pytest

from gardu import GarduError
from gardu_agent.hardware import amd_smi
from gardu_agent.hardware.amd import Amd
from gardu_agent.hardware.vendor import Gpu, GpuProcess, Occupancy, Reading
from gardu_agent.runtimes.base import device_groups

BUSES = (0x0C, 0x22, 0x9F, 0xAF)
UUIDS = [f"GPU-00000000000abc{bus:02x}" for bus in BUSES]


def quantity(value, unit):
    return {"value": value, "unit": unit}


class Machine:
    """Four MI300X, of which the first two share xGMI. amd-smi numbers them in reverse."""

    def __init__(self, root, rocm):
        self.root, self.rocm, self.buses = root, rocm, list(reversed(BUSES))
        self.script('exec cat "${0%/*}/$1.json"')
        self.kfd_node(0, simd_count=0)
        for index, bus in enumerate(BUSES):  # From 8, so that they do not sort as text.
            self.kfd_node(8 + index, bus, 0xABC00 + bus, 128 + 8 * index)
        self.write("list", lambda bus: {"bdf": f"0000:{bus:02x}:00.0"})
        self.write("static", self.static)
        self.write("metric", self.metric)
        self.write("topology", self.topology)

    def script(self, body):
        (self.root / "amd-smi").write_text(f"#!/bin/sh\n{body}\n")
        (self.root / "amd-smi").chmod(0o755)

    def kfd_node(self, number, bus=0, unique_id=0, render_minor=0, simd_count=1216):
        folder = self.root / f"class/kfd/kfd/topology/nodes/{number}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "properties").write_text(
            f"simd_count {simd_count}\nlocation_id {bus << 8}\ndomain 0\n"
            f"drm_render_minor {render_minor}\nunique_id {unique_id}\n"
        )

    def write(self, command, row_for):
        rows = [{"gpu": index, **row_for(bus)} for index, bus in enumerate(self.buses)]
        key = {"static": "gpu_data", "metric": "gpu_data", "xgmi": "link_status"}.get(command)
        text = json.dumps({key: rows} if key and self.rocm == 7 else rows, indent=4)
        (self.root / f"{command}.json").write_text(f"[WARNING] not in the video group\n{text}\n")

    def static(self, bus):
        limit = quantity(750, "W")
        return {
            "asic": {"market_name": "AMD Instinct MI300X"},
            "driver": {"name": "amdgpu", "version": "6.12.12"},
            "limit": {6: {"socket_power": limit}, 7: {"ppt0": {"socket_power_limit": limit}}}[
                self.rocm
            ],
            "numa": {"node": bus // 0x80},
            "vram": {"size": quantity(196_592, "MB")},
        }

    def metric(self, bus):
        return {
            "usage": {"gfx_activity": quantity(97, "%")},
            "power": {"socket_power": quantity(500 + bus, "W"), "throttle_status": "N/A"},
            "clock": {"gfx_0": {"clk": quantity(1900, "MHz"), "max_clk": quantity(2100, "MHz")}},
            "temperature": {"edge": "N/A", "hotspot": quantity(71, "C")},
            "ecc": {"total_uncorrectable_count": 0},
            "energy": {"total_energy_consumption": quantity(1234.5, "J")},
            "mem_usage": {"used_vram": quantity(283, "MB")},
        }

    def topology(self, bus):
        def link(peer):
            kind = "SELF" if peer == bus else "XGMI" if max(peer, bus) < 0x80 else "PCIE"
            return {
                "gpu": self.buses.index(peer),
                "bdf": f"0000:{peer:02x}:00.0",
                "link_type": kind,
            }

        return {"bdf": f"0000:{bus:02x}:00.0", "links": [link(peer) for peer in self.buses]}


@pytest.fixture
def machine(request, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("ROCR_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)
    return Machine(tmp_path, getattr(request, "param", 7))


@pytest.fixture
def vendor(machine):
    return Amd(machine.root)


both_releases = pytest.mark.parametrize("machine", [6, 7], indirect=True)


@both_releases
def test_discovery_and_links(vendor):
    gpus = vendor.gpus()
    assert [gpu.uuid for gpu in gpus] == UUIDS
    files = "/dev/kfd", "/dev/dri/renderD136"
    assert gpus[1] == Gpu(UUIDS[1], "AMD Instinct MI300X", 196_592, None, 750, files)
    assert vendor.driver_version() == "6.12.12"
    assert [" ".join(row) for row in vendor.links(gpus)] == [
        "X NVLINK SYS SYS",
        "NVLINK X SYS SYS",
        "SYS SYS X NODE",
        "SYS SYS NODE X",
    ]


@both_releases
def test_a_reading_shows_each_kind_of_trouble(machine, vendor):
    gpus = vendor.gpus()
    assert vendor.read(gpus)[0] == Reading(97, 283, 71, 512, 1234.5, 1900, 2100)
    troubles = {
        0x0C: {"throttle": {"ppt_violation_status": "ACTIVE"}, "energy": "N/A"},
        0x22: {"throttle": {"hbm_thermal_violation_status": "ACTIVE"}},
        0x9F: {"throttle": {"ppt_violation_status": "NOT ACTIVE"}},
        0xAF: {"ecc": {"total_uncorrectable_count": 3}},
    }
    links = {0x0C: "X U U", 0x22: "X U D", 0x9F: "SELF U/U N/A", 0xAF: "N/A N/A N/A"}
    machine.write("metric", lambda bus: machine.metric(bus) | troubles[bus])
    machine.write("xgmi", lambda bus: {"link_status": links[bus].split()})
    assert [
        (r.is_power_capped, r.is_hot, r.uncorrected_errors, r.links_up) for r in vendor.read(gpus)
    ] == [(True, False, 0, 2), (False, True, 0, 1), (False, False, 0, 2), (False, False, 3, None)]


def test_a_process_occupies_only_the_gpu_that_it_has_memory_on(machine, vendor):
    def processes(bus):
        size = quantity(2**30 if bus == BUSES[0] else 0, "B")
        info = {"pid": 77, "memory_usage": {"vram_mem": size}}
        info = info if bus in BUSES[:2] else "No running processes detected"
        return {"process_list": [{"process_info": info}]}

    machine.write("process", processes)
    machine.write("metric", lambda bus: {"mem_usage": {"used_vram": quantity(283, "MB")}})
    connector = machine.root / "bus/pci/devices/0000:af:00.0/drm/card1/card1-DP-1"
    connector.mkdir(parents=True)
    (connector / "enabled").write_text("enabled\n")
    assert vendor.occupancy(vendor.gpus()) == [
        Occupancy([GpuProcess(77, 1024)], 283),
        Occupancy([], 283),
        Occupancy([], 283),
        Occupancy([], 283, has_display=True),
    ]


def test_a_gpu_that_goes_is_missing_though_the_others_take_its_number(machine, vendor):
    gpus = vendor.gpus()
    machine.buses.remove(0x9F)
    machine.write("list", lambda bus: {"bdf": f"0000:{bus:02x}:00.0"})
    machine.write("metric", machine.metric)
    machine.write("topology", machine.topology)
    found = [(r.power_watts, r.is_missing) for r in vendor.read(gpus)]
    assert found == [(512, False), (534, False), (None, True), (675, False)]
    assert vendor.links(gpus) is None


def test_the_gpus_are_missing_only_once_amd_smi_keeps_hanging(machine, vendor, monkeypatch):
    gpus = vendor.gpus()
    machine.script("exec sleep 60")
    monkeypatch.setattr(amd_smi, "_TIMEOUT_SECONDS", 0.05)
    assert [vendor.read(gpus)[0].is_missing for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize(
    ("script", "reason"),
    [("echo no access >&2; exit 255", "no access"), ("echo '{oops'", "lists no GPU")],
)
def test_a_broken_driver_is_an_error(machine, vendor, script, reason):
    machine.script(script)
    with pytest.raises(GarduError, match=f"{reason}; check `amd-smi list`"):
        vendor.gpus()


def test_without_the_driver_or_the_tool_there_are_no_gpus(machine, vendor, monkeypatch):
    assert Amd(machine.root / "absent").gpus() == []
    monkeypatch.setattr(amd_smi, "program", lambda: None)
    assert vendor.gpus() == []


def test_a_gpu_that_cannot_be_named_or_is_partitioned_is_not_offered(machine, vendor):
    machine.kfd_node(8, BUSES[0], 0, 128)
    assert [gpu.uuid for gpu in vendor.gpus()] == UUIDS[1:]
    machine.kfd_node(12, BUSES[1], 7, 137)
    with pytest.raises(GarduError, match="0000:22:00 is partitioned"):
        vendor.gpus()


@pytest.mark.parametrize(
    ("variables", "places"),
    [
        ({"ROCR": ""}, []),
        ({"HIP": "-1"}, []),
        ({"HIP": "1, 2"}, [1, 2]),
        ({"ROCR": f"0,{UUIDS[3].upper()}"}, [0, 3]),
        ({"ROCR": "3,1", "HIP": "0"}, [3]),
    ],
)
def test_visible_devices(vendor, monkeypatch, variables, places):
    for prefix, setting in variables.items():
        monkeypatch.setenv(f"{prefix}_VISIBLE_DEVICES", setting)
    assert [gpu.uuid for gpu in vendor.gpus()] == [UUIDS[place] for place in places]


def test_an_environment_means_the_same_gpus_where_the_others_are_hidden(
    machine, vendor, monkeypatch
):
    given = vendor.gpus()[2:]
    for name, value in vendor.environment(given).items():
        monkeypatch.setenv(name, value)
    assert vendor.gpus() == given
    for hidden in (8, 9):
        machine.kfd_node(hidden, simd_count=0)
    assert vendor.gpus() == given


def test_a_container_gets_the_device_files_and_their_group(vendor, tmp_path):
    devices = ["--device", "/dev/kfd"]
    devices += ["--device", "/dev/dri/renderD128", "--device", "/dev/dri/renderD136"]
    assert vendor.engine_arguments(vendor.gpus()[:2], "podman") == devices
    file = tmp_path / "renderD128"
    file.touch()
    os.chown(file, -1, group := os.getgid() or 44)
    assert device_groups([str(file), "/dev/null"]) == [group]
