"""Whether the fleet could ever hold a gang. A node that is lost or on standby counts."""

import difflib
from collections import Counter
from typing import NamedTuple

from sqlalchemy import func, select

from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx
from gardu_server.fleet import inventory
from gardu_server.fleet.models import Node, Pool
from gardu_server.fleet.topology import LEVEL_NAMES, Shape
from gardu_server.jobs.scheduling.policy.board import View

_KIND = (
    *(Node.gpu_type, Node.region, Node.fabric, Node.gpus, Node.takes_images),
    *(Pool.name, Pool.is_exclusive, Pool.powered_gpus),
)
_KINDS = select(*_KIND, func.count()).outerjoin(Pool).where(*inventory.COUNTS).group_by(*_KIND)


class _Kind(NamedTuple):
    gpu_type: str
    region: str
    fabric: str | None
    gpus: int
    takes_images: bool
    pool: str | None
    is_exclusive: bool | None
    powered_gpus: int | None
    nodes: int

    def holds(self, shape: Shape) -> int:
        """How many of the shape's nodes."""
        if self.powered_gpus is None:
            return self.nodes
        whole, rest = divmod(self.powered_gpus, self.gpus)
        return min(self.nodes, whole + (rest >= shape.gpus_per_node))


class Wish(NamedTuple):
    """A shape with gaps. With no `gpus_per_node`, it is the largest machines."""

    gpu_type: str | None
    nodes: int
    gpus_per_node: int | None
    region: str | None
    topology: str = "fabric"
    is_exclusive: bool = False
    needs_image: bool = False


def check(tx: Tx, wish: Wish) -> Shape:
    kinds = [_Kind._make(row) for row in tx.execute(_KINDS).all()]
    gpu_type = _known_type(wish.gpu_type, sorted({kind.gpu_type for kind in kinds}))
    kinds = [kind for kind in kinds if kind.gpu_type == gpu_type]
    regions = sorted({kind.region for kind in kinds})
    if wish.region not in (None, *regions):
        raise _never_fits("region", f"{gpu_type} is only in {', '.join(regions)}")
    kinds = [kind for kind in kinds if wish.region in (None, kind.region)]
    kinds = [kind for kind in kinds if kind.takes_images or not wish.needs_image]
    if not kinds:
        raise _never_fits("image", f"no {gpu_type} node runs containers; use 'requirements'")
    largest = max(kind.gpus for kind in kinds)
    shape = Shape(gpu_type, wish.nodes, wish.gpus_per_node or largest, *wish[3:])
    by_fabric = Counter[tuple[str, str | None]]()
    for kind in (kinds := _of_the_size(kinds, shape)):
        by_fabric[kind.region, kind.fabric] += kind.holds(shape)
    if (most := max(by_fabric.values())) < shape.nodes:
        power = " within its power budget" * any(k.holds(shape) < k.nodes for k in kinds)
        each = f"{shape.gpus_per_node} × {gpu_type}{power}"
        raise _never_fits("nodes", f"no region or fabric has more than {most} with {each}")
    if shape.topology != "fabric" and not could_hold(tx, shape):
        raise _never_fits("topology", f"no {LEVEL_NAMES[shape.topology]} has {shape}")
    return shape


def could_hold(tx: Tx, shape: Shape) -> bool:
    fleet = inventory.present(tx)
    return bool(View(fleet, fleet.all_gpus).find(shape))


def _of_the_size(kinds: list[_Kind], shape: Shape) -> list[_Kind]:
    gpus = shape.gpus_per_node
    large = [kind for kind in kinds if kind.gpus >= gpus]
    if not large:
        largest = max(kind.gpus for kind in kinds)
        raise _never_fits("gpus_per_node", f"the largest {shape.gpu_type} node has {largest}")
    fitting = [k for k in large if k.gpus == gpus or not (k.is_exclusive or shape.is_exclusive)]
    if not fitting:
        whole = min(kind.gpus for kind in large)
        raise _never_fits("gpus_per_node", f"the job would have whole nodes; make it {whole}")
    return fitting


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
