import pytest

from gardu_agent.hardware import discovery
from gardu_agent.limits import resources
from gardu_worker.local_pool import divide
from tests.support.nvml import Board, Nvml

MIXED = [Board(), Board("NVIDIA L4"), Board("NVIDIA L4")]


@pytest.mark.parametrize(
    ("boards", "nodes", "slots", "expected"),
    [
        ([], None, None, [("cpu", 2)] * 2),
        (4, None, None, [("h100", 4)]),
        (4, 3, None, [("h100", 1), ("h100", 1), ("h100", 2)]),
        (1, 2, None, [("cpu", 2)] * 2),
        (4, 2, 8, [("cpu", 8)] * 2),
        (4, 0, None, []),
        (MIXED, None, None, [("h100", 1), ("l4", 2)]),
        (MIXED, 3, None, [("h100", 1), ("l4", 1), ("l4", 1)]),
    ],
)
def test_gardu_up_divides_the_machine(monkeypatch, boards, nodes, slots, expected):
    boards = [Board() for _ in range(boards)] if isinstance(boards, int) else boards
    Nvml(boards).install(monkeypatch)
    specs = divide(discovery.discover(), nodes, slots)
    assert [(node.gpu_type, node.gpus) for node in specs] == expected
    settings = [
        node.details["env"]["CUDA_VISIBLE_DEVICES"] for node in specs if node.details["env"]
    ]
    uuids = [uuid for setting in settings for uuid in setting.split(",")]
    assert len(set(uuids)) == sum(node.gpus for node in specs if node.gpu_type != "cpu")


def test_gardu_up_divides_processors_and_memory_as_it_does_the_gpus(monkeypatch):
    Nvml([Board() for _ in range(4)]).install(monkeypatch)
    monkeypatch.setattr(resources, "of_this_process", lambda: resources.Limits(33, 40_000, 9999))
    quarter = ["--cpus=8.0", "--memory=9000MiB", "--disk-share=0.25"]
    half = ["--cpus=16.0", "--memory=18000MiB", "--disk-share=0.5"]
    specs = divide(discovery.discover(), 3, None)
    assert [node.details["options"] for node in specs] == [quarter, quarter, half]
