"""`gardu agent`. It imports what it needs only when it runs."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from gardu.cli import extras
from gardu.cli.output import tell
from gardu.errors import GarduError


def register(app: typer.Typer, admin: typer.Typer) -> None:
    app.command(rich_help_panel="Run the platform")(agent)


def agent(
    url: Annotated[str, typer.Option(envvar="GARDU_URL", help="The server.")],
    data_dir: Annotated[Path, typer.Option(help="Holds this node's credential and its jobs.")],
    token: Annotated[
        str, typer.Option(envvar="GARDU_JOIN_TOKEN", help="Needed only the first time.")
    ] = "",
    name: Annotated[str | None, typer.Option(help="By default, the host name.")] = None,
    slots: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Offer `cpu` slots, not GPUs.")
    ] = None,
    shared_dir: Annotated[
        Path | None, typer.Option(help="A file system that all nodes share, for checkpoints.")
    ] = None,
    runtime: Annotated[str, typer.Option(help="How jobs are kept apart.")] = "process",
    address: Annotated[
        str | None, typer.Option(help="The IP address at which other nodes reach this one.")
    ] = None,
) -> None:
    """Join this machine to the fleet and run its jobs."""
    if sys.platform != "linux":
        raise GarduError("an agent runs only on Linux")
    extras.require("agent")
    import asyncio
    import socket

    from gardu import service_log
    from gardu.protocol import CPU_TYPE
    from gardu.transport import Transport
    from gardu_agent import gpus, identity, runtimes
    from gardu_agent.agent import Agent
    from gardu_agent.node import Node

    service_log.configure()
    chosen_runtime = runtimes.by_name(runtime)
    inventory = gpus.Inventory(CPU_TYPE, slots) if slots else gpus.inventory(gpus.discover())
    data_dir, name = data_dir.resolve(), name or socket.gethostname()
    identity.claim_data_dir(data_dir)
    credential = identity.credential_in(data_dir)
    server = Transport(url, credential, timeout_seconds=30)
    identity.join(server, data_dir, name, token, credential)
    tell("The process runtime does not isolate jobs: let only trusted users run them here.")
    if shared_dir is None:
        tell("Without --shared-dir, other nodes cannot see this node's checkpoints.")
    shared_dir = (shared_dir or data_dir / "shared").resolve()
    node = Node(name, data_dir, shared_dir, inventory, chosen_runtime, server, address)
    asyncio.run(Agent(node, credential).serve())
