"""`gardu run`: from a file to a running job."""

import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, cast

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from gardu.cli import common, schedules
from gardu.cli.common import connect, given_fields, is_id, resolve_job
from gardu.cli.output import AsJson, print_json, progress_bars, show_rows
from gardu.cli.views import (
    comparison_of,
    describe_charge,
    describe_delivery,
    describe_place,
    describe_price,
    describe_sweep,
)
from gardu.client.customer import Client
from gardu.errors import GarduError, InputError
from gardu.files.code_folder import describe_left_out
from gardu.models import Estimate, Job, Sweep
from gardu.money import format_idr
from gardu.terminal import print_rows, tell
from gardu.units import format_seconds

if TYPE_CHECKING:
    from gardu.spec.job import CommonSpec, JobSpec

app = typer.Typer()
_Spec = TypeVar("_Spec", bound="CommonSpec")
_DELIVERY_POLL_SECONDS = 5
_AFTER_DASHES = "gardu.after_dashes"


class _KeepsDashes(TyperCommand):
    """The parser drops `--`, which is what tells a command from a mistyped file."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[_AFTER_DASHES] = args[args.index("--") + 1 :] if "--" in args else []
        return super().parse_args(ctx, args)


@app.command(cls=_KeepsDashes)
def run(
    context: typer.Context,
    file: Annotated[
        Path,
        Argument(help="A YAML or JSON spec, a Python, shell or Slurm script, or `-- COMMAND`."),
    ],
    arguments: Annotated[
        list[str] | None, Argument(help="The script's own arguments, after `--`.")
    ] = None,
    nodes: Annotated[int | None, Option(help="How many nodes.")] = None,
    launch: Annotated[
        str | None, Option(help="Where the command runs: on all nodes, or on the head alone.")
    ] = None,
    gpus_per_node: common.GpusPerNode = None,
    gpu_type: common.GpuType = None,
    cpus: common.Cpus = None,
    memory: common.Memory = None,
    name: Annotated[str | None, Option(help="The job's name.")] = None,
    project: common.Project = None,
    code: Annotated[
        Path | None, Option(help="The folder to upload, if not the one that FILE is in.")
    ] = None,
    image: Annotated[str | None, Option(help="A container image to run in.")] = None,
    requirements: common.Packages = None,
    env: common.Env = None,
    volumes: common.Volumes = None,
    secrets: common.Secrets = None,
    max_runtime: common.MaxRuntime = None,
    max_cost_idr: common.MaxCost = None,
    keep_on_failure: Annotated[
        str | None, Option(help="If it fails, keep it for a look for this long, such as 15m.")
    ] = None,
    tier: Annotated[str | None, Option(help="The tier: on_demand, or the cheaper spot.")] = None,
    priority: Annotated[int | None, Option(help="Higher goes first, among your own jobs.")] = None,
    region: Annotated[str | None, Option(help="Run only in this region.")] = None,
    reservation: Annotated[str | None, Option(help="Run only inside this reservation.")] = None,
    after: Annotated[list[str] | None, Option(help="A job or sweep to succeed first.")] = None,
    outputs_from: Annotated[
        list[str] | None, Option(help="A job whose outputs it reads, once that has succeeded.")
    ] = None,
    schedule: Annotated[
        str | None, Option(help="Run it at these times, and not now: a cron line, in quotes.")
    ] = None,
    idempotency_key: Annotated[
        str | None, Option(help="Running again with this key gives the same job.")
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Run a recipe even if the planner says that it cannot fit.")
    ] = False,
    detach: Annotated[bool, Option("--detach", "-d", help="Do not follow the job.")] = False,
    dry_run: common.DryRun = False,
    estimate: common.OnlyPrice = False,
    as_json: AsJson = False,
) -> None:
    """Submit a job with the folder it is in, follow its log, and exit with its status."""
    from gardu.cli import script_jobs
    from gardu.spec.job import JobSpec
    from gardu.spec.loading import Added, build_spec

    flags = given_fields(context, JobSpec) | {
        "code": code and str(code.expanduser().resolve()),
        "env": variables_of(env),
        "requirements": Added(requirements) if requirements else None,
        "volumes": Added(volumes) if volumes else None,
        "secrets": Added(secrets) if secrets else None,
        "after": _with_job_ids(after),
        "outputs_from": _with_job_ids(outputs_from),
        "force": force or None,
    }
    flags = {field: value for field, value in flags.items() if value is not None}
    words = context.meta.get(_AFTER_DASHES, [])
    is_inline = len(words) > len(arguments or []) and script_jobs.starts_a_command(words[0])
    if is_inline:
        beside = Path()
        if "code" not in flags and Path.home().resolve().is_relative_to(Path.cwd()):
            raise InputError(
                f"this would upload {Path.cwd()}, with the keys in your home folder; "
                "run it in your project's folder, or name a folder with --code"
            )
        spec = build_spec(script_jobs.inline(words, Path(str(flags.get("code", ".")))) | flags)
    else:
        beside = file.parent
        spec = _read(file, arguments or [], flags)
    # A name that was only guessed, such as `python`, could be another schedule's.
    if spec.schedule and "name" not in flags and (is_inline or script_jobs.is_script(file)):
        raise InputError("--schedule replaces the schedule of the same name, so give it a --name")
    if dry_run:
        show_spec(spec, as_json)
        if spec.sweep and not as_json:
            print_trials(spec)
        return
    client = connect()
    # Asked first, so that a job which cannot run is refused before a long upload.
    price = client.estimate(spec)
    if spec.keep_on_failure and not as_json:
        tell(_describe_keeping(price, spec.keep_on_failure))
    if estimate:
        print(price.model_dump_json(indent=2) if as_json else describe_price(price))
        return
    submit = client.submit_sweep if spec.sweep else client.submit
    job = submit(with_code(client, spec, beside), idempotency_key=idempotency_key)
    if spec.schedule and isinstance(job, Job):
        schedules.announce(client, job, as_json)
        return
    if not (detach and as_json):
        tell(f"Submitted {job.id}: {describe_price(price)}")
    if not detach:
        try:
            job = _watch(client, job) if isinstance(job, Sweep) else _follow(client, job, as_json)
        except KeyboardInterrupt:
            tell(f"\nThe job goes on, and is billed. Stop it with: gardu cancel {job.id}")
            raise typer.Exit(130) from None
    if as_json:
        print_json(job)
    elif detach:
        print(job.id)
    if not detach and job.state != "succeeded":
        raise typer.Exit(1 if isinstance(job, Sweep) else job.exit_code or 1)


def show_spec(spec: "CommonSpec", as_json: bool) -> None:
    show_rows(
        spec, as_json, ((k, v) for k, v in spec.model_dump().items() if v not in (None, {}, []))
    )


def variables_of(assignments: list[str] | None) -> dict[str, str] | None:
    variables = {}
    for assignment in assignments or ():
        name, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--env: {assignment!r} has no value; write NAME=VALUE")
        variables[name] = value
    return variables or None


def _with_job_ids(entries: list[str] | None) -> list[str] | None:
    """An entry may go on with a folder, as in `prepare/shards`. Ids need no server."""
    from gardu.spec.fields import comma_separated
    from gardu.spec.job_folder import JOB_ID

    resolved = []
    for entry in cast(list[str], comma_separated(entries or [])):
        if not (JOB_ID.match(entry.strip().lower()) or is_id(entry, "sweep")):
            job, slash, folder = entry.partition("/")
            entry = resolve_job(connect(), job) + slash + folder
        resolved.append(entry)
    return resolved or None


def _read(file: Path, arguments: list[str], flags: dict[str, object]) -> "JobSpec":
    from gardu.cli import script_jobs
    from gardu.spec.loading import build_spec, load_spec

    script_jobs.require_a_file(file, arguments)
    if script_jobs.is_script(file):
        folder = Path(str(flags.get("code", file.parent)))
        command = script_jobs.command(file, arguments, folder)
        if isinstance(command, str) and script_jobs.is_for_slurm(file):
            flags = script_jobs.with_directives(file, flags)
        return build_spec({"name": file.stem[:100], "command": command} | flags)
    if arguments:
        raise InputError(f"unexpected {arguments[0]!r}: only a script takes arguments")
    return load_spec(file, **flags)


def with_code(client: Client, spec: _Spec, beside: Path) -> _Spec:
    if re.fullmatch(r"code_[0-9a-f]{16,}", spec.code or ""):
        return spec
    folder = beside / Path(spec.code or ".").expanduser()
    with progress_bars() as on_progress:
        code = client.upload_code(folder, on_progress=on_progress)
    if code.left_out:
        tell(describe_left_out(code.left_out))
    return spec.model_copy(update={"code": code.id})


def _describe_keeping(price: Estimate, seconds: int) -> str:
    cost = format_idr(price.price_idr_per_hour * seconds // 3600)
    return (
        f"A job that fails is kept for {format_seconds(seconds)}, "
        f"which costs up to {cost} within its limits."
    )


def _follow(client: Client, job: Job, as_json: bool) -> Job:
    log = sys.stderr if as_json else sys.stdout
    report_waiting(client, job)
    with _reporting_delivery(client, job.id):
        for text in client.logs(job.id, follow=True):
            log.write(text)
            log.flush()
    job = client.job(job.id)
    tell(f"{job.id} {job.state}" + (f": {job.reason.message}" if job.reason else ""))
    tell(describe_charge(job))
    for name, figures in comparison_of(job):
        tell(f"{name + ':':11}{figures}")
    return job


@contextmanager
def _reporting_delivery(client: Client, job_id: str) -> Iterator[None]:
    """The log says nothing while the files are being saved, so this asks beside it."""
    has_ended = threading.Event()

    def report() -> None:
        shown = None
        while not has_ended.wait(_DELIVERY_POLL_SECONDS):
            with suppress(GarduError):  # Whoever follows the log reports the server's trouble.
                saved = describe_delivery(client.job(job_id))
                if saved and saved != shown and not has_ended.is_set():
                    tell(f"The command has ended. Saved {saved}.")
                shown = saved

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def _watch(client: Client, sweep: Sweep) -> Sweep:
    shown = None
    while True:
        if sweep.jobs_by_state != shown:
            shown = sweep.jobs_by_state
            tell(describe_sweep(sweep))
        if sweep.state != "running":
            paid = format_idr(sweep.cost_idr - sweep.refunded_idr)
            tell(f"Paid {paid}. For each job: gardu show {sweep.id}")
            return sweep
        time.sleep(0.5)
        sweep = client.sweep(sweep.id)


def report_waiting(client: Client, job: Job) -> None:
    shown = None
    pause_seconds = 0.05
    while job.state == "queued" and not job.attempts:
        news = job.reason, job.queue and job.queue.position
        if job.reason and news != shown:
            shown = news
            tell(f"{job.reason.message} {describe_place(job) or ''}".strip())
        time.sleep(pause_seconds)
        pause_seconds = min(pause_seconds * 1.5, 2)
        job = client.job(job.id)


def print_trials(spec: "JobSpec") -> None:
    """A row for each job, with all that differs between them, such as a layout that follows."""
    from gardu.spec.job import trials

    settings_by_job = {trial.spec.name: _settings(trial.spec) for trial in trials(spec)}
    values_by_name: dict[str, set[str]] = {}
    for settings in settings_by_job.values():
        for name, value in settings.items():
            values_by_name.setdefault(name, set()).add(value)
    names = [name for name, values in values_by_name.items() if len(values) > 1]
    rows = [(job, *map(settings.get, names)) for job, settings in settings_by_job.items()]
    print()
    print_rows([("JOB", *names), *rows])


def _settings(spec: "JobSpec") -> dict[str, str]:
    from gardu.spec.sweep import as_text

    settings: dict[str, object] = {}
    for option, value in (spec.recipe.model_dump() if spec.recipe else {}).items():
        if isinstance(value, dict):
            settings |= {f"{option}.{name}": inner for name, inner in value.items()}
        else:
            settings[option] = value
    return {name: as_text(value) for name, value in (settings | spec.env).items()}
