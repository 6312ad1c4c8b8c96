"""Whether the fleet could ever hold a gang. A node that is lost or on standby counts."""

import difflib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import func, select

from gardu.messages import Message
from gardu.protocol.agent import NO_GPU_TYPE
from gardu.units import format_mib
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx
from gardu_server.fleet import inventory, spare
from gardu_server.fleet.models import Node, Pool
from gardu_server.fleet.topology import ROUNDING, Fleet, Host, Shape, mask_of, numbers_in

_TRAITS = (
    *(Node.gpu_type, Node.region, Node.fabric, Node.gpus, Node.takes_images),
    *(Pool.name, Pool.is_exclusive, Pool.powered_gpus),
    *(Pool.is_for_first_org, Pool.first_org_id, Node.has_gang_network),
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
    is_for_first_org: bool | None
    first_org_id: str | None
    has_gang_network: bool
    nodes: int

    def is_open_to(self, org_id: str) -> bool:
        return not self.is_for_first_org or self.first_org_id in (None, org_id)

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
    millicpus: int | None = None
    memory_mib: int | None = None


def check(tx: Tx, org_id: str, wanted: ShapeRequest) -> Shape:
    """Fill in what is open, or raise with the field that can never be met."""
    if wanted.gpus_per_node == 0:
        return _check_without_gpus(inventory.present(tx), org_id, wanted)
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
    shape = Shape(**wanted._replace(gpu_type=gpu_type, gpus_per_node=gpus_per_node)._asdict())
    groups = _large_enough(groups, shape)
    _require_enough_nodes(groups, shape)
    if _most_nodes([group for group in groups if group.is_open_to(org_id)], shape) < shape.nodes:
        raise _Unschedulable("gpu_type", Message("fleet.first_org_only"), code="not_isolated")
    may_mix = shape.nodes > 1 and len({group.has_gang_network for group in groups}) > 1
    if shape.topology != "fabric" or shape.has_asks or may_mix:
        _require_a_gang(inventory.present(tx), shape, tx.settings.max_share_multiple)
    return shape


def could_hold(tx: Tx, shape: Shape) -> bool:
    fleet = inventory.present(tx)
    if not shape.gpus:
        return bool(spare.gang(fleet, shape, spare.area(fleet, shape)))
    return any(fleet.groups(shape, _candidates(fleet, shape)))


def check_inside(tx: Tx, shape: Shape, devices_by_node: Mapping[str, list[int]]) -> None:
    """A reservation has its GPUs' share of each node's processors and memory."""
    if shape.has_asks:
        hosts = inventory.by_id(tx, devices_by_node)
        parts = [(host, len(devices_by_node[host.id]) / host.gpus) for host in hosts]
        _require_resources(shape, parts, "in_reservation")


def _check_without_gpus(fleet: Fleet, org_id: str, wanted: ShapeRequest) -> Shape:
    gpu_type = wanted.gpu_type or NO_GPU_TYPE
    if gpu_type != NO_GPU_TYPE or not fleet.hosts:
        _known_type(gpu_type, sorted(fleet.gpus_by_type))
    shape = Shape(**wanted._replace(gpu_type=gpu_type)._asdict())
    # Each adds one demand to the last, so that the refusal names the one that cannot be met.
    of_type = Shape(gpu_type, shape.nodes, 0)
    in_region = of_type._replace(region=shape.region)
    with_image = in_region._replace(needs_image=shape.needs_image)
    for field, part in (
        ("gpus_per_node", of_type._replace(gpu_type=NO_GPU_TYPE)),
        ("gpu_type", of_type),
        ("region", in_region),
        ("image", with_image),
    ):
        if not spare.area(fleet, part):
            raise _Unschedulable(field, Message(f"fleet.no_spare_{field}"))
    rooms = [spare.whole(fleet.hosts[host]) for host in numbers_in(spare.area(fleet, with_image))]
    if len(rooms) >= shape.nodes:
        millicpus, memory_mib = (sorted(each)[-shape.nodes] for each in zip(*rooms, strict=True))
        _require_at_most(shape, millicpus, memory_mib, "on_a_node")
    hosts = spare.area(fleet, shape)
    if not spare.gang(fleet, shape, hosts):
        field = "nodes" if shape.topology == "fabric" else "topology"
        raise _Unschedulable(field, Message("fleet.too_few_that_large", shape=str(shape)))
    if not spare.gang(fleet, shape, hosts & ~fleet.closed_to(org_id)):
        raise _Unschedulable("gpus_per_node", Message("fleet.first_org_only"), code="not_isolated")
    return shape


def _candidates(fleet: Fleet, shape: Shape) -> int:
    hosts = numbers_in(fleet.area(shape))
    return mask_of(h for h in hosts if fleet.has_room(h, fleet.all_gpus[h], shape))


def _require_a_gang(fleet: Fleet, shape: Shape, share_multiple: float | None) -> None:
    plain = shape._replace(millicpus=None, memory_mib=None)
    candidates = _candidates(fleet, plain)
    if fleet.only_as_a_mix(shape, candidates):
        raise _Unschedulable("nodes", Message("fleet.mixed_networks", shape=str(shape)))
    if shape.topology != "fabric" and not any(fleet.groups(shape, candidates)):
        problem = Message(f"fleet.not_in_one_{shape.topology}", shape=str(shape))
        raise _Unschedulable("topology", problem)
    if not shape.has_asks:
        return
    hosts = [fleet.hosts[number] for number in numbers_in(candidates)]
    _require_resources(shape, [(host, 1) for host in hosts], "on_a_node")
    if share_multiple:
        gpus = share_multiple * shape.gpus_per_node
        _require_resources(shape, [(host, gpus / host.gpus) for host in hosts], "for_its_gpus")
    if not any(fleet.groups(shape, _candidates(fleet, shape))):
        field = "memory" if shape.memory_mib else "cpus"
        raise _Unschedulable(field, Message("fleet.too_few_that_large", shape=str(shape)))


def _require_resources(shape: Shape, parts: Sequence[tuple[Host, float]], where: str) -> None:
    """Each host comes with the fraction of it that the job may have."""
    if len(parts) < shape.nodes:
        return
    most_millicpus = _nth_largest([(host.millicpus, part) for host, part in parts], shape.nodes)
    most_mib = _nth_largest([(host.memory_mib, part) for host, part in parts], shape.nodes)
    if not (most_millicpus or most_mib):
        field = "memory" if shape.memory_mib else "cpus"
        raise _Unschedulable(field, Message("fleet.nodes_do_not_say"))
    _require_at_most(shape, most_millicpus, most_mib, where)


def _require_at_most(shape: Shape, most_millicpus: float, most_mib: float, where: str) -> None:
    if (shape.millicpus or 0) > most_millicpus:
        most = f"{most_millicpus // 10 / 100:g}"
        raise _Unschedulable("cpus", Message(f"fleet.most_{where}", most=most))
    if (shape.memory_mib or 0) > most_mib:
        most = format_mib(int(most_mib))
        raise _Unschedulable("memory", Message(f"fleet.most_{where}", most=most))


def _nth_largest(amounts: Sequence[tuple[int | None, float]], count: int) -> float:
    """The most that so many hosts all have. One that has never booted may have any amount."""
    parts = [math.inf if all_ is None else int(all_ * part + ROUNDING) for all_, part in amounts]
    return sorted(parts, reverse=True)[count - 1]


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


def _most_nodes(groups: list[_Group], shape: Shape) -> int:
    by_fabric = Counter[tuple[str, str | None]]()
    for group in groups:
        by_fabric[group.region, group.fabric] += group.usable_nodes(shape)
    return max(by_fabric.values(), default=0)


def _require_enough_nodes(groups: list[_Group], shape: Shape) -> None:
    most = _most_nodes(groups, shape)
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
