"""The pool of agents on the worker's own machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

from gardu.protocol.agent import CPU_TYPE
from gardu_agent.hardware import discovery
from gardu_agent.hardware.discovery import Inventory
from gardu_server.core.platform import Platform
from gardu_server.fleet import pools
from gardu_server.fleet.pools import Place
from gardu_worker import ownership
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


def define(platform: Platform, url: str, places: list[Place], runtime: str) -> None:
    """Before the worker runs, or a copy of a data folder would tend the original's agents."""
    data_dir = platform.settings.data_dir.resolve()
    spec = {"server_url": url, "runtime": runtime}
    spec |= {"folder": str(data_dir / "nodes"), "shared_dir": str(data_dir / "shared")}
    with platform.write() as tx:
        pools.define_local(tx, spec, places)


def absences(platform: Platform, places: list[Place]) -> dict[str, str]:
    """The places whose agents are not going to come up, each with the reason."""
    if places and not ownership.owns_local_agents(platform):
        return {place.name: ownership.REASON for place in places}
    with platform.read() as tx:
        return pools.local_absences(tx, places)


@contextmanager
def running(platform: Platform, places: list[Place]) -> Iterator[None]:
    """The worker starts agents in these places. This ends them afterwards."""
    spec = {"folder": str(platform.settings.data_dir.resolve() / "nodes")}
    is_owner = bool(places) and ownership.owns_local_agents(platform)
    try:
        yield
    finally:
        platform.send_task = None  # Or the reconciler would bring them back.
        if places and not is_owner:
            is_owner = ownership.owns_local_agents(platform)  # It may have taken over since.
        provider = LocalProvider(pools.Setup(pools.LOCAL, spec, {}), platform.settings)
        for end in (provider.ask_to_leave, provider.end):
            for place in places if is_owner else ():
                end(place.name)
