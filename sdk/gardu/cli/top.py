"""`gardu top`: what each node of a running job is using."""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

import typer

from gardu.cli.access import NodeTimeout, running_job
from gardu.cli.common import connect
from gardu.cli.jobs import JobId
from gardu.cli.output import AsJson
from gardu.client.customer import Client
from gardu.errors import ApiError, GarduError
from gardu.models import Job
from gardu.protocol.access import USAGE
from gardu.protocol.inspection import GpuUsage, Usage
from gardu.terminal import format_rows, plain, tell
from gardu.units import format_bytes, format_seconds

if TYPE_CHECKING:
    from rich.live import Live

app = typer.Typer()
_PAUSE_SECONDS = 1  # A node measures for about as long again.
_HEADINGS = ["NODE", "CPUS", "MEMORY", "STEP", "STEPS/S", "LAST-STEP"]
_GPU_HEADINGS = ["GPU", "BUSY", "GPU-MEMORY", "POWER"]
_Answers = Mapping[int, Usage | str]  # By node: its figures, or why it gave none.


@app.command()
def top(job_id: JobId, timeout_seconds: NodeTimeout = 60, as_json: AsJson = False) -> None:
    """Show each node's GPUs, processors, memory and step rate. On a terminal, it refreshes."""
    import asyncio

    from gardu.client.inspection import ask_every_node

    client = connect()
    job = running_job(client, job_id)
    if sys.stdout.isatty() and not as_json:
        from rich.live import Live

        with suppress(KeyboardInterrupt):
            with Live(auto_refresh=False) as screen:
                asyncio.run(_refresh_until_end(client, job, timeout_seconds, screen))
            tell(f"{job.id} has ended.")
        return
    answers = asyncio.run(ask_every_node(client, job, USAGE, Usage, timeout_seconds))
    print(_as_json(job, answers) if as_json else describe(answers))
    if not any(isinstance(answer, Usage) for answer in answers.values()):
        raise GarduError(f"no node of {job.id} gave its figures")


async def _refresh_until_end(
    client: Client, job: Job, timeout_seconds: int, screen: "Live"
) -> None:
    """Each node is asked by itself, so that a silent one holds up no other."""
    import asyncio

    from rich.text import Text

    from gardu.client.inspection import ask
    from gardu.protocol.splicing import until_first_ends

    answers: dict[int, Usage | str] = dict.fromkeys(range(job.nodes), "waiting for its answer")

    async def follow(node: int) -> None:
        async with client.link_to(job.id, node) as link:
            while True:
                answers[node] = await ask(link, USAGE, Usage, timeout_seconds)
                await asyncio.sleep(_PAUSE_SECONDS)

    async def draw() -> None:
        while True:
            text = plain(f"{job.id} ({job.name}). Ctrl-C leaves.\n{describe(answers)}")
            screen.update(Text(text), refresh=True)
            await asyncio.sleep(_PAUSE_SECONDS / 2)

    try:
        await until_first_ends(draw(), *map(follow, range(job.nodes)))
    except ApiError as error:
        if error.code != "job_ended":
            raise


def _as_json(job: Job, answers: _Answers) -> str:
    nodes = [
        {"node": node, "problem": None, **answer.model_dump(mode="json")}
        if isinstance(answer, Usage)
        else {"node": node, "problem": answer}
        for node, answer in answers.items()
    ]
    return json.dumps({"job_id": job.id, "nodes": nodes}, indent=2)


def describe(answers: _Answers) -> str:
    measured = {node: answer for node, answer in answers.items() if isinstance(answer, Usage)}
    gpu_headings = _GPU_HEADINGS if any(usage.gpus for usage in measured.values()) else []
    rows: list[list[object]] = [[*_HEADINGS, *gpu_headings]]
    for node, usage in measured.items():
        # A node's other GPUs get a row each, below its first.
        gpus: list[list[object]] = [
            [place, *_gpu_cells(gpu)] for place, gpu in enumerate(usage.gpus)
        ]
        first, *others = gpus or [[None] * len(gpu_headings)]
        rows.append([node, *_cells(usage), *first])
        rows += [[node, *[""] * (len(_HEADINGS) - 1), *other] for other in others]
    lines = format_rows(rows) if measured else []
    lines += [f"Node {node}: {answers[node]}" for node in answers if node not in measured]
    return plain("\n".join(lines))


def _cells(usage: Usage) -> list[str | None]:
    cpus = f"{usage.cpus_used:.2f} / {usage.cpus:g}"
    memory = f"{format_bytes(usage.memory_used_bytes)} / {format_bytes(usage.memory_bytes)}"
    if usage.progress is None:
        return [cpus, memory, None, None, None]
    rate, since_seconds = usage.progress.steps_per_second, usage.progress.seconds_since_step
    return [
        cpus,
        memory,
        f"{usage.progress.step:.15g}",
        None if rate is None else f"{rate:.0f}" if rate >= 100 else f"{rate:.3g}",
        None if since_seconds is None else f"{format_seconds(int(since_seconds))} ago",
    ]


def _gpu_cells(gpu: GpuUsage) -> list[str | None]:
    def mib(size_mib: int | None) -> str | None:
        return None if size_mib is None else format_bytes(size_mib * 2**20)

    def watts(power_watts: float | None) -> str | None:
        return None if power_watts is None else f"{power_watts:.0f} W"

    return [
        None if gpu.utilisation_percent is None else f"{gpu.utilisation_percent:.0f}%",
        f"{mib(gpu.memory_used_mib) or '-'} / {mib(gpu.memory_mib) or '-'}",
        f"{watts(gpu.power_watts) or '-'} / {watts(gpu.power_limit_watts) or '-'}",
    ]
