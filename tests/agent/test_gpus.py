from xml.etree import ElementTree

import pytest

from gardu import GarduError
from gardu.protocol import Wiring
from gardu_agent import gpus, ports, wiring
from gardu_agent.gpus import Gpu
from gardu_worker.local_pool import divide

RECORDED = {
    "query_a100_sxm4_v12.xml": "a100-80gb",
    "query_a10g.xml": "a10g",
    "query_rtx_3090_v12.xml": "rtx-3090",
    "query_rtx_4000_sff_ada_v13.xml": "rtx-4000-sff-ada",
    "query_tesla_t4.xml": "t4",
}
FOUR = [Gpu(f"GPU-{letter * 4}", "NVIDIA H200", 143_771) for letter in "abcd"]


@pytest.mark.parametrize("file", RECORDED)
def test_the_type_of_a_recorded_gpu(shared_data, file):
    found = ElementTree.parse(shared_data / "fixtures" / file).find("gpu")
    memory_mib = int(found.findtext("fb_memory_usage/total").split()[0])
    gpu = Gpu(found.findtext("uuid"), found.findtext("product_name"), memory_mib)
    assert gpus.inventory([gpu]) == gpus.Inventory(RECORDED[file], 1, (gpu.uuid,))


@pytest.mark.parametrize(
    ("model", "memory_mib", "name"),
    [
        ("NVIDIA H100 80GB HBM3", 81_559, "h100"),
        ("NVIDIA H100 PCIe", 81_559, "h100-pcie"),
        ("NVIDIA A100-SXM4-40GB", 40_960, "a100-40gb"),
        ("NVIDIA GB10", None, "gb10"),
    ],
)
def test_type_names(model, memory_mib, name):
    assert gpus.type_name(Gpu("", model, memory_mib)) == name


def test_cuda_visible_devices_picks_by_number_or_uuid():
    assert [gpus.visible(FOUR, s) for s in (None, "", "-1", "1, GPU-dd")] == [
        FOUR,
        [],
        [],
        FOUR[1::2],
    ]


def test_a_machine_with_mixed_gpus_is_refused_and_one_with_none_offers_cpu():
    assert gpus.inventory([]).gpu_type == "cpu"
    with pytest.raises(GarduError, match="mixes h200 and l4"):
        gpus.inventory([*FOUR, Gpu("x", "NVIDIA L4", 23_034)])


@pytest.mark.parametrize(
    ("found", "nodes", "slots", "expected"),
    [
        (0, None, None, [("cpu", 2)] * 2),
        (4, None, None, [("h200", 4)]),
        (4, 3, None, [("h200", 1), ("h200", 1), ("h200", 2)]),
        (1, 2, None, [("cpu", 2)] * 2),
        (4, 2, 8, [("cpu", 8)] * 2),
        (4, 0, None, []),
    ],
)
def test_gardu_up_divides_the_machine(found, nodes, slots, expected):
    machines = divide(FOUR[:found], nodes, slots)
    assert [(machine.gpu_type, machine.gpus) for machine in machines] == expected
    uuids = [uuid for machine in machines for uuid in machine.details.get("uuids", ())]
    assert len(uuids) == len(set(uuids))


def test_a_reserved_port_is_not_given_out_again_until_it_is_let_go():
    reservation = ports.reserve()
    assert ports.hold(reservation.port) is None
    reservation.token.close()
    ports.hold(reservation.port).close()


PATHS = {"PIX": 10, "PXB": 20, "PHB": 30, "NODE": 40, "SYS": 50}  # NVML's values.


def wiring_of(matrix):
    return wiring.from_pairs(
        len(matrix), lambda a, b: "NV" in matrix[a][b], lambda a, b: PATHS.get(matrix[a][b], 50)
    )


def test_the_wiring_of_recorded_machines(shared_data):
    found = {}
    for file in (shared_data / "fixtures").glob("topo_*.txt"):
        lines = file.read_text().splitlines()[1:]
        matrix = [line.split()[1:] for line in lines if line.startswith("GPU")]
        found[len(matrix)] = wiring_of(matrix)
    assert found[8].nvlink == [0] * 8
    assert found[4] == Wiring(nvlink=[0, 1, 2, 3], pcie_switch=[0, 1, 2, 3], numa=[0, 0, 2, 2])
    assert found[2] == Wiring(nvlink=[0, 1], pcie_switch=[0, 1], numa=[0, 0])


def test_only_gpus_that_are_all_joined_form_a_group():
    ring = ["X NV1 PIX NV1", "NV1 X NV1 PXB", "PIX NV1 X NV1", "NV1 PXB NV1 X"]
    found = wiring_of([row.split() for row in ring])
    assert (found.nvlink, found.pcie_switch) == ([0, 0, 2, 2], [0, 1, 0, 1])
