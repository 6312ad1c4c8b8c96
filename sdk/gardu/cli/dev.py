"""`gardu dev`: a machine to work on. Each start is a job, and a volume is its home."""

import os
import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from gardu.cli import common
from gardu.cli.access import dev_machine, open_shell
from gardu.cli.common import connect, given_fields
from gardu.cli.output import AsJson, print_json, progress_bars, show_list
from gardu.cli.run import report_waiting, variables_of
from gardu.cli.views import describe_charge, describe_price
from gardu.client.customer import Client
from gardu.errors import GarduError, InputError
from gardu.files.code_folder import choose_files, describe_left_out
from gardu.models import DevMachine, Job
from gardu.protocol.access import DEV_WORK_FOLDER
from gardu.terminal import tell
from gardu.units import format_seconds

if TYPE_CHECKING:
    from gardu.spec.job import JobSpec

app = typer.Typer()
_POLL_SECONDS = 0.2


@app.command()
def dev(
    context: typer.Context,
    folder: Annotated[
        Path | None,
        Argument(help="The folder to start with, or a machine's name. By default, this folder."),
    ] = None,
    name: Annotated[
        str | None, Option(help="The machine's name. By default, the folder's.")
    ] = None,
    gpus_per_node: Annotated[int | None, Option("--gpus", help="How many GPUs, or 0.")] = None,
    gpu_type: common.GpuType = None,
    cpus: common.Cpus = None,
    memory: common.Memory = None,
    idle_timeout: common.IdleTimeout = None,
    max_runtime: common.MaxRuntime = None,
    max_cost_idr: common.MaxCost = None,
    project: common.Project = None,
    region: Annotated[str | None, Option(help="The region, which it then stays in.")] = None,
    image: Annotated[str | None, Option(help="A container image.")] = None,
    python: Annotated[str | None, Option(help="A version of Python, such as 3.12.")] = None,
    requirements: common.Packages = None,
    volumes: common.Volumes = None,
    secrets: common.Secrets = None,
    env: common.Env = None,
    detach: Annotated[bool, Option("--detach", "-d", help="Start it, and do not enter.")] = False,
    lists: Annotated[bool, Option("--list", help="List your machines.")] = False,
    stops: Annotated[bool, Option("--stop", help="Stop it, and keep its files.")] = False,
    deletes: Annotated[bool, Option("--delete", help="Delete it, with all its files.")] = False,
    as_json: AsJson = False,
) -> None:
    """Start, resume or enter a machine to work on. Its home persists, and it stops when idle."""
    from gardu.spec.job import JobSpec

    options = given_fields(context, JobSpec) | ({"env": variables_of(env)} if env else {})
    options.pop("name", None)
    if lists + stops + deletes + bool(options) > 1:
        raise InputError("--list, --stop and --delete each go alone, with at most a machine's name")
    if deletes and not (folder or name):
        raise InputError("--delete needs the machine's name; 'gardu dev --list' shows them")
    client = connect()
    if lists:
        _list(client, as_json)
        return
    name = _machine_name(name or os.path.basename(os.path.abspath(folder or ".")))
    if stops:
        _stop(client, dev_machine(client, name))
        return
    if deletes:
        _delete(client, dev_machine(client, name))
        return
    job = _await_running(client, _start(client, name, folder, options))
    try:
        if as_json:
            print_json(job)
        elif detach or not sys.stdin.isatty():
            print(job.id)
        else:
            open_shell(job.id)
    finally:
        _tell_how_it_stops(job)


def _tell_how_it_stops(job: Job) -> None:
    idle = format_seconds(job.idle_timeout or 0)
    tell(f"{job.name} is billed until it has been idle for {idle}.")
    tell(f"Stop it now with: gardu dev {job.name} --stop")


def _machine_name(text: str) -> str:
    from gardu.spec.job import LONGEST_DEV_NAME

    name = re.sub(r"[^a-z0-9_-]+", "-", text.lower())[:LONGEST_DEV_NAME].strip("-_")
    if not name:
        raise InputError(f"{text!r} cannot name a machine; give a --name with letters or digits")
    return name


def _list(client: Client, as_json: bool) -> None:
    show_list(
        client.dev_machines(),
        as_json,
        "name state gpus volume job=job_id",
        state=lambda machine: "stopped" if machine.job.finished_at else machine.job.state,
        gpus=_describe_gpus,
        job_id=lambda machine: machine.job.id,
    )


def _describe_gpus(machine: DevMachine) -> str:
    job = machine.job
    return f"{job.gpus_per_node} {job.gpu_type}" if job.gpus_per_node else "none"


def _stop(client: Client, machine: DevMachine) -> None:
    client.cancel(machine.job.id)
    job = client.wait(machine.job.id)
    tell(f"{machine.name} is stopped. {describe_charge(job)}")
    _tell_of_trouble(client, job)
    tell(f"Get its files with: gardu volume cp {machine.volume}:/{DEV_WORK_FOLDER}/ FOLDER")


def _tell_of_trouble(client: Client, ended: Job) -> None:
    """Such as files that its node could not save, and how to fetch them."""
    if ended.reason and (ended.state == "failed" or any(client.undelivered(ended.id))):
        tell(f"{ended.id} did not end well. {ended.reason.message}")


def _delete(client: Client, machine: DevMachine) -> None:
    client.cancel(machine.job.id)
    client.wait(machine.job.id)
    client.volumes.delete(machine.volume)
    tell(f"Deleted {machine.name} and its files.")


def _start(client: Client, name: str, folder: Path | None, options: dict[str, Any]) -> Job:
    machine = next((one for one in client.dev_machines() if one.name == name), None)
    if machine is None:
        return _create(client, name, folder, options)
    job = machine.job
    while job.state == "stopping":  # Its last files must be in the volume first.
        time.sleep(_POLL_SECONDS)
        job = client.job(job.id)
    spec = _spec_with(machine, options)
    if job.finished_at is None:
        if spec.model_dump() != _spec_with(machine, {}).model_dump():
            raise InputError(
                f"{name} is running with other options; first stop it: gardu dev {name} --stop"
            )
        return job
    _tell_of_trouble(client, job)
    tell(f"Resuming {name}: {describe_price(client.estimate(spec))}")
    tell("It has the files that you left in it. Nothing is copied from here again.")
    return client.submit(spec, idempotency_key=f"dev:{job.id}")  # Two commands start one job.


def _create(client: Client, name: str, folder: Path | None, options: dict[str, Any]) -> Job:
    from gardu.spec.loading import build_spec

    source = _folder_to_copy(folder)
    member_id = str(client.me().member_id)
    home_name = f"dev-{name}-{member_id[-8:]}"
    volumes = [home_name, *options.get("volumes", [])]
    spec = build_spec(options | {"name": name, "kind": "dev", "volumes": volumes})
    # Its home is not there yet, and a machine that cannot run should not leave one behind.
    price = client.estimate(build_spec(options | {"command": "true", "idle_timeout": None}))
    tell(f"Starting {name}: {describe_price(price)}")
    home = next((volume for volume in client.volumes if volume.name == home_name), None)
    home = home or client.volumes.create(home_name, region=price.region, private=True)
    if home.private_member_id != member_id:  # A colleague may have put a ~/.bashrc there.
        raise InputError(f"the volume {home_name} is not your own; give the machine another --name")
    tell(f"Its home is the volume {home_name}, which only you and the owners can use.")
    if source:
        _copy(client, source, home_name)
    return client.submit(spec, idempotency_key=f"dev:{home.id}")


def _spec_with(machine: DevMachine, options: dict[str, Any]) -> "JobSpec":
    from gardu.spec.loading import build_spec

    given = dict(machine.spec)
    has_gpus = bool(machine.job.gpus_per_node)
    if bool(options.get("gpus_per_node", has_gpus)) != has_gpus:
        for field in "gpu_type", "cpus", "memory":  # The server chose them for the other sort.
            given.pop(field, None)
    given |= options
    given["env"] = machine.spec.get("env", {}) | options.get("env", {})
    if "volumes" in options:
        given["volumes"] = [machine.volume, *options["volumes"]]
    return build_spec(given)


def _folder_to_copy(given: Path | None) -> Path | None:
    folder = (given or Path()).resolve()
    if not folder.is_dir():
        raise InputError(f"{given} is not a folder, nor a machine in 'gardu dev --list'")
    if not Path.home().resolve().is_relative_to(folder):
        return folder
    if given:
        raise InputError(f"{folder} holds your home and its keys; name a project's folder")
    tell(f"{folder} holds your home and its keys, so it is not copied.")
    return None


def _copy(client: Client, folder: Path, volume: str) -> None:
    """The files that `gardu run` would send, and git's own. None replaces one that is there."""
    left_out = choose_files(folder).left_out
    present = {
        folder / Path(entry.path).relative_to(DEV_WORK_FOLDER)
        for entry in client.volumes.entries(volume, DEV_WORK_FOLDER)
        if entry.kind != "folder"
    }
    if present:
        tell("It has files already. They stay as they are, and only the others are copied.")
    skipped = present | {folder / name for name in left_out}

    def includes(path: Path) -> bool:
        return not (path in skipped or path.is_socket() or path.is_fifo())

    with progress_bars() as bars:
        client.volumes.upload(
            folder, volume, DEV_WORK_FOLDER, on_progress=bars, keep_links=True, includes=includes
        )
    if left_out:
        tell(describe_left_out(left_out))


def _await_running(client: Client, job: Job) -> Job:
    try:
        report_waiting(client, job)
        while job.state != "running" and job.finished_at is None:
            time.sleep(_POLL_SECONDS)
            job = client.job(job.id)
    except KeyboardInterrupt:
        _tell_how_it_stops(job)
        raise typer.Exit(130) from None
    if job.finished_at:
        raise GarduError(
            f"{job.id} {job.state}" + (f": {job.reason.message}" if job.reason else "")
        )
    return job
