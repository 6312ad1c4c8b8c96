"""A replay's figures, and its CSV of runs."""

import csv
import re
from collections.abc import Sequence
from statistics import fmean
from typing import TextIO

from pydantic import BaseModel, Field

from gardu_server.jobs.scheduling.simulator.replay import Cluster, Run


class Figures(BaseModel):
    scheduler: str
    nodes: int
    jobs: int = Field(title="Jobs")
    mean_wait_s: float = Field(title="Mean wait, s")
    median_wait_s: float = Field(title="Median wait, s")
    p99_wait_s: float = Field(title="99th percentile, s")
    multi_node_mean_wait_s: float | None = Field(title="Mean of multi-node jobs, s")
    longest_wait_s: float = Field(title="Longest wait, s")
    utilisation: float = Field(title="Utilisation")  # From the first submit to the last end.
    utilisation_while_waiting: float | None = Field(title="Utilisation while jobs wait")


def figures(scheduler: str, cluster: Cluster, runs: Sequence[Run]) -> Figures:
    waits_s = sorted(run.start_s - run.job.submit_s for run in runs)
    gang_waits_s = [run.start_s - run.job.submit_s for run in runs if len(run.nodes) > 1]
    changes = []  # When, and by how much, the GPUs in use and the waiting jobs change.
    for run in runs:
        gpus = cluster.shape_of(run.job).gpus
        changes += [(run.job.submit_s, 0, 1), (run.start_s, gpus, -1), (run.end_s, -gpus, 0)]
    changes.sort()
    in_use = waiting = 0
    before_s, used_s, contended_s, waiting_s = changes[0][0], 0.0, 0.0, 0.0
    for at_s, gpus, jobs in changes:
        used_s += in_use * (at_s - before_s)
        if waiting > 0:
            contended_s += in_use * (at_s - before_s)
            waiting_s += at_s - before_s
        before_s, in_use, waiting = at_s, in_use + gpus, waiting + jobs
    all_gpus, span_s = cluster.nodes * cluster.gpus_per_node, changes[-1][0] - changes[0][0]
    return Figures(
        scheduler=scheduler,
        nodes=cluster.nodes,
        jobs=len(runs),
        mean_wait_s=fmean(waits_s),
        median_wait_s=waits_s[len(runs) // 2],
        p99_wait_s=waits_s[len(runs) * 99 // 100],
        multi_node_mean_wait_s=fmean(gang_waits_s) if gang_waits_s else None,
        longest_wait_s=waits_s[-1],
        utilisation=used_s / all_gpus / span_s if span_s else 0,
        utilisation_while_waiting=contended_s / all_gpus / waiting_s if waiting_s else None,
    )


def table(columns: Sequence[Figures]) -> list[Sequence[object]]:
    rows: list[Sequence[object]] = [("", *(f"{c.scheduler}, {c.nodes} nodes" for c in columns))]
    for name, field in Figures.model_fields.items():
        if field.title:
            style = ".1%" if name.startswith("utilisation") else ",.0f"
            values = [getattr(column, name) for column in columns]
            rows.append((field.title, *(None if v is None else format(v, style) for v in values)))
    return rows


def write_runs(file: TextIO, runs: Sequence[Run]) -> None:
    rows = csv.writer(file, lineterminator="\n")
    rows.writerow(("job_id", "start_s", "end_s", "nodes"))
    for run in runs:
        nodes = " ".join(map(str, run.nodes))
        rows.writerow((_as_text(run.job.job_id), _time(run.start_s), _time(run.end_s), nodes))


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running an id as a formula."""
    return f"'{cell}" if re.match(r"(?!-[0-9]+$)[-+=@]", cell) else cell


def _time(seconds: float) -> str:
    return f"{seconds:.6f}".rstrip("0").rstrip(".")
