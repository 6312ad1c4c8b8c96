"""Whether the fleet could ever hold a gang. A node that is lost or still booting counts."""

import difflib
from collections import Counter
from typing import NamedTuple

from sqlalchemy import func, select

from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx
from gardu_server.fleet import inventory
from gardu_server.fleet.models import Node
from gardu_server.fleet.nodes import NodeState
from gardu_server.scheduling.policy.board import View
from gardu_server.scheduling.policy.topology import LEVEL_NAMES, Shape

_KIND = Node.gpu_type, Node.region, Node.fabric, Node.gpus
_KINDS = (
    select(*_KIND, func.count())
    .where(Node.state != NodeState.REMOVED, Node.gpu_type.is_not(None))
    .group_by(*_KIND)
)


class _Kind(NamedTuple):
    gpu_type: str
    region: str
    fabric: str | None
    gpus: int
    nodes: int


def check(
    tx: Tx,
    gpu_type: str | None,
    nodes: int,
    gpus_per_node: int | None,
    region: str | None,
    topology: str = "fabric",
) -> Shape:
    """The shape, with its type filled in. With no `gpus_per_node`, it is the largest machines."""
    kinds = [_Kind._make(row) for row in tx.execute(_KINDS)]
    gpu_type = _known_type(gpu_type, sorted({kind.gpu_type for kind in kinds}))
    kinds = [kind for kind in kinds if kind.gpu_type == gpu_type]
    regions = sorted({kind.region for kind in kinds})
    if region not in (None, *regions):
        raise _never_fits("region", f"{gpu_type} is only in {', '.join(regions)}")
    kinds = [kind for kind in kinds if region in (None, kind.region)]
    largest = max(kind.gpus for kind in kinds)
    shape = Shape(gpu_type, nodes, gpus_per_node or largest, region, topology)
    if largest < shape.gpus_per_node:
        raise _never_fits("gpus_per_node", f"the largest {gpu_type} node has {largest}")
    by_fabric = Counter[tuple[str, str | None]]()
    for kind in kinds:
        by_fabric[kind.region, kind.fabric] += kind.nodes * (kind.gpus >= shape.gpus_per_node)
    if (most := max(by_fabric.values())) < nodes:
        each = f"{shape.gpus_per_node} × {gpu_type}"
        raise _never_fits("nodes", f"no region or fabric has more than {most} with {each}")
    if topology != "fabric":
        fleet = inventory.present(tx)
        if not View(fleet, fleet.all_gpus).find(shape):
            raise _never_fits("topology", f"no {LEVEL_NAMES[topology]} has {shape}")
    return shape


def _known_type(gpu_type: str | None, types: list[str]) -> str:
    if not types:
        raise _never_fits("gpu_type", "the fleet has no nodes yet; ask an admin")
    if gpu_type is None and len(types) > 1:
        raise Invalid("gpu_type", f"is required, since the fleet has {', '.join(types)}")
    if gpu_type and gpu_type not in types:
        near = difflib.get_close_matches(gpu_type, types, n=1)
        hint = f"did you mean '{near[0]}'?" if near else f"it has {', '.join(types)}"
        raise _never_fits("gpu_type", f"the fleet has no '{gpu_type}'; {hint}")
    return gpu_type or types[0]


def _never_fits(field: str, message: str) -> Invalid:
    return Invalid(field, message, code="unschedulable")
