"""Commands that get into a running job: `exec`, `ssh`, `ssh-config` and `forward`."""

import os
import shlex
import socket
import sys
import time
from contextlib import ExitStack
from typing import Annotated

import typer
from typer import Argument, Option

from gardu.cli.common import connect, resolve_job
from gardu.cli.jobs import JobId
from gardu.client.customer import Client
from gardu.errors import GarduError, InputError
from gardu.models import DevMachine, Job
from gardu.terminal import tell

app = typer.Typer()
Node = Annotated[int, Option(min=0, help="Which of the job's nodes, counted from 0.")]
NodeTimeout = Annotated[
    int, Option("--timeout", min=1, max=3600, help="Seconds to wait for a node's answer.")
]

_PLACING_SECONDS = 3  # A job that has just been submitted is queued for a moment.
_IN_JOB_FOLDER = 'cd "$GARDU_WORK_DIR"'


def running_job(client: Client, job_id: str) -> Job:
    """It waits for a job that is starting, but not for one that is in the queue."""
    job = client.job(resolve_job(client, job_id))
    began, has_told = time.monotonic(), False
    while job.state in ("queued", "provisioning", "starting"):
        if time.monotonic() - began > _PLACING_SECONDS:
            if job.state == "queued" and job.reason:  # Until then, the scheduler has not seen it.
                why = job.reason.message
                raise GarduError(f"{job.id} is queued, so it is not running yet. {why}")
            if not has_told:
                tell(f"Waiting for {job.id} to start.")
            has_told = True
        time.sleep(0.2)
        job = client.job(job.id)
    return job


def dev_machine(client: Client, name: str) -> DevMachine:
    for machine in client.dev_machines():
        if machine.name == name:
            return machine
    raise InputError(f"you have no dev machine named {name}; 'gardu dev --list' shows them")


def listen_locally(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InputError(f"cannot listen on port {port}: {os.strerror(error.errno or 0)}") from None


@app.command(name="exec")
def exec_(
    job_id: JobId,
    command: Annotated[list[str], Argument(help="The command and its arguments, after `--`.")],
    node: Node = 0,
    has_terminal: Annotated[bool, Option("--tty", "-t", help="Give it a terminal.")] = False,
) -> None:
    """Run a command inside a running job, and exit with its status."""
    _run_session(job_id, node, f"exec {shlex.join(command)}", has_terminal=has_terminal)


@app.command()
def ssh(job_id: JobId, node: Node = 0) -> None:
    """Open a shell inside a running job."""
    open_shell(job_id, node)


def open_shell(job_id: str, node: int = 0) -> None:
    _run_session(job_id, node, 'exec "$SHELL"', has_terminal=sys.stdin.isatty())


def _run_session(job_id: str, node: int, shell_line: str, *, has_terminal: bool) -> None:
    import asyncio

    from gardu.client import session

    client = connect()
    job = running_job(client, job_id)

    async def run() -> int:
        async with client.link_to(job.id, node) as link:
            line = f"{_IN_JOB_FOLDER}; {shell_line}"
            return await session.run(link, line, has_terminal=has_terminal)

    raise typer.Exit(asyncio.run(run()))


@app.command()
def ssh_config(job_id: JobId) -> None:
    """Print the OpenSSH configuration for `ssh`, `scp`, `rsync` and VS Code."""
    client = connect()
    job = client.job(resolve_job(client, job_id))
    targets_by_host = {f"{job.id} {job.id}-0": [job.id, "--node=0"]}
    targets_by_host |= {f"{job.id}-{n}": [job.id, f"--node={n}"] for n in range(1, job.nodes)}
    if job.kind == "dev" and any(one.job.id == job.id for one in client.dev_machines()):
        targets_by_host[f"{job.name}.gardu"] = [job.name, "--dev"]  # The same at every start.
    for host, target in targets_by_host.items():
        # Without -P, a file such as queue.py in the folder where `ssh` is run would be imported.
        proxy = [sys.executable, "-P", "-m", "gardu", "ssh-proxy", *target, f"--url={client.url}"]
        print(f"Host {host}")
        print(f"    ProxyCommand {shlex.join(proxy).replace('%', '%%')}")
        print("    User gardu")
        print("    # The server's certificate vouches for the job, whose key is new at each start.")
        print("    StrictHostKeyChecking no")
        print("    UserKnownHostsFile /dev/null")
        print("    LogLevel ERROR")
        print()


@app.command(hidden=True)
def ssh_proxy(
    job_id: JobId,
    url: Annotated[str, Option(help="The server's address.")],
    node: Node = 0,
    is_dev: Annotated[bool, Option("--dev", help="It is a dev machine's name.")] = False,
) -> None:
    """Carry OpenSSH's connection, as the `ProxyCommand` that `ssh-config` prints."""
    import asyncio

    from gardu.client.stdio import StdioChannel
    from gardu.protocol.access import SSH
    from gardu.protocol.splicing import splice

    async def carry(client: Client) -> None:
        job = running_job(client, _started_job_id(client, job_id) if is_dev else job_id)
        async with client.link_to(job.id, node) as link:
            stream, _ = await link.open(SSH)
            await splice(StdioChannel(), stream)

    if os.environ.get("GARDU_URL", url).strip().rstrip("/") != url:
        raise InputError(f"this job is at {url}, and GARDU_URL names another server")
    with Client(url) as client:
        asyncio.run(carry(client))


def _started_job_id(client: Client, name: str) -> str:
    """It does not resume the machine, or an editor that reconnects would never let it rest."""
    job = dev_machine(client, name).job
    if job.finished_at:
        raise GarduError(f"{name} is stopped; resume it with: gardu dev {name}")
    return job.id


@app.command()
def forward(
    job_id: JobId,
    ports: Annotated[
        list[str],
        Argument(metavar="LOCAL:REMOTE...", help="Such as 8080:6006, or 6006 for the same port."),
    ],
    node: Node = 0,
) -> None:
    """Carry ports on this machine to a running job's, until you stop it or the job ends."""
    import asyncio

    from gardu.protocol.access import port_target
    from gardu.protocol.splicing import until_first_ends

    pairs = [_port_pair(text) for text in ports]
    client = connect()

    async def carry(job: Job, listeners: list[tuple[socket.socket, int]]) -> None:
        async with client.link_to(job.id, node) as link:
            await link.connect()
            for listener, remote in listeners:
                local = listener.getsockname()[1]
                print(f"localhost:{local} leads to port {remote} of {job.id}", flush=True)
            forwards = [link.forward(one, port_target(remote), tell) for one, remote in listeners]
            await until_first_ends(link.until_job_ends(), *forwards)
        tell(f"{job.id} has ended.")

    with ExitStack() as exits:
        listeners = [(exits.enter_context(listen_locally(own)), remote) for own, remote in pairs]
        asyncio.run(carry(running_job(client, job_id), listeners))


def _port_pair(text: str) -> tuple[int, int]:
    parts = [part.strip() for part in text.split(":")]
    if len(parts) <= 2 and all(part.isdecimal() and len(part) <= 5 for part in parts):
        local, remote = int(parts[0]), int(parts[-1])
        if local < 2**16 and 0 < remote < 2**16:
            return local, remote
    raise InputError(f"{text!r} is not LOCAL:REMOTE, two ports up to 65535 such as 8080:6006")
