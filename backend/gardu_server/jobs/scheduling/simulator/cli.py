"""The command. It needs no server, no database and no extra."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gardu.cli.output import AsJson, print_json
from gardu.errors import InputError
from gardu.terminal import print_rows, tell

if TYPE_CHECKING:
    from gardu_server.jobs.scheduling.simulator.replay import Cluster, Run, Scheduler, TraceJob

_MOST_NODES = 100_000
_NAMED_LEFT_OUT = 10


def simulate(
    trace: Annotated[Path, typer.Argument(help="A CSV of job_id,tenant,submit_s,gpus,duration_s.")],
    nodes: Annotated[int, typer.Option(min=1, max=_MOST_NODES, help="How many nodes to simulate.")],
    gpus_per_node: Annotated[int, typer.Option(min=1, max=1024, help="GPUs on each node.")] = 8,
    out: Annotated[Path | None, typer.Option(help="Write each job's run to this CSV.")] = None,
    compare_fifo: Annotated[
        bool, typer.Option("--compare-fifo", help="Also first come, first served.")
    ] = False,
    compare_nodes: Annotated[
        list[int] | None, typer.Option(min=1, max=_MOST_NODES, help="Also with this many nodes.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Replay a trace through the scheduler, and print the waits and the utilisation."""
    from gardu_server.jobs.scheduling.policy.plan import plan
    from gardu_server.jobs.scheduling.simulator import report
    from gardu_server.jobs.scheduling.simulator.replay import Cluster, first_come_first_served
    from gardu_server.jobs.scheduling.simulator.trace import read_trace

    jobs, cluster = read_trace(trace), Cluster(nodes, gpus_per_node)
    if out:
        _check_writable(out, trace)
    trials: list[tuple[str, Cluster, Scheduler]] = [("Gardu", cluster, plan)]
    trials += [("Gardu", Cluster(count, gpus_per_node), plan) for count in compare_nodes or ()]
    trials += [("FIFO", cluster, first_come_first_served)] if compare_fifo else []
    held = {size: _that_fit(jobs, size) for size in dict.fromkeys(t[1] for t in trials)}
    columns = []
    for number, (name, size, scheduler) in enumerate(trials):
        runs = _replay(f"{name}, {size.nodes} nodes", held[size], size, scheduler)
        if out and number == 0:
            with out.open("w", encoding="utf-8", newline="") as file:
                report.write_runs(file, runs)
        columns += [report.figures(name, size, runs)] if runs else []
    if as_json:
        print_json(columns)
    elif columns:
        print_rows(report.table(columns))


def _check_writable(out: Path, trace: Path) -> None:
    """Now, and not after minutes of work."""
    if out.exists() and out.samefile(trace):
        raise InputError(f"--out: {out} is the trace itself; name another file")
    try:
        out.open("a").close()
    except OSError as error:
        raise InputError(f"--out: {out} cannot be written: {error.strerror}") from None


def _that_fit(jobs: list["TraceJob"], cluster: "Cluster") -> list["TraceJob"]:
    if large := [job for job in jobs if not cluster.holds(job)]:
        named = [f"{job.job_id} ({job.gpus} GPUs)" for job in large[:_NAMED_LEFT_OUT]]
        if len(large) > len(named):
            named.append(f"and {len(large) - len(named)} more")
        size = f"{cluster.nodes} × {cluster.gpus_per_node}"
        tell(f"Left out, as larger than the cluster of {size} GPUs: job {', '.join(named)}.")
    return [job for job in jobs if cluster.holds(job)]


def _replay(
    title: str, jobs: list["TraceJob"], cluster: "Cluster", scheduler: "Scheduler"
) -> list["Run"]:
    from rich import console, progress

    from gardu_server.jobs.scheduling.simulator.replay import replay

    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    stderr = console.Console(stderr=True)
    with progress.Progress(*columns, console=stderr, refresh_per_second=4) as bar:
        task = bar.add_task(title, total=len(jobs))
        return replay(jobs, cluster, scheduler, lambda done: bar.update(task, completed=done))
