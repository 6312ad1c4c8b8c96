"""How a node's GPUs are joined to each other."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from itertools import combinations

import pynvml

from gardu.protocol import Wiring


class Path(IntEnum):
    """What PCIe traffic between two GPUs has to cross. The values are NVML's own."""

    SWITCHES = pynvml.NVML_TOPOLOGY_MULTIPLE  # PIX or PXB in `nvidia-smi topo -m`.
    NUMA_NODE = pynvml.NVML_TOPOLOGY_NODE  # PHB or NODE.


def from_pairs(
    count: int, has_nvlink: Callable[[int, int], bool], path: Callable[[int, int], int]
) -> Wiring:
    """Both functions are asked with the lower number first."""
    return Wiring(
        nvlink=_labels(count, has_nvlink),
        pcie_switch=_labels(count, lambda a, b: path(a, b) <= Path.SWITCHES),
        numa=_labels(count, lambda a, b: path(a, b) <= Path.NUMA_NODE),
    )


def discover(uuids: Sequence[str]) -> Wiring | None:
    """None where the driver does not say. Jobs then get GPUs by their numbers."""
    if len(uuids) < 2:
        return None
    pynvml.nvmlInit()
    try:
        handles = [pynvml.nvmlDeviceGetHandleByUUID(uuid) for uuid in uuids]
        paths = {
            (a, b): pynvml.nvmlDeviceGetTopologyCommonAncestor(handles[a], handles[b])
            for a, b in combinations(range(len(uuids)), 2)
        }
        return from_pairs(
            len(uuids), lambda a, b: _has_nvlink(handles[a], handles[b]), lambda a, b: paths[a, b]
        )
    except pynvml.NVMLError:
        return None
    finally:
        pynvml.nvmlShutdown()


def _has_nvlink(first: object, second: object) -> bool:
    try:
        status = pynvml.nvmlDeviceGetP2PStatus(first, second, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    except pynvml.NVMLError_NotSupported:
        return False
    return bool(status == pynvml.NVML_P2P_STATUS_OK)


def _labels(count: int, are_joined: Callable[[int, int], bool]) -> list[int]:
    """Groups in which every two are joined, so a DGX-1's mesh is two fours and not one eight."""
    groups: list[list[int]] = []
    labels = []
    for gpu in range(count):
        group = next((g for g in groups if all(are_joined(other, gpu) for other in g)), [])
        if not group:
            groups.append(group)
        group.append(gpu)
        labels.append(group[0])
    return labels
