"""`gardu stacks`: where each rank of a running job is."""

import typer

from gardu.cli.access import NodeTimeout, running_job
from gardu.cli.common import connect
from gardu.cli.jobs import JobId
from gardu.cli.output import AsJson, show
from gardu.errors import GarduError

app = typer.Typer()


@app.command()
def stacks(job_id: JobId, timeout_seconds: NodeTimeout = 60, as_json: AsJson = False) -> None:
    """Print every rank's Python stack, group those that agree, and name the odd one."""
    import asyncio

    from gardu.cli import stack_groups
    from gardu.client.inspection import ask_every_node
    from gardu.protocol.access import STACKS
    from gardu.protocol.inspection import Stacks

    client = connect()
    job = running_job(client, job_id)
    answers = asyncio.run(ask_every_node(client, job, STACKS, Stacks, timeout_seconds))
    found = stack_groups.compare(job.id, answers)
    show(found, as_json, stack_groups.describe(found))
    if not found.groups:
        raise GarduError(f"no stack of {job.id} could be read")
