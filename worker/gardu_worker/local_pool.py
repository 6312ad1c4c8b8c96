"""The pool of agents on the worker's own machine."""

from collections.abc import Iterator
from contextlib import contextmanager

from gardu.protocol import CPU_TYPE
from gardu_agent import gpus
from gardu_server.core.platform import Platform
from gardu_server.fleet import pools
from gardu_server.fleet.pools import Machine
from gardu_worker.providers.local import LocalProvider

POOL = "local"
DEFAULT_SLOTS = 2


def divide(found: list[gpus.Gpu], nodes: int | None, slots: int | None) -> list[Machine]:
    """Deal the GPUs out between the nodes; with too few, or with `slots`, give `cpu` slots."""
    nodes = (1 if found else 2) if nodes is None else nodes
    if slots or len(found) < nodes:
        slots = slots or DEFAULT_SLOTS
        return [Machine(f"local-{n}", CPU_TYPE, slots, {"slots": slots}) for n in range(nodes)]
    # Neighbours stay together, since they are the likeliest to share a link.
    shares = [found[n * len(found) // nodes : (n + 1) * len(found) // nodes] for n in range(nodes)]
    return [
        Machine(f"local-{n}", share.gpu_type, share.count, {"uuids": share.uuids})
        for n, share in enumerate(map(gpus.inventory, shares))
    ]


def machines_here(nodes: int | None, slots: int | None) -> list[Machine]:
    return divide([] if nodes == 0 or (nodes and slots) else gpus.discover(), nodes, slots)


@contextmanager
def running(platform: Platform, url: str, machines: list[Machine]) -> Iterator[None]:
    """Have the worker provision these machines, and end their agents afterwards."""
    data_dir = platform.settings.data_dir.resolve()
    config = {"url": url, "folder": str(data_dir / "nodes"), "shared_dir": str(data_dir / "shared")}
    with platform.write() as tx:
        pools.define(tx, POOL, "local", config, machines)
    try:
        yield
    finally:
        platform.send_task = None  # Or the reconciler would bring them back.
        provider = LocalProvider(**config)
        for end in (provider.ask_to_leave, provider.destroy):
            for machine in machines:
                end(machine.name)
