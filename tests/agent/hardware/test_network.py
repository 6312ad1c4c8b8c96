from pathlib import Path

import pytest

from gardu_agent.errors import NodeError
from gardu_agent.hardware import infiniband, nccl
from gardu_agent.hardware.infiniband import Port
from gardu_agent.network import rdma

FABRIC = [Port("mlx5_1", 1, True, False, 400), Port("mlx5_10", 1, True, False, 400)]
ROCE = Port("mlx5_2", 1, True, True, 400)
STORAGE = Port("mlx5_3", 1, True, False, 200)
DOWN = Port("mlx5_4", 1, False, False, 800)
NVLINK = [["X", "NVLINK"], ["NVLINK", "X"]]


def test_ports_are_read_from_sysfs(tmp_path):
    assert infiniband.ports(tmp_path) == []
    for path, *texts in [
        ("mlx5_10/ports/1", "4: ACTIVE", "InfiniBand", "400 Gb/sec (4X NDR)"),
        ("mlx5_2/ports/2", "1: DOWN", "InfiniBand"),
        ("mlx5_2/ports/1", "4: ACTIVE", "Ethernet", "2.5 Gb/sec (1X SDR)"),
    ]:
        folder = tmp_path / "class/infiniband" / path
        folder.mkdir(parents=True)
        for name, text in zip(("state", "link_layer", "rate"), texts, strict=False):
            (folder / name).write_text(f"{text}\n")
    assert infiniband.ports(tmp_path) == [
        Port("mlx5_2", 1, True, True, 2.5),
        Port("mlx5_2", 2, False, False, 0),
        Port("mlx5_10", 1, True, False, 400),
    ]


def test_a_job_gets_no_file_that_manages_the_fabric(tmp_path):
    assert infiniband.device_files(tmp_path) == []
    (tmp_path / "infiniband").mkdir()
    for name in ("uverbs0", "uverbs1", "rdma_cm", "umad0", "issm0"):
        (tmp_path / "infiniband" / name).touch()
    names = [Path(file).name for file in infiniband.device_files(tmp_path)]
    assert names == ["rdma_cm", "uverbs0", "uverbs1"]


@pytest.mark.parametrize(
    ("ports", "expected"),
    [
        ([ROCE, *FABRIC, STORAGE, DOWN], {"NCCL_IB_HCA": "=mlx5_1:1,mlx5_10:1"}),
        ([STORAGE, ROCE], {"NCCL_IB_HCA": "=mlx5_2:1"}),
        ([DOWN], {"NCCL_IB_DISABLE": "1"}),
        ([], {"NCCL_IB_DISABLE": "1"}),
    ],
)
def test_a_gang_uses_the_active_ports_of_the_fastest_kind(ports, expected):
    assert nccl.variables(ports, "eth1", NVLINK, 2) == {"NCCL_SOCKET_IFNAME": "=eth1", **expected}
    assert nccl.variables(ports, None, None, 2) == expected


@pytest.mark.parametrize(
    ("links", "expected"),
    [
        (NVLINK, {"NCCL_IB_DISABLE": "1"}),
        ([["X"]], {"NCCL_IB_DISABLE": "1"}),
        ([["X", "SYS"], ["SYS", "X"]], {"NCCL_IB_HCA": "=mlx5_2:1"}),
        (None, {"NCCL_IB_HCA": "=mlx5_2:1"}),
    ],
)
def test_one_node_keeps_its_adapters_only_where_nvlink_does_not_reach(links, expected):
    assert nccl.variables([ROCE], "eth1", links, 1) == {"NCCL_SOCKET_IFNAME": "=lo", **expected}


def write_sysfs(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def write_port(root, device, link_layer, gbit=400, pkeys=("0xffff",)):
    files = {"state": "4: ACTIVE", "link_layer": link_layer, "rate": f"{gbit} Gb/sec"}
    files |= {f"pkeys/{index}": pkey for index, pkey in enumerate(pkeys)}
    write_sysfs(root / f"class/infiniband/{device}/ports/1", files)


def test_only_roce_and_exclusive_mode_need_the_hosts_network(tmp_path, monkeypatch):
    def reason():
        lack = rdma.needs_the_hosts_network(tmp_path)
        return lack and str(lack.reason)

    assert reason() is None
    write_port(tmp_path, "mlx5_0", "Ethernet", 100)
    assert reason() == "RoCE, on mlx5_0:1, works only in the host's network"
    write_port(tmp_path, "mlx5_1", "InfiniBand")  # Jobs use only this, the faster.
    write_sysfs(tmp_path, {"module/ib_core/parameters/netns_mode": "Y"})
    assert reason() is None
    write_sysfs(tmp_path, {"module/ib_core/parameters/netns_mode": "N"})
    assert "keeps RDMA devices" in reason()
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    assert reason() is None


def test_a_job_gets_its_organisations_partition_or_does_not_start(tmp_path):
    assert rdma.partition_variables(0x0A01, tmp_path) == {}
    write_port(tmp_path, "mlx5_0", "InfiniBand", pkeys=["0x7fff", "0x8a02", "0x8a01", "0x0a03"])
    write_port(
        tmp_path, "mlx5_1", "InfiniBand", pkeys=["0x7fff", "0", "0x8a01", "0x0a03", "0x8a02"]
    )
    assert rdma.partition_variables(None, tmp_path) == {}
    expected = {"NCCL_IB_PKEY": "2", "UCX_IB_PKEY": "0x0a01"}
    assert rdma.partition_variables(0x0A01, tmp_path) == expected
    for pkey in 0x0A02, 0x0A03, 0x0A04:  # At two places, only a limited member, and absent.
        with pytest.raises(NodeError, match=f"{pkey:#06x}"):
            rdma.partition_variables(pkey, tmp_path)
