"""`gardu agent` and `gardu doctor`. Each imports what it needs only when it runs."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from gardu.cli import extras
from gardu.cli.output import AsJson
from gardu.errors import GarduError, InputError
from gardu.terminal import plain

SharedDir = Annotated[
    Path | None, typer.Option(help="A file system that all nodes share, for checkpoints.")
]


def register(app: typer.Typer, admin: typer.Typer) -> None:
    for command in (agent, doctor):
        app.command(rich_help_panel="Run the platform")(command)


def _require_agent() -> None:
    if sys.platform != "linux":
        raise GarduError("an agent runs only on Linux")
    extras.require("agent")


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
    gpu_type: Annotated[
        str | None, typer.Option(help="Which to offer, on a machine that has several.")
    ] = None,
    cpus: Annotated[
        float | None,
        typer.Option(help="Cores for all its jobs. By default all, less one if there are over 8."),
    ] = None,
    memory: Annotated[
        str | None, typer.Option(help="For all its jobs, such as 480GiB. By default, 90%.")
    ] = None,
    spare_cpus: Annotated[
        float,
        typer.Option(min=0, max=10**5, help="Cores beside those, for jobs with no GPU alone."),
    ] = 0,
    spare_memory: Annotated[
        str | None, typer.Option(help="Memory beside that, for jobs with no GPU alone.")
    ] = None,
    shared_dir: SharedDir = None,
    runtime: Annotated[
        str | None,
        typer.Option(help="container, sandbox or process. By default, one that isolates."),
    ] = None,
    expose: Annotated[
        list[Path] | None, typer.Option(help="A folder that every job may read. Repeatable.")
    ] = None,
    cache_dir: Annotated[
        Path | None,
        typer.Option(
            help="For volumes, models and compiled code, on a local disk. By default, in the "
            "data folder."
        ),
    ] = None,
    cache_gb: Annotated[
        float | None, typer.Option(min=0, help="The cache's bound. By default, half of its disk.")
    ] = None,
    packages_dir: Annotated[
        Path | None, typer.Option(help="For jobs' packages. By default, in the data folder.")
    ] = None,
    packages_gb: Annotated[
        float | None,
        typer.Option(min=0, help="The bound of the cached packages. By default, 5% of their disk."),
    ] = None,
    scratch_gb: Annotated[
        float | None,
        typer.Option(
            help="The disk that jobs share by their GPUs. By default, 90% of what is free in the "
            "data folder, less the cache's part."
        ),
    ] = None,
    disk_share: Annotated[
        float,
        typer.Option(
            min=0, max=1, help="Its part of that default, if several agents use the same disk."
        ),
    ] = 1,
    address: Annotated[
        str | None, typer.Option(help="The IP address at which other nodes reach this one.")
    ] = None,
) -> None:
    """Join this machine to the fleet and run its jobs."""
    _require_agent()
    import asyncio
    import shutil
    import socket

    import structlog

    from gardu import service_log
    from gardu.client.transport import Transport
    from gardu.parsing import parse_memory_mib
    from gardu.protocol.agent import CPU_TYPE, Protection, Spare
    from gardu.units import format_bytes
    from gardu_agent import protections, runtimes
    from gardu_agent.attempts import ending
    from gardu_agent.connection import joining
    from gardu_agent.connection.agent import Agent
    from gardu_agent.hardware import discovery
    from gardu_agent.health import self_test
    from gardu_agent.limits import resources, scratch
    from gardu_agent.node import Node
    from gardu_agent.storage.cache import Cache
    from gardu_agent.storage.package_cache import PackageCache
    from gardu_agent.storage.workspace import make_passable

    service_log.configure(form=os.environ.get("GARDU_LOG_FORMAT"))
    log = structlog.get_logger()
    data_dir, name = data_dir.resolve(), name or socket.gethostname()
    shared_dir = shared_dir and shared_dir.resolve()
    cache_dir = (cache_dir or data_dir / "cache").resolve()
    packages_dir = (packages_dir or data_dir / "packages").resolve()
    exposed = [folder.absolute() for folder in expose or ()]
    for folder in exposed:
        if not folder.exists():
            raise InputError(f"--expose: {folder} does not exist")
    try:
        memory_mib = None if memory is None else parse_memory_mib(memory)
    except InputError as error:
        raise InputError(f"--memory: {error}") from None
    try:
        spare_mib = 0 if spare_memory is None else parse_memory_mib(spare_memory)
    except InputError as error:
        raise InputError(f"--spare-memory: {error}") from None
    spare = Spare.model_construct(cpus=spare_cpus, memory_mib=spare_mib)  # The next line checks.
    limits = resources.beside(spare, resources.of_this_process(), cpus, memory_mib)
    hidden = [*filter(None, (data_dir, shared_dir, cache_dir, packages_dir))]
    chosen = runtimes.choose(runtime, exposed, hidden=hidden)
    inventory = discovery.Inventory(CPU_TYPE, slots or 0)
    if not slots:
        inventory = discovery.choose(discovery.discover(), gpu_type)
        self_test.require_gpu_access(chosen, inventory)
    joining.claim_data_dir(data_dir, is_passable=chosen.name == "pod")
    credential = joining.join(url, data_dir, name, token)
    scratch.remove_probes(data_dir)
    missing = protections.find_missing(chosen, data_dir)
    if chosen.is_isolated:
        log.info(f"Jobs are kept apart by the {chosen.name} runtime.")
        for lack in missing:
            text = f"This node serves one organisation at a time: {lack.reason}."
            log.warning(text, lacks=lack.protection.value, fix=str(lack.fix))
    else:
        log.warning(
            "The process runtime does not isolate jobs: let only trusted users run them here."
        )
    if shared_dir is None:
        log.info("Without --shared-dir, each job gets its own copy of a volume, kept in step.")
    make_passable(cache_dir)
    cache_bytes = shutil.disk_usage(cache_dir).total // 2 if cache_gb is None else cache_gb * 10**9
    cache = Cache(cache_dir, round(cache_bytes))
    packages = PackageCache.at(packages_dir, packages_gb)
    chosen.keep_image_records(data_dir / "images")
    server = Transport(url, credential, timeout_seconds=30)
    node = Node(
        name,
        data_dir,
        shared_dir,
        packages,
        cache,
        inventory,
        chosen,
        server,
        missing,
        limits,
        address,
        spare=spare,
    )
    if node.has(Protection.SCRATCH):
        total_bytes = scratch.total_bytes(data_dir, cache, scratch_gb, disk_share)
        node.scratch = scratch.ScratchDisks(data_dir, total_bytes, inventory.count)
        size = format_bytes(node.scratch.limit_bytes(1))
        log.info(f"A job has {size} of scratch disk for each GPU or slot.")
    elif scratch_gb is not None:
        raise InputError("--scratch-gb: this node cannot limit a job's disk; see 'gardu doctor'")
    try:
        asyncio.run(Agent(node).serve())
    finally:
        ending.unmount_disks(node)


def doctor(
    url: Annotated[str | None, typer.Option(envvar="GARDU_URL", help="The server.")] = None,
    data_dir: Annotated[Path, typer.Option(help="The agent's.")] = Path(),
    shared_dir: SharedDir = None,
    memory_test: Annotated[
        bool, typer.Option("--memory-test", help="Also fill each GPU's memory; for an idle node.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check this machine as a node, and say how to fix each finding. Exits 1 on a failure."""
    _require_agent()
    from gardu import service_log
    from gardu.urls import checked_url
    from gardu_agent.health.doctor import check_disk, check_machine, check_server

    service_log.configure("error", "text")
    findings = list(check_machine(data_dir, tests_memory=memory_test))
    findings += [check_disk(folder.resolve()) for folder in (data_dir, shared_dir) if folder]
    if url:
        findings.append(check_server(checked_url(url)))
    if as_json:
        print(json.dumps([finding._asdict() for finding in findings], indent=2))
    else:
        for level, text, fix in findings:
            print(plain(f"{level:8} {text}" + (f"\n{'':8} Fix: {fix}" if fix else "")))
    raise typer.Exit(any(finding.level == "failure" for finding in findings))
