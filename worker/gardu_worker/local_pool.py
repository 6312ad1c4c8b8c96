"""The pool of agents on the worker's own machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from gardu.files.private import write_private
from gardu.messages import Message
from gardu.protocol.agent import CPU_TYPE
from gardu_agent.hardware import discovery
from gardu_agent.hardware.discovery import Inventory
from gardu_agent.limits import resources
from gardu_agent.limits.resources import Limits
from gardu_server.core.platform import Platform
from gardu_server.core.recovery import timelines
from gardu_server.fleet import pools
from gardu_server.fleet.pools import NodeSpec
from gardu_worker.providers.local import LocalProvider

DEFAULT_SLOTS = 2
NOT_IN_CHARGE = Message("fleet.not_in_charge")
_OWNER_FILE = ".database"


def divide(found: list[Inventory], nodes: int | None, slots: int | None) -> list[NodeSpec]:
    """Divide the GPUs between the nodes; with too few, or with `slots`, give `cpu` slots.

    A node has one type, so there are never fewer nodes than types. Processors, memory and disk are
    divided as the GPUs are.
    """
    nodes = (1 if found else 2) if nodes is None else nodes
    shares: list[tuple[str, int, dict[str, str]]] = []
    if slots or not nodes or sum(kind.count for kind in found) < nodes:
        shares = [(CPU_TYPE, slots or DEFAULT_SLOTS, {})] * nodes
    else:
        parts = [1] * len(found)
        while sum(parts) < nodes:
            parts[max(range(len(found)), key=lambda n: found[n].count / parts[n])] += 1
        for kind, count in zip(found, parts, strict=True):
            # Neighbours stay together, since they are the likeliest to share a link.
            for start, end in pairwise(n * kind.count // count for n in range(count + 1)):
                env = kind.vendor.environment(kind.gpus[start:end]) if kind.vendor else {}
                shares.append((kind.gpu_type, end - start, env))
    machine = resources.of_node(resources.of_this_process())
    all_gpus = sum(gpus for _, gpus, _ in shares)
    specs = []
    for number, (gpu_type, gpus, env) in enumerate(shares):
        part = resources.share_of(machine, gpus / all_gpus)
        options = [f"--cpus={part.cpus}", f"--memory={part.memory_mib}MiB"]
        options.append(f"--disk-share={gpus / all_gpus}")
        if gpu_type == CPU_TYPE:
            options += _spare_options(part, machine)
        details = {"gpu_type": gpu_type, "env": env, "options": options}
        specs.append(NodeSpec(f"local-{number}", gpu_type, gpus, details))
    return specs


def _spare_options(part: Limits, machine: Limits) -> list[str]:
    """Slots overbook the machine anyway, so a job with no GPU may share the other nodes' part."""
    cpus = min(part.cpus, round(machine.cpus - part.cpus, 3))
    memory_mib = min(part.memory_mib // 4, machine.memory_mib - part.memory_mib)
    return [f"--spare-cpus={cpus}", f"--spare-memory={memory_mib}MiB"] if cpus > 0 else []


def local_nodes(nodes: int | None, slots: int | None) -> list[NodeSpec]:
    return divide([] if nodes == 0 or (nodes and slots) else discovery.discover(), nodes, slots)


def define(
    platform: Platform,
    url: str,
    node_specs: list[NodeSpec],
    runtime: str,
    is_fallback: bool = False,
) -> None:
    """Before the worker runs, or a copy of a data folder would manage the original's agents."""
    data_dir = platform.settings.data_dir.resolve()
    spec = {"server_url": url, "runtime": runtime}
    spec |= {"folder": str(data_dir / "nodes"), "shared_dir": str(data_dir / "shared")}
    with platform.write() as tx:
        pools.define_local(tx, spec, node_specs, is_for_first_org=is_fallback)


def owns_local_agents(platform: Platform) -> bool:
    """A copy runs agents of its own, unless their folder is the original's."""
    with platform.read() as tx:
        folder, fingerprint = Path(pools.local_folder(tx)), timelines.fingerprint(tx)
    file = folder / _OWNER_FILE
    owner = file.read_text() if file.exists() else None
    if owner == fingerprint:
        return True
    settings = platform.settings
    is_beside_database = not settings.database_url and folder.parent == settings.data_dir.resolve()
    if owner is None or is_beside_database or timelines.is_in_charge(platform):
        write_private(file, fingerprint)
        return True
    return False


def unavailable_nodes(platform: Platform, node_specs: list[NodeSpec]) -> dict[str, Message]:
    """Those whose agents are not going to come up, each with the reason."""
    if node_specs and not owns_local_agents(platform):
        return {node.name: NOT_IN_CHARGE for node in node_specs}
    with platform.read() as tx:
        return pools.unavailable_local_nodes(tx, node_specs)


@contextmanager
def running(platform: Platform, node_specs: list[NodeSpec]) -> Iterator[None]:
    """The worker starts agents for these nodes. This ends them afterwards."""
    spec = {"folder": str(platform.settings.data_dir.resolve() / "nodes")}
    was_owner = bool(node_specs) and owns_local_agents(platform)
    try:
        yield
    finally:
        platform.send_task = None  # Or the reconciler would bring them back.
        # It may have taken over since it started.
        if was_owner or (node_specs and owns_local_agents(platform)):
            config = pools.ProviderConfig(pools.LOCAL, spec, {})
            provider = LocalProvider(config, platform.settings)
            for node in node_specs:
                provider.terminate(node.name)  # All first, so that their grace periods overlap.
            for node in node_specs:
                provider.end(node.name)
