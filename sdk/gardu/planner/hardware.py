"""GPUs and what joins them. The figures are the makers', unless a comment says otherwise."""

import difflib
import re
from typing import NamedTuple

from gardu.messages import Message

GIB = 2**30


class Link(NamedTuple):
    name: str
    gb_per_s: float  # One way: each GPU's inside a node, and a whole node's between nodes.
    latency_seconds: float


class Gpu(NamedTuple):
    name: str
    memory_gib: float  # As the driver reports it.
    memory_gb_per_s: float
    peak_tflops: float  # Dense BF16.
    matmul_tflops: float  # The best that one product reaches: measured, or else 80% of the peak.
    watts: int
    link: Link
    purchase_idr: int  # With its share of a server and a network. A rough guess, and no quote.
    port_gbps: int = 100  # The InfiniBand port that each one usually has.
    per_node: int = 8
    has_fp8: bool = True
    # FlashAttention 2 gets a far smaller share of the peak on Hopper than on Ampere and Ada.
    outruns_attention: bool = True
    is_unified: bool = False  # Its memory is the host's too.
    value_bytes: int = 2

    @property
    def usable_gib(self) -> float:
        """Less the driver's and NCCL's own, and the operating system's where memory is shared."""
        if self.name == CPU:
            return self.memory_gib
        return self.memory_gib - (8 if self.is_unified else 1.5)


class Cluster(NamedTuple):
    gpu: Gpu
    gpus_per_node: int
    network: Link


CPU = "cpu"
_JUTA = 10**6
_NVLINK_3, _NVLINK_4, _NVLINK_5 = (Link("NVLink", gb_per_s, 3e-6) for gb_per_s in (300, 450, 900))
_PCIE_4, _PCIE_5 = Link("PCIe", 25, 1e-5), Link("PCIe", 50, 1e-5)
_OLDER = {"outruns_attention": False}
_AMPERE = _OLDER | {"has_fp8": False}
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("h200", 140.4, 4800, 989, 794.5, 700, _NVLINK_4, 650 * _JUTA, 400),
        Gpu("h100", 79.6, 3350, 989, 794.5, 700, _NVLINK_4, 550 * _JUTA, 400),
        Gpu("h100-pcie", 79.6, 2000, 756, 605, 350, _PCIE_5, 480 * _JUTA),
        Gpu("b200", 179, 8000, 2250, 1745, 1000, _NVLINK_5, 900 * _JUTA, 400),
        Gpu("gb200", 185, 8000, 2500, 1822, 1200, _NVLINK_5, 1000 * _JUTA, 400, 4),
        Gpu("a100-80gb", 80, 2000, 312, 271.2, 400, _NVLINK_3, 300 * _JUTA, 200, **_AMPERE),
        Gpu("a100-40gb", 40, 1555, 312, 271.2, 400, _NVLINK_3, 200 * _JUTA, 200, **_AMPERE),
        Gpu("a100-80gb-pcie", 80, 1940, 312, 252.9, 300, _PCIE_4, 270 * _JUTA, **_AMPERE),
        Gpu("l40s", 45, 860, 362, 290, 350, _PCIE_4, 190 * _JUTA, **_OLDER),
        Gpu("l4", 22.5, 300, 121, 97, 72, _PCIE_4, 65 * _JUTA, **_OLDER),
        Gpu("rtx-4090", 24, 1008, 165.15, 132, 450, _PCIE_4, 55 * _JUTA, **_OLDER),
        # AMD's links reach 448 GB/s only among all eight.
        Gpu("mi300x", 192, 5300, 1300, 668.4, 750, Link("XGMI", 448, 5e-6), 550 * _JUTA, 400),
        # DGX Spark. The peak is an eighth of the quoted 1,000 TFLOPS of sparse FP4.
        Gpu("gb10", 119.6, 273, 125, 100, 140, _PCIE_5, 80 * _JUTA, 200, 1, is_unified=True),
        # One core in FP32, with gloo between processes. Cores differ severalfold.
        Gpu(CPU, 8, 10, 0.08, 0.06, 10, Link("loopback", 1, 3e-4), _JUTA, **_AMPERE, value_bytes=4),
    )
}
_OTHER_NAMES = {"a100": "a100-80gb", "a100pcie": "a100-80gb-pcie", "4090": "rtx-4090"}
_OTHER_NAMES |= {"dgxspark": "gb10", "spark": "gb10", "h10080gb": "h100", "h200141gb": "h200"}


def gpu_name(text: str) -> str:
    """`NVIDIA H100 SXM` is `h100`."""
    bare = re.sub(r"nvidia|geforce|amd|sxm[0-9]?|[^a-z0-9]", "", text.lower())
    names = {name.replace("-", ""): name for name in GPUS} | _OTHER_NAMES
    if bare in names:
        return names[bare]
    if near := difflib.get_close_matches(text.lower(), GPUS, n=1):
        raise ValueError(
            Message("planner.unknown_gpu_near", text=text[:40], near=near[0], names=list(GPUS))
        )
    raise ValueError(Message("planner.unknown_gpu", text=text[:40], names=list(GPUS)))


def network(gpu: Gpu, ports: int, kind: str, node_gbps: float | None = None) -> Link:
    """InfiniBand and RoCE have a port for each GPU, and plain Ethernet one for the node."""
    if kind == "ethernet":
        return Link("Ethernet", (node_gbps or 100) / 8, 6e-5)
    name, latency_seconds = ("RoCE", 8e-6) if kind == "roce" else ("InfiniBand", 5e-6)
    return Link(name, (node_gbps or gpu.port_gbps * ports) / 8, latency_seconds)


def usual_network(gpu: Gpu) -> str:
    return "ethernet" if gpu.name == CPU else "roce" if gpu.is_unified else "infiniband"


def usual_cluster(gpu: Gpu, gpus_per_node: int) -> Cluster:
    return Cluster(gpu, gpus_per_node, network(gpu, gpus_per_node, usual_network(gpu)))
