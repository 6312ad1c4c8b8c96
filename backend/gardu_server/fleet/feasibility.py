"""Whether the fleet could ever hold a gang. A node that is lost or on standby counts."""

import difflib
from collections import Counter
from typing import NamedTuple

from sqlalchemy import func, select

from gardu.messages import Message
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx
from gardu_server.fleet import inventory
from gardu_server.fleet.models import Node, Pool
from gardu_server.fleet.topology import Shape, mask_of, numbers_in

_TRAITS = (
    *(Node.gpu_type, Node.region, Node.fabric, Node.gpus, Node.takes_images),
    *(Pool.name, Pool.is_exclusive, Pool.powered_gpus),
)
_GROUPS = (
    select(*_TRAITS, func.count()).outerjoin(Pool).where(*inventory.IN_FLEET).group_by(*_TRAITS)
)


class _Unschedulable(Invalid):
    CODE = "unschedulable"


class _Group(NamedTuple):
    """Nodes that are alike."""

    gpu_type: str
    region: str
    fabric: str | None
    gpus: int
    takes_images: bool
    pool: str | None
    is_exclusive: bool | None
    powered_gpus: int | None
    nodes: int

    def usable_nodes(self, shape: Shape) -> int:
        """Within the pool's power budget."""
        if self.powered_gpus is None:
            return self.nodes
        whole, rest = divmod(self.powered_gpus, self.gpus)
        return min(self.nodes, whole + (rest >= shape.gpus_per_node))


class ShapeRequest(NamedTuple):
    """A shape that may leave things open. No `gpus_per_node` means the largest machines."""

    gpu_type: str | None
    nodes: int
    gpus_per_node: int | None
    region: str | None
    topology: str = "fabric"
    is_exclusive: bool = False
    needs_image: bool = False


def check(tx: Tx, wanted: ShapeRequest) -> Shape:
    """Fill in what is open, or raise with the field that can never be met."""
    groups = [_Group._make(row) for row in tx.rows(_GROUPS)]
    gpu_type = _known_type(wanted.gpu_type, sorted({group.gpu_type for group in groups}))
    groups = [group for group in groups if group.gpu_type == gpu_type]
    regions = sorted({group.region for group in groups})
    if wanted.region not in (None, *regions):
        raise _Unschedulable("region", Message("fleet.only_in", gpu_type=gpu_type, regions=regions))
    groups = [group for group in groups if wanted.region in (None, group.region)]
    groups = [group for group in groups if group.takes_images or not wanted.needs_image]
    if not groups:
        raise _Unschedulable("image", Message("fleet.no_containers", gpu_type=gpu_type))
    gpus_per_node = wanted.gpus_per_node or max(group.gpus for group in groups)
    shape = Shape(gpu_type, wanted.nodes, gpus_per_node, *wanted[3:])
    _require_enough_nodes(_large_enough(groups, shape), shape)
    if shape.topology != "fabric" and not could_hold(tx, shape):
        problem = Message(f"fleet.not_in_one_{shape.topology}", shape=str(shape))
        raise _Unschedulable("topology", problem)
    return shape


def could_hold(tx: Tx, shape: Shape) -> bool:
    fleet = inventory.present(tx)
    hosts = numbers_in(fleet.area(shape))
    candidates = mask_of(h for h in hosts if fleet.has_room(h, fleet.all_gpus[h], shape))
    return any(fleet.groups(shape, candidates))


def _large_enough(groups: list[_Group], shape: Shape) -> list[_Group]:
    gpus = shape.gpus_per_node
    large = [group for group in groups if group.gpus >= gpus]
    if not large:
        largest = max(group.gpus for group in groups)
        problem = Message("fleet.largest_node", gpu_type=shape.gpu_type, gpus=largest)
        raise _Unschedulable("gpus_per_node", problem)
    usable = [g for g in large if g.gpus == gpus or not (g.is_exclusive or shape.is_exclusive)]
    if not usable:
        smallest = min(group.gpus for group in large)
        raise _Unschedulable("gpus_per_node", Message("fleet.whole_nodes", gpus=smallest))
    return usable


def _require_enough_nodes(groups: list[_Group], shape: Shape) -> None:
    by_fabric = Counter[tuple[str, str | None]]()
    for group in groups:
        by_fabric[group.region, group.fabric] += group.usable_nodes(shape)
    most = max(by_fabric.values())
    if most < shape.nodes:
        found = {"nodes": most, "gpus": shape.gpus_per_node, "gpu_type": shape.gpu_type}
        if any(group.usable_nodes(shape) < group.nodes for group in groups):
            raise _Unschedulable("nodes", Message("fleet.too_few_powered_nodes", **found))
        raise _Unschedulable("nodes", Message("fleet.too_few_nodes", **found))


def _known_type(gpu_type: str | None, types: list[str]) -> str:
    if not types:
        raise _Unschedulable("gpu_type", Message("fleet.no_nodes"))
    if gpu_type is None and len(types) > 1:
        raise Invalid("gpu_type", Message("fleet.gpu_type_required", types=types))
    if gpu_type and gpu_type not in types:
        problem = Message("fleet.unknown_gpu_type", gpu_type=gpu_type, types=types)
        if similar := difflib.get_close_matches(gpu_type, types, n=1):
            problem = Message("fleet.misspelt_gpu_type", gpu_type=gpu_type, similar=similar[0])
        raise _Unschedulable("gpu_type", problem)
    return gpu_type or types[0]
