"""`gardu compare`: runs side by side."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from gardu.cli.common import connect, is_id, resolve_job_or_sweep
from gardu.cli.output import AsJson, print_json
from gardu.errors import InputError
from gardu.models import ComparedJob, Comparison, MetricPoint
from gardu.money import format_idr
from gardu.terminal import plain, print_rows
from gardu.units import format_seconds

app = typer.Typer()

_BARS, _CURVE_CHARACTERS = "▁▂▃▄▅▆▇█", 16
_MOST_VALUE_CHARACTERS = 40
_METRICS_IN_A_TABLE = 5


@app.command()
def compare(
    jobs: Annotated[
        list[str], Argument(metavar="JOB...", help="Jobs' names or ids, or one sweep's.")
    ],
    metric: Annotated[
        str | None,
        Option(
            help="The metric whose last value decides. By default, a held-out loss or score, "
            "or else the training loss or score."
        ),
    ] = None,
    goal: Annotated[
        Literal["min", "max"] | None,
        Option(help="By default, min for a loss, an error or a time, and max for any other."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show runs side by side, the best first: what differs, their metrics, time and cost."""
    client = connect()
    ids = [resolve_job_or_sweep(client, job) for job in jobs]
    if not any(is_id(one, "sweep") for one in ids):
        found = client.compare(ids, metric=metric, goal=goal)
    elif len(jobs) == 1:
        found = client.compare_sweep(ids[0], metric=metric, goal=goal)
    else:
        raise InputError("name either jobs, or one sweep")
    if metric and found.metric_names and found.metric not in found.metric_names:
        known = ", ".join(found.metric_names)
        raise InputError(f"--metric: no job has {metric!r}; they have {known}")
    if as_json:
        print_json(found)
        return
    print_rows(_overview(found))
    others = [name for name in found.metric_names if name != found.metric]
    for start in range(0, len(others), _METRICS_IN_A_TABLE):
        names = others[start : start + _METRICS_IN_A_TABLE]
        rows = [[_mark(found, job), job.id, *_values(job, names)] for job in found.jobs]
        print()
        print_rows([["", "ID", *names], *rows])
    print(f"\n{plain(_verdict(found))}")


def _overview(found: Comparison) -> Iterator[list[object]]:
    chosen = [found.metric] if found.metric else []
    variables = found.jobs[0].variables
    yield ["", "ID", "NAME", "STATE", *variables, *chosen, "CURVE", "TIME", "PAID"]
    every = [float(point.value) for job in found.jobs for point in job.curve]
    finite = list(filter(math.isfinite, every)) or [0]
    low, high = min(finite), max(finite)
    for job in found.jobs:
        yield [
            *(_mark(found, job), job.id, job.name, job.state),
            *map(_in_short, job.variables.values()),
            *_values(job, chosen),
            _sparkline(job.curve, low, high) or None,
            *(format_seconds(job.seconds), format_idr(job.cost_idr - job.refunded_idr)),
        ]


def _mark(found: Comparison, job: ComparedJob) -> str:
    return "*" if job.id == found.best_job_id else ""


def _values(job: ComparedJob, metrics: Sequence[str]) -> list[str | None]:
    return [None if value is None else f"{value:.6g}" for value in map(job.last, metrics)]


def _in_short(value: str | None) -> str | None:
    text = value and " ".join(value.split())
    if text and len(text) > _MOST_VALUE_CHARACTERS:  # Commands tend to differ at their ends.
        return f"…{text[1 - _MOST_VALUE_CHARACTERS :]}"
    return text


def _sparkline(curve: Sequence[MetricPoint], low: float, high: float) -> str:
    """From the first point to the last. A value that is not finite is a `!`."""
    count, text = min(len(curve), _CURVE_CHARACTERS), ""
    for place in range(count):
        value = float(curve[place * (len(curve) - 1) // max(1, count - 1)].value)
        share = (value / 2 - low / 2) / (high / 2 - low / 2 or 1)  # Halves cannot overflow.
        text += _BARS[round(share * (len(_BARS) - 1))] if math.isfinite(value) else "!"
    return text


def _verdict(found: Comparison) -> str:
    if not found.metric_names:
        return "No job has reported a metric."
    if found.goal is None:
        return "No metric is named like a loss or a score. Choose one with --metric."
    if found.best_job_id is None:
        return f"No job's last {found.metric} is finite."
    best, extreme = found.jobs[0], "lowest" if found.goal == "min" else "highest"
    return f"* Best by the {extreme} last {found.metric}: {best.name} ({best.id})"
