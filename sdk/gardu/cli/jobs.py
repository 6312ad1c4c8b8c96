"""Commands that look at jobs and stop them."""

import json
import sys
import time
import warnings
from itertools import product
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gardu.cli import views
from gardu.cli.common import Limit, connect, is_id, resolve_job, resolve_job_or_sweep
from gardu.cli.output import AsJson, print_json, progress_bars, show, show_list
from gardu.client.customer import Client
from gardu.errors import GarduError, InputError
from gardu.models import FINAL_STATES, Job, Software, Sweep
from gardu.money import format_idr
from gardu.terminal import local_time, plain, print_rows, tell

_MOST_PACKAGES_SHOWN = 6

app = typer.Typer()
JobId = Annotated[str, Argument(metavar="JOB", help="The job's name, its id, or the id's start.")]
JobOrSweepId = Annotated[
    str, Argument(metavar="JOB", help="A job's name, its id or the id's start; or a sweep's id.")
]


def _goodput(job: Job) -> str:
    return ", ".join(
        f"{value:.1f} s {name.removesuffix('_seconds')}" for name, value in job.goodput
    )


@app.command()
def ps(
    state: Annotated[str | None, Option(help="Only jobs in this state.")] = None,
    sweep: Annotated[str | None, Option(help="Only this sweep's jobs.")] = None,
    limit: Limit = 20,
    as_json: AsJson = False,
) -> None:
    """List jobs, newest first."""
    found = connect().jobs(state=state, sweep_id=sweep, limit=limit)
    show_list(
        found,
        as_json,
        "id name state gpus paid_idr submitted=created_at reason place starts",
        gpus=_shape,
        paid_idr=lambda job: job.cost_idr - job.refunded_idr,
        reason=_reason,
        place=lambda job: job.queue and job.queue.position,
        starts=lambda job: job.queue and job.queue.estimated_start_at,
    )


def _reason(job: Job) -> str | None:
    code = job.reason.code if job.reason else None
    if job.delivery is None:
        return code
    return f"{code or 'delivering'} ({job.delivery.done_files:,} of {job.delivery.files:,} files)"


def _shape(job: Job) -> str:
    if not job.gpus_per_node:
        return f"none ({job.nodes}×{job.cpus:g} vCPU, {job.memory})"
    tier = " spot" if job.tier == "spot" else ""
    return f"{job.nodes}×{job.gpus_per_node} {job.gpu_type}{tier}"


@app.command("show")
def show_job(
    job_id: JobOrSweepId,
    packages: Annotated[
        bool, Option("--packages", help="List only the versions that the job ran with.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show a job, its charge and what has happened to it; or a sweep and its jobs."""
    client = connect()
    if packages:
        _show_packages(client.software(resolve_job(client, job_id)), as_json)
        return
    job_id = resolve_job_or_sweep(client, job_id)
    if is_id(job_id, "sweep"):
        _show_sweep(client, client.sweep(job_id), as_json)
        return
    job = client.job(job_id)
    if job.schedule and not as_json:
        from gardu.cli.schedules import show_schedule

        show_schedule(job.id)
        return
    if as_json:
        print_json(job)
        return
    headline, _, details = (job.reason.message if job.reason else "").partition("\n")
    facts = [
        ("Job", f"{job.id} ({job.name}, {job.kind}, project {job.project})"),
        ("State", job.state),
        ("Reason", headline or None),
        ("Queue", views.describe_place(job)),
        ("After", " ".join(job.after) or None),
        ("Outputs from", " ".join(job.outputs_from) or None),
        ("Sweep", job.sweep_id),
        ("Schedule", job.schedule_id),
        ("Exit code", job.exit_code),
        ("GPUs", _shape(job)),
        ("Software", _software(client.software(job.id))),
        ("Progress", views.describe_progress(job)),
        ("Saved", views.describe_delivery(job)),
        ("Goodput", _goodput(job) if job.billed_seconds else None),
        ("Charge", views.describe_charge(job)),
        *views.comparison_of(job),
        ("Energy", None if job.energy_kwh is None else f"{job.energy_kwh:.3f} kWh"),
        *(("Advice", advice.message) for advice in job.advice),
    ]
    for attempt in job.attempts:
        span = f"{local_time(attempt.started_at)} to {local_time(attempt.ended_at)}"
        used = f"{attempt.gpu_seconds} GPU-seconds"
        if not job.gpus_per_node:
            used = f"{attempt.billed_seconds} seconds"
        bill = f"{used}, {format_idr(attempt.cost_idr)}"
        facts.append((f"Attempt {attempt.number}", f"{' '.join(attempt.nodes)}, {span}, {bill}"))
    print_rows(fact for fact in facts if fact[1] is not None)
    print(f"\n{plain(details)}\n" if details else "")
    print_rows(
        (local_time(event.at), event.state, event.reason.message.partition("\n")[0])
        for event in client.events(job.id)
    )


def _software(software: Software) -> str | None:
    names = sorted({"torch", *software.installed} & software.packages.keys())
    parts = [f"Python {software.python}"] if software.python else []
    parts += [f"{name} {software.packages[name]}" for name in names[:_MOST_PACKAGES_SHOWN]]
    if len(names) > _MOST_PACKAGES_SHOWN:
        parts.append("and more (see --packages)")
    return ", ".join(parts) or None


def _show_packages(software: Software, as_json: bool) -> None:
    if as_json:
        print_json(software)
        return
    for name, version in software.packages.items():
        print(f"{name}=={version}")


def _show_sweep(client: Client, sweep: Sweep, as_json: bool) -> None:
    if as_json:
        print_json(sweep)
        return
    print(
        f"{views.describe_sweep(sweep)}; paid {format_idr(sweep.cost_idr - sweep.refunded_idr)}\n"
    )
    values_by_job = dict(zip(sweep.job_ids, product(*sweep.grid.values()), strict=True))
    rows = [
        (job.id, job.state, *values_by_job[job.id], views.describe_progress(job))
        for job in client.jobs(sweep_id=sweep.id)
    ]
    print_rows([("ID", "STATE", *sweep.grid, "PROGRESS"), *reversed(rows)])


@app.command()
def logs(
    job_id: JobId,
    follow: Annotated[bool, Option("--follow", "-f", help="Follow it until the job ends.")] = False,
    tail: Annotated[
        int | None, Option("--tail", "-n", min=0, help="Begin this many lines before its end.")
    ] = None,
    node: Annotated[
        int | None, Option(min=0, help="Print only this node's lines, counting from 0.")
    ] = None,
    offset: Annotated[int, Option(min=0, help="Skip this many bytes.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print JSON lines.")] = False,
) -> None:
    """Print the log of all nodes and attempts."""
    if offset and tail is not None:
        raise InputError("--offset counts from the log's start and --tail from its end; give one")
    client = connect()
    job_id = resolve_job(client, job_id)
    for text in client.logs(job_id, follow=follow, offset=offset, tail=tail, node=node):
        offset += len(text.encode())
        entry = {"text": text, "next_offset": offset if tail is None else None}
        line = json.dumps(entry) + "\n" if as_json else text
        sys.stdout.write(line)
        sys.stdout.flush()


@app.command()
def telemetry(job_id: JobId, limit: Limit = 32, as_json: AsJson = False) -> None:
    """Show the figures of a job's GPUs, newest first."""
    client = connect()
    views.show_samples(client.telemetry(resolve_job(client, job_id), limit=limit), as_json)


@app.command()
def cancel(
    job_id: JobOrSweepId,
    wait: Annotated[bool, Option("--wait", help="Wait until the job has ended.")] = False,
    as_json: AsJson = False,
) -> None:
    """Stop a job, or all of a sweep: SIGTERM, the grace period, then SIGKILL."""
    ended: Job | Sweep
    client = connect()
    if is_id(job_id, "sweep"):
        ended = client.cancel_sweep(job_id)
        while wait and ended.state == "running":
            time.sleep(0.2)
            ended = client.sweep(job_id)
    else:
        ended = client.cancel(resolve_job(client, job_id, "cancel"))
        ended = client.wait(ended.id) if wait else ended
        if ended.schedule_id not in (None, ended.id):
            tell(f"Its schedule goes on. Stop that with: gardu schedule pause {ended.schedule_id}")
    text = views.describe_sweep(ended) if isinstance(ended, Sweep) else f"{ended.id} {ended.state}"
    show(ended, as_json, text)


@app.command()
def download(
    job_id: JobId,
    folder: Annotated[
        Path | None, Argument(help="The folder to save to. By default, one named by the job's id.")
    ] = None,
    checkpoints: Annotated[
        bool, Option("--checkpoints", help="Save its checkpoints, and not its outputs.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Save the job's outputs so far, with any that its nodes could not deliver and still keep."""
    client = connect()
    job = client.job(resolve_job(client, job_id))
    kind = "checkpoints" if checkpoints else "outputs"
    save = client.download_checkpoints if checkpoints else client.download
    with progress_bars() as on_progress, warnings.catch_warnings(record=True) as remarks:
        files = save(job.id, folder or job.id, on_progress=on_progress)
    for remark in remarks:
        tell(f"gardu: {remark.message}")
    if not files and job.state not in FINAL_STATES:
        raise GarduError(f"{job.id} is {job.state}, and has saved no {kind} yet")
    if as_json:
        print(json.dumps([str(file) for file in files], indent=2))
    else:
        print_rows([(file,) for file in files] or [(f"The job wrote no {kind}.",)])
