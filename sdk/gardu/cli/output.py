"""How commands print. Results go to standard output, and everything else to standard error."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, TypeVar

import typer
from pydantic import BaseModel

from gardu.cli.terminal import local_time, plain, print_rows
from gardu.client.transfers import OnProgress
from gardu.models import Job, Sweep
from gardu.money import format_idr

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_Item = TypeVar("_Item", bound=BaseModel)


def print_json(result: BaseModel | Iterable[BaseModel]) -> None:
    if isinstance(result, BaseModel):
        print(result.model_dump_json(indent=2))
    else:
        print(json.dumps([item.model_dump(mode="json") for item in result], indent=2))


def show(result: BaseModel, as_json: bool, text: str) -> None:
    if as_json:
        print_json(result)
    else:
        print(plain(text))


def show_list(
    items: Iterable[_Item], as_json: bool, header: str, row: Callable[[_Item], Sequence[object]]
) -> None:
    if as_json:
        print_json(items)
    else:
        print_rows([header.upper().split(), *map(row, items)])


def describe_place(job: Job) -> str | None:
    if job.queue is None:
        return None
    start = job.queue.estimated_start_at
    estimate = (
        f"expected to start around {local_time(start)}" if start else "with no start in sight"
    )
    return f"Number {job.queue.position} in the queue, {estimate}."


def describe_sweep(sweep: Sweep) -> str:
    counts = ", ".join(f"{count} {state}" for state, count in sorted(sweep.jobs_by_state.items()))
    return f"{sweep.id} {sweep.state}: {counts}"


def describe_charge(job: Job) -> str:
    reserved = sum(attempt.gpu_seconds for attempt in job.attempts if attempt.reservation_id)
    text = (
        f"{job.gpu_seconds - reserved} GPU-seconds of {job.gpu_type} at "
        f"{format_idr(job.price_idr_per_gpu_hour)} a GPU-hour: {format_idr(job.cost_idr)}"
    )
    if reserved:
        inside = f"{reserved} GPU-seconds of {job.gpu_type} inside a reservation"
        text = f"{inside}: Rp0" if reserved == job.gpu_seconds else f"{inside}, and {text}"
    return f"{text}, less {format_idr(job.refunded_idr)} refunded" if job.refunded_idr else text


@contextmanager
def progress_bars() -> Iterator[OnProgress]:
    """One bar for each stage of a transfer, shown only on a terminal."""
    from rich import console, progress

    terminal = console.Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    tasks: dict[str, progress.TaskID] = {}
    with progress.Progress(*columns, console=terminal, disable=not terminal.is_terminal) as bars:

        def advance(stage: str, done_bytes: int, total_bytes: int) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(stage.capitalize(), total=total_bytes or None)
            bars.update(tasks[stage], completed=done_bytes)

        yield advance
