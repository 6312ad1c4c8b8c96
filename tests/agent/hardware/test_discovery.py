import pytest
from pydantic import TypeAdapter

from gardu import GarduError
from gardu.spec.fields import Slug
from gardu_agent.hardware.amd import Amd
from gardu_agent.hardware.discovery import Inventory, choose, discover, type_name, wiring_of
from gardu_agent.hardware.vendor import Gpu
from gardu_agent.health import gpu_probe
from tests.support.nvml import Board, Nvml

H200, L4 = Inventory("h200", 4), Inventory("l4", 1)


@pytest.mark.parametrize(
    ("model", "memory_mib", "profile", "name"),
    [
        ("NVIDIA H100 80GB HBM3", 81_559, None, "h100"),
        ("NVIDIA H100 PCIe", 81_559, None, "h100-pcie"),
        ("NVIDIA A100-SXM4-40GB", 40_960, None, "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", 81_920, None, "a100-80gb-pcie"),
        ("NVIDIA H100 80GB HBM3", 9_984, "1g.10gb", "h100-mig-1g.10gb"),
        ("NVIDIA H100 80GB HBM3", 9_984, "1g.10gb+me", "h100-mig-1g.10gb.me"),
        ("NVIDIA A100-SXM4-40GB", 19_968, "1c.3g.20gb", "a100-40gb-mig-1c.3g.20gb"),
        ("x" * 90, 1, "1g.24gb-me", "x" * 48 + "-mig-1g.24gb-me"),
        ("AMD Instinct MI300X OAM", 196_592, None, "mi300x"),
        ("Aqua Vanjaram [Instinct MI300X]", 196_592, None, "mi300x"),
        ("AMD Radeon PRO W7900", 46_064, None, "radeon-pro-w7900"),
        ("NVIDIA", None, None, "gpu"),
    ],
)
def test_type_names(model, memory_mib, profile, name):
    assert type_name(Gpu("", model, memory_mib, profile)) == name
    assert TypeAdapter(Slug).validate_python(name) == name


def test_there_is_an_inventory_for_each_type_of_each_vendor(monkeypatch):
    nvml = Nvml([Board(), Board("NVIDIA L4"), Board()]).install(monkeypatch)
    monkeypatch.setattr(Amd, "gpus", lambda _: [Gpu("GPU-1", "AMD Instinct MI300X", 1)])
    found = discover()
    assert [(each.gpu_type, each.count, each.vendor.api) for each in found] == [
        ("h100", 2, "cuda"),
        ("l4", 1, "cuda"),
        ("mi300x", 1, "hip"),
    ]
    assert [gpu.uuid for gpu in found[0].gpus] == [board.uuid for board in nvml.boards[::2]]


def test_choosing_a_type():
    assert (choose([H200], None), choose([H200, L4], "l4")) == (H200, L4)
    assert choose([], None) == choose([H200], "cpu")
    assert (choose([], None).gpu_type, choose([], None).vendor) == ("cpu", None)


@pytest.mark.parametrize(
    ("found", "asked", "message"),
    [
        ([H200, L4], None, "mixes h200 and l4; run one agent for each, with --gpu-type"),
        ([H200, L4], "t4", "has no t4; it has h200 and l4"),
        ([], "t4", "has no t4; it has no GPU"),
    ],
)
def test_a_choice_that_cannot_be_made(found, asked, message):
    with pytest.raises(GarduError, match=message):
        choose(found, asked)


def test_only_gpus_that_are_all_joined_form_a_group():
    ring = ["X NV PIX NV", "NV X NV PXB", "PIX NV X NV", "NV PXB NV X"]
    found = wiring_of([row.replace("NV", "NVLINK").split() for row in ring])
    assert (found.nvlink, found.pcie_switch) == ([0, 0, 2, 2], [0, 1, 0, 1])


def test_a_bridged_pair_stays_with_its_socket():
    rows = ["X NVLINK NODE SYS", "NVLINK X NODE SYS", "NODE NODE X SYS", "SYS SYS SYS X"]
    assert wiring_of([row.split() for row in rows]).numa == [0, 0, 0, 3]


@pytest.fixture
def real():
    if not (found := discover()):
        pytest.skip("this machine has no GPU")
    return found[0]


@pytest.mark.gpu
def test_real_gpus_are_found(real):
    assert len({gpu.uuid for gpu in real.gpus}) == real.count
    assert real.vendor.driver_version() != "unknown"
    assert all(len(gpu.device_files) >= 2 for gpu in real.gpus)


@pytest.mark.gpu
def test_real_gpus_are_read(real):
    for gpu, reading in zip(real.gpus, real.vendor.read(real.gpus), strict=True):
        assert not reading.is_missing
        assert 0 < reading.temperature_c < 110
        assert 0 < reading.power_watts < 2000
        assert gpu.memory_mib is None or 0 <= reading.memory_used_mib <= gpu.memory_mib
    assert real.vendor.errors(real.gpus) == []


@pytest.mark.gpu
def test_real_links_are_the_same_both_ways(real):
    if real.gpus[0].slice_profile:
        pytest.skip("MIG slices have no links")
    links = real.vendor.links(real.gpus)
    assert links == [list(column) for column in zip(*links, strict=True)]
    assert [row.index("X") for row in links] == list(range(real.count))


@pytest.mark.gpu
def test_real_memory_passes(real):
    assert gpu_probe.memory_problem(real.vendor, real.gpus[0]) is None
