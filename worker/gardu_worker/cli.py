"""`gardu up`, `gardu worker` and `gardu demo`. Each imports what it needs only when it runs."""

from typing import Annotated

import typer

from gardu.cli import extras
from gardu.terminal import tell
from gardu_server.app.cli import PANEL, DatabaseUrl, DataDir, RedisUrl, open_for_command

Slots = Annotated[
    int | None, typer.Option(min=1, max=1024, help="Give each node so many `cpu` slots, not GPUs.")
]
Runtime = Annotated[
    str | None,
    typer.Option(
        envvar="GARDU_RUNTIME", help="container, sandbox or process. By default, the first to work."
    ),
]


def register(app: typer.Typer, admin: typer.Typer) -> None:
    for command in (demo, up, worker):
        app.command(rich_help_panel=PANEL)(command)


def demo() -> None:
    """Train on two local nodes through the REST API, and print the bill."""
    extras.require("server", "train")
    from gardu_worker.demo import run_demo

    run_demo()


def up(
    data_dir: DataDir = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8470,
    nodes: Annotated[
        int | None, typer.Option(min=0, max=64, help="By default 1 with GPUs, else 2.")
    ] = None,
    slots: Slots = None,
    runtime: Runtime = None,
    database_url: DatabaseUrl = None,
    redis_url: RedisUrl = None,
) -> None:
    """Run the whole platform and local nodes in the foreground, on loopback."""
    with open_for_command(
        migrate=True, data_dir=data_dir, database_url=database_url, redis_url=redis_url
    ) as platform:
        from gardu_worker import embedded, local_pool

        node_specs = local_pool.local_nodes(nodes, slots)
        chosen = _runtime(runtime, falls_back=True) if node_specs else ""
        embedded.up(platform, port, node_specs, chosen, chosen == "process" and not runtime)


def worker(
    nodes: Annotated[int, typer.Option(min=0, max=64, help="Agents to run on this machine.")] = 0,
    slots: Slots = None,
    runtime: Runtime = None,
    url: Annotated[
        str, typer.Option(envvar="GARDU_URL", help="The API, for those agents.")
    ] = "http://127.0.0.1:8470",
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
    redis_url: RedisUrl = None,
) -> None:
    """Schedule jobs, provision nodes and launch attempts."""
    with open_for_command(
        needs_redis=True,
        is_service=True,
        data_dir=data_dir,
        database_url=database_url,
        redis_url=redis_url,
    ) as platform:
        from structlog import get_logger

        from gardu_server.core.process import idle_until, stop_requests
        from gardu_server.ops.backup import recovery
        from gardu_server.ops.monitoring import listening
        from gardu_worker import local_pool, service

        node_specs = local_pool.local_nodes(nodes, slots)
        with stop_requests() as stop, recovery.watching(platform):
            if node_specs:
                local_pool.define(platform, url, node_specs, _runtime(runtime, falls_back=False))
            for name, reason in local_pool.unavailable_nodes(platform, node_specs).items():
                get_logger().warning("a node is not started", node=name, reason=str(reason))
            with (
                service.running(platform),
                local_pool.running(platform, node_specs),
                listening(platform.settings),
            ):
                idle_until(stop, "the worker is running")


def _runtime(name: str | None, *, falls_back: bool) -> str:
    from gardu_agent import runtimes

    try:
        return runtimes.choose(name).name
    except runtimes.Unusable as error:
        if name or not falls_back:
            raise
        tell(f"Falling back to the process runtime: {error.reason}.")
        return "process"
