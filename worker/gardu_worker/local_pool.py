"""The pool of agents on the worker's own machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

from gardu.protocol import CPU_TYPE
from gardu_agent.hardware import discovery
from gardu_agent.hardware.discovery import Inventory
from gardu_server.core.platform import Platform
from gardu_server.fleet import pools
from gardu_server.fleet.pools import Place
from gardu_worker.providers.local import LocalProvider

DEFAULT_SLOTS = 2


def divide(found: list[Inventory], nodes: int | None, slots: int | None) -> list[Place]:
    """Deal the GPUs out between the nodes; with too few, or with `slots`, give `cpu` slots.

    A node has one type, so there are never fewer nodes than types.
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
    return [
        Place(f"local-{n}", gpu_type, gpus, {"gpu_type": gpu_type, "env": env})
        for n, (gpu_type, gpus, env) in enumerate(shares)
    ]


def places_here(nodes: int | None, slots: int | None) -> list[Place]:
    return divide([] if nodes == 0 or (nodes and slots) else discovery.discover(), nodes, slots)


@contextmanager
def running(platform: Platform, url: str, places: list[Place], runtime: str) -> Iterator[None]:
    """Have the worker start agents in these places, and end them afterwards."""
    data_dir = platform.settings.data_dir.resolve()
    spec = {"server_url": url, "runtime": runtime}
    spec |= {"folder": str(data_dir / "nodes"), "shared_dir": str(data_dir / "shared")}
    with platform.write() as tx:
        pools.define_local(tx, spec, places)
    try:
        yield
    finally:
        platform.send_task = None  # Or the reconciler would bring them back.
        provider = LocalProvider(pools.Setup(pools.LOCAL, spec, {}), platform.settings)
        for end in (provider.ask_to_leave, provider.end):
            for place in places:
                end(place.name)
