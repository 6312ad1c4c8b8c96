"""`gardu notebook`: JupyterLab as a job, opened through a port on this machine."""

import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote, urlsplit

import typer
from typer import Argument, Option

from gardu.cli.access import listen_locally
from gardu.cli.common import (
    Cpus,
    GpuType,
    IdleTimeout,
    MaxCost,
    MaxRuntime,
    Memory,
    Packages,
    Project,
    Secrets,
    Volumes,
    given_fields,
    resolve_job,
)
from gardu.cli.run import report_waiting, with_code
from gardu.cli.views import describe_charge, describe_price
from gardu.client.customer import Client
from gardu.errors import GarduError, InputError
from gardu.models import Job
from gardu.terminal import tell

if TYPE_CHECKING:
    from gardu.client.job_link import JobLink

app = typer.Typer()
_POLL_SECONDS = 0.5


@app.command()
def notebook(
    context: typer.Context,
    folder: Annotated[Path | None, Argument(help="A folder of files to start with.")] = None,
    gpus_per_node: Annotated[int | None, Option("--gpus", help="How many GPUs.")] = None,
    gpu_type: GpuType = None,
    cpus: Cpus = None,
    memory: Memory = None,
    idle_timeout: IdleTimeout = None,
    max_runtime: MaxRuntime = None,
    max_cost_idr: MaxCost = None,
    project: Project = None,
    image: Annotated[str | None, Option(help="A container image that has Python.")] = None,
    requirements: Packages = None,
    volumes: Volumes = None,
    secrets: Secrets = None,
    job: Annotated[str | None, Option(help="Open the notebook with this name or id again.")] = None,
    port: Annotated[int, Option(min=0, max=65535, help="The local port; 0 picks a free one.")] = 0,
    browser: Annotated[bool, Option(help="On a terminal, open it in a browser.")] = True,
) -> None:
    """Start JupyterLab on a GPU. It stops when it is idle."""
    from gardu.spec.job import JobSpec
    from gardu.spec.loading import build_spec

    given = given_fields(context, JobSpec) | ({"code": str(folder.absolute())} if folder else {})
    if job and given:
        raise InputError("--job opens a notebook as it is; leave the other options out")
    with listen_locally(port) as listener, Client() as client:
        if job is None:
            spec = build_spec({"name": "notebook", "kind": "notebook"} | given)
            price = client.estimate(spec)
            job = client.submit(with_code(client, spec, Path()) if folder else spec).id
            tell(f"Submitted {job}: {describe_price(price)}")
        else:
            job = resolve_job(client, job)
            if client.job(job).kind != "notebook":
                raise InputError(f"--job: {job} is not a notebook")
        try:
            ended = _forward_port(client, job, listener, browser and sys.stdout.isatty())
        except KeyboardInterrupt:
            tell("\nThe notebook goes on, and is billed, until it is idle.")
            tell(f"Open it with: gardu notebook --job {job}\nStop it with: gardu cancel {job}")
            raise typer.Exit(130) from None
    tell(f"{job} {ended.state}" + (f": {ended.reason.message}" if ended.reason else ""))
    tell(describe_charge(ended))
    tell(f"Get its files with: gardu download {job}")
    raise typer.Exit(ended.state == "failed")


def _forward_port(client: Client, job_id: str, listener: socket.socket, opens_browser: bool) -> Job:
    import asyncio
    import webbrowser

    from gardu.protocol.access import SERVICE
    from gardu.protocol.splicing import until_first_ends

    # Cookies ignore ports, so a notebook must not share even a host with a local dashboard.
    host = "127.0.0.1" if urlsplit(client.url).hostname == "localhost" else "localhost"

    def announce(token: str) -> None:
        url = f"http://{host}:{listener.getsockname()[1]}/lab?token={quote(token, safe='')}"
        tell("JupyterLab is ready. Keep this command running, and open:")
        print(url, flush=True)
        if opens_browser:
            webbrowser.open(url)

    async def announce_each_start(link: "JobLink") -> None:
        announced = None
        while True:
            with suppress(ConnectionError, GarduError):
                connection = await link.connect()
                stream, token = await link.open(SERVICE)
                stream.close()
                if token != announced:
                    announce(token)
                announced = token
                await connection.closed.wait()
            await asyncio.sleep(_POLL_SECONDS)

    async def carry() -> None:
        async with client.link_to(job_id) as link:
            # JupyterLab's page says so itself when it has lost its server.
            forwarding = link.forward(listener, SERVICE, on_refusal=lambda _: None)
            await until_first_ends(link.until_job_ends(), announce_each_start(link), forwarding)

    report_waiting(client, client.job(job_id))
    asyncio.run(carry())
    return client.job(job_id)
