"""AMD's GPUs as the kernel lists them for ROCm's runtime, which numbers and names them from it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Node(NamedTuple):
    uuid: str | None  # Not the UUID that amd-smi prints, which the runtime does not know.
    pci_slot: str  # Such as `0000:0c:00`. The partitions of one GPU share it.
    render_file: str


def nodes(sys_root: Path) -> list[Node]:
    files = sys_root.glob("class/kfd/kfd/topology/nodes/[0-9]*/properties")
    found = []
    for file in sorted(files, key=lambda file: int(file.parent.name)):
        with suppress(PermissionError):  # A GPU that our cgroup hides; the runtime skips it too.
            values = dict(line.partition(" ")[::2] for line in file.read_text().splitlines())
            if int(values.get("simd_count", 0)):  # A CPU has none.
                found.append(_node(values))
    return found


def visible(found: list[Node]) -> list[Node]:
    """HIP's numbers count within what ROCR_VISIBLE_DEVICES leaves, in the order that it gives."""
    for variable in ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        if (setting := os.environ.get(variable)) is not None:
            found = [
                node
                for name in map(str.strip, setting.lower().split(","))
                for index, node in enumerate(found)
                if name == str(index) or (name and (node.uuid or "").lower().startswith(name))
            ]
    return list(dict.fromkeys(found))


def _node(values: dict[str, str]) -> Node:
    unique_id, location = int(values.get("unique_id", 0)), int(values["location_id"])
    domain, bus, device = int(values.get("domain", 0)), location >> 8 & 0xFF, location >> 3 & 0x1F
    return Node(
        uuid=f"GPU-{unique_id:016x}" if unique_id else None,
        pci_slot=f"{domain:04x}:{bus:02x}:{device:02x}",
        render_file=f"/dev/dri/renderD{int(values['drm_render_minor'])}",
    )
