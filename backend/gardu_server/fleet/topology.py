"""How GPUs and hosts are joined, and which of them sit closest together."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

# Between hosts, tightest first.
LEVELS = "nvlink", "leaf", "fabric"
# A host's GPUs in groups: by NVLink, by PCIe switch and by NUMA node. Empty where not known.
Links = tuple[tuple[int, ...], ...]
# Each host's number in the fleet and its GPUs, in the order of node rank.
Allocation = tuple[tuple[int, int], ...]
Chooser = Callable[[int, int], list[int]]  # Picks so many of these hosts.
# A shared mount that is not known by an id: an older agent's. It passes for any other.
ANY_MOUNT = ""
ROUNDING = 1e-9  # Allowed in a sum of shares, so that thirds add up to a whole.
_QUOTA_MIB_PER_CPU = 8 * 1024


def mask_of(numbers: Iterable[int]) -> int:
    """Sets of hosts and of GPUs are ints, with one bit for each."""
    mask = 0
    for number in numbers:
        mask |= 1 << number
    return mask


def numbers_in(mask: int, most: int = -1) -> list[int]:
    """Lowest first."""
    numbers: list[int] = []
    while mask and len(numbers) != most:
        lowest = mask & -mask
        numbers.append(lowest.bit_length() - 1)
        mask ^= lowest
    return numbers


def has_mount(mount_id: str | None, needed_id: str | None) -> bool:
    """None is a node with no mount, or a job that needs none."""
    if needed_id is None:
        return True
    return mount_id is not None and (mount_id == needed_id or ANY_MOUNT in (mount_id, needed_id))


class Host(NamedTuple):
    id: str
    gpu_type: str
    region: str
    gpus: int
    fabric: str | None = None  # A region's hosts that name none form one fabric.
    leaf: str | None = None
    nvlink_domain: str | None = None
    links: Links = ()
    is_cold: bool = False  # It has yet to boot.
    takes_images: bool = False
    is_exclusive: bool = False  # Only for jobs that take all its GPUs.
    unpowered_gpus: int = 0  # It has these too, but they are not on offer.
    mount_id: str | None = None
    # For all its jobs. None until it has booted, and 0 if its agent does not say.
    millicpus: int | None = None
    memory_mib: int | None = None
    has_network: bool = True  # A private one, for a job on one node.
    has_gang_network: bool = True
    # If its machine serves one organisation at a time: the ids of all the nodes on that.
    machine: frozenset[str] | None = None
    only_org_id: str | None = None  # It never serves another.
    # Beside its GPUs' shares, for jobs with no GPU alone. None if it takes no such job.
    spare_millicpus: int | None = None
    spare_memory_mib: int | None = None

    @property
    def installed_gpus(self) -> int:
        return self.gpus + self.unpowered_gpus

    def shares(
        self, gpus: int, millicpus: int | None, memory_mib: int | None
    ) -> tuple[float, float]:
        """How many GPUs' shares of the processors, and of the memory, a job takes here."""
        whole = self.installed_gpus
        return (
            whole * millicpus / self.millicpus if millicpus and self.millicpus else gpus,
            whole * memory_mib / self.memory_mib if memory_mib and self.memory_mib else gpus,
        )

    def could_give(self, millicpus: int | None, memory_mib: int | None) -> bool:
        has_cpus = self.millicpus is None or (millicpus or 0) <= self.millicpus
        return has_cpus and (self.memory_mib is None or (memory_mib or 0) <= self.memory_mib)


def quota_millicpus(gpus: int, nodes: int, millicpus: int | None, memory_mib: int | None) -> int:
    """What a job takes of `max_cpus`, which is for those with no GPU and bounds memory too."""
    for_memory = (memory_mib or 0) * 1000 // _QUOTA_MIB_PER_CPU
    return 0 if gpus else nodes * max(millicpus or 0, for_memory)


class Shape(NamedTuple):
    gpu_type: str
    nodes: int
    gpus_per_node: int
    region: str | None = None
    topology: str = "fabric"  # The loosest level that will do.
    is_exclusive: bool = False
    needs_image: bool = False
    mount_id: str | None = None  # The one that holds its checkpoints.
    # For each node. None is its GPUs' share.
    millicpus: int | None = None
    memory_mib: int | None = None
    needs_network: bool = False  # A private one, which alone can turn its outbound traffic off.

    def __str__(self) -> str:
        if not self.gpus_per_node:
            return f"{self.nodes} × {(self.millicpus or 0) / 1000:g} vCPU"
        return f"{self.nodes} × {self.gpus_per_node} {self.gpu_type}"

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node

    @property
    def quota_millicpus(self) -> int:
        return quota_millicpus(self.gpus, self.nodes, self.millicpus, self.memory_mib)

    @property
    def has_asks(self) -> bool:
        return bool(self.millicpus or self.memory_mib)

    @property
    def needs_nvlink(self) -> bool:
        return self.topology == "nvlink" and self.gpus_per_node > 1


class Fleet:
    """Hosts, numbered in the order given. Of equals the first is used, so list neighbours so."""

    def __init__(self, hosts: Sequence[Host]) -> None:
        self.hosts = hosts
        self.number_of = {host.id: number for number, host in enumerate(hosts)}
        self.all_gpus = {number: (1 << host.gpus) - 1 for number, host in enumerate(hosts)}
        self.gpus_by_type = Counter[str]()
        self.hosts_by_size: dict[int, int] = defaultdict(int)
        self._areas: dict[tuple[str, str | None], int] = defaultdict(int)
        self._areas_by_shape: dict[Shape, int] = {}
        self.cold = mask_of(n for n, host in enumerate(hosts) if host.is_cold)
        self._for_images = mask_of(n for n, host in enumerate(hosts) if host.takes_images)
        self._exclusive = mask_of(n for n, host in enumerate(hosts) if host.is_exclusive)
        self._partial = mask_of(n for n, host in enumerate(hosts) if host.unpowered_gpus)
        self._with_gang_network = mask_of(
            n for n, host in enumerate(hosts) if host.has_gang_network
        )
        self._with_network = mask_of(n for n, host in enumerate(hosts) if host.has_network)
        self._index_machines()
        groups: dict[tuple[str, int, str, str | None, str | None, bool], int] = defaultdict(int)
        for number, host in enumerate(hosts):
            self.gpus_by_type[host.gpu_type] += host.gpus
            self.hosts_by_size[host.gpus] |= 1 << number
            for region in (None, host.region):
                self._areas[host.gpu_type, region] |= 1 << number
            for level, name in enumerate((host.nvlink_domain, host.leaf, "")):
                if name is not None:
                    # A job in a private network cannot reach one in its host's.
                    place = host.region, host.fabric, name, host.has_gang_network
                    groups[host.gpu_type, level, *place] |= 1 << number
        self._levels: dict[str, list[list[int]]] = {
            gpu_type: [[] for _ in LEVELS] for gpu_type in self.gpus_by_type
        }
        for (gpu_type, level, *_), members in groups.items():
            self._levels[gpu_type][level].append(members)

    def _index_machines(self) -> None:
        """Those that serve one organisation at a time."""
        machines: dict[frozenset[str], int] = defaultdict(int)
        self._kept_for: dict[str, int] = defaultdict(int)
        for number, host in enumerate(self.hosts):
            if host.machine:
                machines[host.machine] |= 1 << number
            if host.only_org_id:
                self._kept_for[host.only_org_id] |= 1 << number
        self.for_one_org = sum(machines.values())
        self.machine_of = {n: hosts for hosts in machines.values() for n in numbers_in(hosts)}
        # By the id of each node on such a machine, also one that is not in the fleet: a host there.
        self.host_beside = {
            node_id: hosts.bit_length() - 1 for ids, hosts in machines.items() for node_id in ids
        }

    def closed_to(self, org_id: str) -> int:
        """The hosts that only ever serve another organisation."""
        return sum(hosts for owner_id, hosts in self._kept_for.items() if owner_id != org_id)

    def locate(self, host_id: str, devices: Iterable[int]) -> tuple[int, int] | None:
        """The host's number and the devices that it still has, if it is in this fleet."""
        host = self.number_of.get(host_id)
        return None if host is None else (host, mask_of(devices) & self.all_gpus[host])

    def area(self, shape: Shape) -> int:
        """The hosts that could ever be one of the shape's nodes, if they are large enough."""
        hosts = self._areas_by_shape.get(shape)
        if hosts is None:
            hosts = self._areas.get((shape.gpu_type, shape.region), 0)
            hosts &= self._for_images if shape.needs_image else -1
            if shape.mount_id is not None:
                mounts = enumerate(host.mount_id for host in self.hosts)
                hosts &= mask_of(n for n, its in mounts if has_mount(its, shape.mount_id))
            if shape.needs_network:
                hosts &= self._with_gang_network if shape.nodes > 1 else self._with_network
            if shape.has_asks:
                asks = shape.millicpus, shape.memory_mib
                hosts &= mask_of(n for n, host in enumerate(self.hosts) if host.could_give(*asks))
            filled = self.hosts_by_size.get(shape.gpus_per_node, 0) & ~self._partial
            hosts &= filled if shape.is_exclusive else filled | ~self._exclusive
            self._areas_by_shape[shape] = hosts
        return hosts

    def fabric_of(self, host: int) -> int:
        fabrics = self._levels[self.hosts[host].gpu_type][-1]
        return next(members for members in fabrics if members >> host & 1)

    def beside(self, hosts: Iterable[int]) -> int:
        """The other hosts of their fabric; with none given, every host."""
        taken = mask_of(hosts)
        return self.fabric_of(taken.bit_length() - 1) & ~taken if taken else -1

    def has_room(self, host: int, gpus: int, shape: Shape) -> bool:
        """Whether these GPUs of the host can be one node of the shape."""
        if not shape.needs_nvlink:
            return gpus.bit_count() >= shape.gpus_per_node
        return any((gpus & group).bit_count() >= shape.gpus_per_node for group in self.nvlink(host))

    def nvlink(self, host: int) -> tuple[int, ...]:
        links = self.hosts[host].links
        return links[0] if links else ()

    def groups(self, shape: Shape, candidates: int) -> Iterator[list[int]]:
        """Level by level, tightest first: the candidates in each group that has enough."""
        nodes = shape.nodes
        if candidates.bit_count() < nodes:
            return
        if nodes == 1:
            yield [candidates]
            return
        for level in self._levels[shape.gpu_type][: LEVELS.index(shape.topology) + 1]:
            if found := _parts(level, candidates, nodes):
                yield found

    def only_as_a_mix(self, shape: Shape, candidates: int) -> bool:
        """Whether a gang would need hosts that have the gang network, and hosts that lack it."""
        has_both = candidates & self._with_gang_network and candidates & ~self._with_gang_network
        if not has_both or any(self.groups(shape, candidates)):
            return False
        hosts = [self.hosts[number] for number in numbers_in(candidates)]
        alike = Fleet([host._replace(has_gang_network=True) for host in hosts])
        return any(alike.groups(shape, (1 << len(alike.hosts)) - 1))

    def tightest_level(self, shape: Shape, candidates: int) -> int:
        """At which some of the candidates make a gang; past the last if none do."""
        if shape.nodes == 1:
            return 0 if candidates else len(LEVELS)
        for level, groups in enumerate(self._levels[shape.gpu_type]):
            if any((group & candidates).bit_count() >= shape.nodes for group in groups):
                return level
        return len(LEVELS)

    def gang(self, shape: Shape, candidates: int, choose: Chooser) -> list[int]:
        """Hosts from the smallest group that has enough, so that large groups stay whole."""
        if shape.nodes == 1:
            return choose(candidates, 1) if candidates else []
        for groups in self.groups(shape, candidates):
            inner_levels = self._levels[shape.gpu_type][-2::-1]
            return _fewest_parts(inner_levels, min(groups, key=int.bit_count), shape.nodes, choose)
        return []

    def pick_gpus(self, host: int, gpus: int, shape: Shape) -> tuple[int, int]:
        return host, closest_gpus(self.hosts[host].links, gpus, shape.gpus_per_node)


def _parts(groups: Iterable[int], members: int, fewest: int) -> list[int]:
    """The members in each of the groups that has at least so many."""
    return [group & members for group in groups if (group & members).bit_count() >= fewest]


def _fewest_parts(levels: list[list[int]], members: int, count: int, choose: Chooser) -> list[int]:
    """Take whole groups, largest first, and the rest from the smallest that has that many."""
    if not levels:
        return choose(members, count)
    parts = sorted(_parts(levels[0], members, 1), key=int.bit_count, reverse=True)
    gang: list[int] = []
    for place, part in enumerate(parts):
        left = count - len(gang)
        if part.bit_count() >= left:
            enough = [other for other in parts[place:] if other.bit_count() >= left]
            return gang + _fewest_parts(levels[1:], min(enough, key=int.bit_count), left, choose)
        gang += _fewest_parts(levels[1:], part, part.bit_count(), choose)
        members &= ~part
    return gang + _fewest_parts(levels[1:], members, count - len(gang), choose)


@lru_cache(maxsize=8192)
def closest_gpus(links: Links, free: int, count: int) -> int:
    """So many of a host's free GPUs, joined as closely as can be, breaking up the least."""
    for groups in links:
        free = min(_parts(groups, free, count), key=int.bit_count, default=free)
    for groups in links:
        largest = max((group & free for group in groups), key=int.bit_count, default=0)
        if 1 < largest.bit_count() < count:
            return largest | closest_gpus(links, free & ~largest, count - largest.bit_count())
    return mask_of(numbers_in(free, count))
