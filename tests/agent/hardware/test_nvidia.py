import csv
import json

import pynvml
import pytest

from gardu import GarduError
from gardu.protocol.agent import Wiring
from gardu_agent.hardware import xid
from gardu_agent.hardware.discovery import type_name, wiring_of
from gardu_agent.hardware.nvidia import Nvidia
from gardu_agent.hardware.vendor import Gpu, Reading
from tests.support.nvml import Board, Nvml, Slice, recorded_board, recorded_matrix

SHARED_FILES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    minors = tmp_path / "driver/nvidia-caps/mig-minors"
    minors.parent.mkdir(parents=True)
    minors.write_text(
        "config 1\ngpu0/gi3/access 30\ngpu1/gi3/access 165\ngpu1/gi3/ci0/access 166\n"
        "gpu1/gi3/ci1/access 167\ngpu1/gi4/access 174\n"
    )

    def make(*boards, matrix=None):
        nvml, vendor = Nvml(list(boards), matrix).install(monkeypatch), Nvidia(tmp_path)
        return nvml, vendor, vendor.gpus()

    return make


def failing(code):
    def fail(*_):
        raise pynvml.NVMLError(code)

    return fail


@pytest.mark.parametrize(
    ("file", "name", "memory_mib", "limit_watts", "watts"),
    [
        ("query_a10g.xml", "a10g", 23_028, 300, 25.58),
        ("query_rtx_3090_v12.xml", "rtx-3090", 24_576, 200, 27.23),
        ("query_rtx_4000_sff_ada_v13.xml", "rtx-4000-sff-ada", 20_475, 70, 8.81),
        ("query_tesla_t4.xml", "t4", 15_360, 70, 26.78),
    ],
)
def test_a_recorded_gpu(machine, shared_data, file, name, memory_mib, limit_watts, watts):
    _, vendor, [gpu] = machine(recorded_board(shared_data / "fixtures" / file))
    assert (type_name(gpu), gpu.memory_mib) == (name, memory_mib)
    assert (gpu.power_limit_watts, vendor.read([gpu])[0].power_watts) == (limit_watts, watts)
    assert gpu.device_files == (*SHARED_FILES, "/dev/nvidia0")


def test_the_slices_of_a_recorded_a100_are_offered_and_not_the_whole(machine, shared_data):
    _, vendor, gpus = machine(recorded_board(shared_data / "fixtures/query_a100_sxm4_v12.xml"))
    assert [(type_name(gpu), gpu.memory_mib, gpu.power_limit_watts) for gpu in gpus] == [
        ("a100-80gb-mig-1g.20gb", 19_968, 125)
    ] * 4
    caps = "/dev/nvidia-caps/nvidia-cap165", "/dev/nvidia-caps/nvidia-cap166"
    assert gpus[0].device_files == (*SHARED_FILES, "/dev/nvidia1", *caps)
    assert vendor.links(gpus) is None
    assert vendor.read(gpus)[0] == Reading(None, 12, 27, 67.03 / 4, None, 1275, 1410)


def test_slices_divide_their_boards_power_and_share_its_troubles(machine):
    slices = [Slice("1g.10gb", 1, 14), Slice("3g.40gb", 2, 42)]
    board = Board(slices=slices, power_watts=400, energy_joules=80, slowdowns=0x40, ecc_errors=2)
    _, vendor, gpus = machine(board)
    assert [
        (r.utilisation_percent, r.power_watts, r.energy_joules, r.is_hot, r.uncorrected_errors)
        for r in vendor.read(gpus)
    ] == [(None, 100, 20, True, 2), (None, 300, 60, True, 2)]


def test_mig_with_no_slices_is_not_taken_for_a_machine_without_gpus(machine):
    with pytest.raises(GarduError, match="no slice has been made"):
        machine(Board(slices=[]))


@pytest.mark.parametrize("memory_mib", [None, 0])
def test_a_dgx_spark_has_no_memory_of_its_own(machine, memory_mib):
    spark = Board("NVIDIA GB10", memory_mib, power_limit_watts=None, ecc_errors=None)
    _, vendor, [gpu] = machine(spark)
    [reading] = vendor.read([gpu])
    assert (type_name(gpu), gpu.memory_mib, gpu.power_limit_watts) == ("gb10", None, None)
    assert (reading.memory_used_mib, reading.power_watts, reading.is_missing) == (None, 70, False)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("", ""),
        ("-1", ""),
        ("1, GPU-aa", "GPU-aaa GPU-bbb"),
        ("2", "MIG-ddd MIG-eee"),
        ("GPU-ccc", "MIG-ddd MIG-eee"),
        ("MIG-eee,0", "GPU-aaa MIG-eee"),
    ],
)
def test_cuda_visible_devices(machine, monkeypatch, setting, expected):
    sliced = Board(uuid="GPU-ccc", slices=[Slice(uuid="MIG-ddd"), Slice(uuid="MIG-eee")])
    _, vendor, _ = machine(Board(uuid="GPU-aaa"), Board(uuid="GPU-bbb"), sliced)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [gpu.uuid for gpu in vendor.gpus()] == expected.split()


def test_no_driver_is_no_gpu_but_a_broken_one_is_an_error(machine, monkeypatch):
    with pytest.raises(GarduError, match="a GPU cannot be read: GPU is lost; check nvidia-smi"):
        machine(Board(is_lost=True))
    monkeypatch.setattr(pynvml, "nvmlInit", failing(pynvml.NVML_ERROR_DRIVER_NOT_LOADED))
    assert Nvidia().gpus() == []
    monkeypatch.setattr(pynvml, "nvmlInit", failing(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    with pytest.raises(GarduError, match=r"not working.*mismatch"):
        Nvidia().gpus()


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("topo_nvlink_8xa100.txt", ([0] * 8, list(range(8)), [0] * 8)),
        ("topo_nvlink_8xh100.txt", ([0] * 8, list(range(8)), [0] * 8)),
        ("topo_pcie_4gpu_4nic.txt", ([0, 1, 2, 3], [0, 1, 2, 3], [0, 0, 2, 2])),
        ("topo_pcie_2gpu_2nic.txt", ([0, 1], [0, 1], [0, 0])),
    ],
)
def test_the_links_of_a_recorded_machine(machine, shared_data, file, expected):
    matrix = recorded_matrix(shared_data / "fixtures" / file)
    _, vendor, gpus = machine(*(Board() for _ in matrix), matrix=matrix)
    links = vendor.links(gpus)
    assert links == [["NVLINK" if "NV" in link else link for link in row] for row in matrix]
    assert wiring_of(links) == Wiring(nvlink=expected[0], pcie_switch=expected[1], numa=expected[2])


def test_links_that_the_driver_does_not_report(machine):
    _, vendor, gpus = machine(Board(), Board())
    assert (vendor.links(gpus), vendor.links(gpus[:1])) == (None, [["X"]])


def test_a_reading_shows_each_kind_of_trouble(machine):
    nvml, vendor, gpus = machine(*(Board(nvlinks=[True] * 18) for _ in range(4)), Board())
    assert vendor.read(gpus)[0] == Reading(0, 0, 30, 70, 0, 1980, 1980, links_up=18)
    nvml.boards[0].nvlinks[3] = False
    nvml.boards[1].ecc_errors, nvml.boards[1].has_failed_remap = 2, True
    nvml.boards[2].slowdowns = pynvml.nvmlClocksEventReasonSwPowerCap
    nvml.boards[3].is_lost = True
    assert [
        (r.links_up, r.uncorrected_errors, r.is_power_capped, r.is_hot, r.is_missing)
        for r in vendor.read(gpus)
    ] == [
        (17, 0, False, False, False),
        (18, 3, False, False, False),
        (18, 0, True, False, False),
        (None, 0, False, False, True),
        (None, 0, False, False, False),
    ]


def test_a_gpu_that_answers_nothing_is_missing(machine):
    nvml, vendor, gpus = machine(Board())
    nvml.boards[0] = Board("", *[None] * 13)
    assert vendor.read(gpus) == [Reading(is_missing=True)]


def test_an_older_driver_still_reports_slowdowns(machine, monkeypatch):
    _, vendor, gpus = machine(Board(slowdowns=pynvml.nvmlClocksEventReasonSwThermalSlowdown))
    absent = failing(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", absent)
    assert vendor.read(gpus)[0].is_hot


def test_only_the_catalogues_hardware_xids_are_errors(machine, shared_data):
    codes = json.loads((shared_data / "hardware/xid.json").read_text())["codes"]
    nvml, vendor, gpus = machine(Board(), Board())
    assert vendor.errors(gpus) == []
    fatal = set()
    for code in codes:
        nvml.xid(1, code["xid"])
        if code["fault"] in ("hardware", "firmware") and code["action"] != "monitor":
            fatal.add(code["xid"])
        assert [error.device for error in vendor.errors(gpus)] == [1] * (code["xid"] in fatal)
    assert set(xid.HARDWARE_XIDS) == fatal


def test_a_contained_error_strikes_one_slice_and_any_other_all_on_the_board(machine):
    nvml, vendor, gpus = machine(Board(), Board(slices=[Slice(instance=3), Slice(instance=4)]))
    vendor.errors(gpus)
    struck = []
    for event in [(94, 4), (94,), (95, 4)]:
        nvml.xid(1, *event)
        struck.append([error.device for error in vendor.errors(gpus)])
    assert struck == [[2], [1, 2], [1, 2]]


def test_a_lost_gpu_is_named_once(machine):
    nvml, vendor, gpus = machine(Board(), Board())
    vendor.errors(gpus)
    nvml.boards[1].is_lost = True
    found = [vendor.errors(gpus), vendor.errors(gpus)]
    assert [[(fault.device, str(fault.what)) for fault in errors] for errors in found] == [
        [(1, "GPU 1 had no answer on PCIe (Xid 79)")],
        [],
    ]


def test_a_gpu_that_cannot_be_watched_has_no_errors(machine, monkeypatch):
    _, vendor, gpus = machine(Board())
    unsupported = failing(pynvml.NVML_ERROR_NOT_SUPPORTED)
    monkeypatch.setattr(pynvml, "nvmlDeviceRegisterEvents", unsupported)
    assert vendor.errors(gpus) == []


def test_a_process_or_a_container_is_pointed_at_its_gpus_alone():
    vendor, gpus = Nvidia(), [Gpu("GPU-a", "", 1), Gpu("MIG-b", "", 1)]
    assert vendor.environment(gpus) == {"CUDA_VISIBLE_DEVICES": "GPU-a,MIG-b"}
    flag, value, *rest = vendor.engine_arguments(gpus, "docker")
    assert (flag, *csv.reader([value])) == ("--gpus", ["device=GPU-a,MIG-b"])
    assert rest == ["--env", "NVIDIA_VISIBLE_DEVICES=GPU-a,MIG-b"]
    assert vendor.engine_arguments([], "docker") == ["--env", "NVIDIA_VISIBLE_DEVICES=void"]
    assert vendor.engine_arguments(gpus[:1], "podman") == ["--device", "nvidia.com/gpu=GPU-a"]
