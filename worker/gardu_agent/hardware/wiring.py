"""The groups that the scheduler places by, from the matrix of links between a node's GPUs."""

from gardu.protocol.agent import Wiring


def from_links(matrix: list[list[str]]) -> Wiring:
    return Wiring(
        nvlink=_labels(matrix, {"NVLINK"}),
        pcie_switch=_labels(matrix, {"PIX", "PXB"}),
        # NVLINK hides a pair's PCIe path, so only a SYS shows that two are on different sockets.
        numa=_labels(matrix, {"NVLINK", "PIX", "PXB", "PHB", "NODE"}),
    )


def _labels(matrix: list[list[str]], joining: set[str]) -> list[int]:
    """Groups in which every two are joined, so a DGX-1's mesh is two fours and not one eight."""
    groups: list[list[int]] = []
    labels = []
    for gpu, row in enumerate(matrix):
        group = next((g for g in groups if all(row[other] in joining for other in g)), [])
        if not group:
            groups.append(group)
        group.append(gpu)
        labels.append(group[0])
    return labels
