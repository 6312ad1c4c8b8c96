"""The client, the arguments and options that several commands take, and the job that is meant."""

import atexit
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel
from typer import Argument, Context, Option

from gardu.client.customer import Client
from gardu.errors import ApiError, InputError
from gardu.models import FINAL_STATES, Job
from gardu.terminal import local_time, tell

Amount = Annotated[str, Argument(help="An amount of Rupiah, such as Rp1.500.000 or 1,5jt.")]
Language = Annotated[str | None, Option(help="The language of documents: id or en.")]
Month = Annotated[str | None, Option(help="A month, such as 2027-01. By default, this one.")]
# Not a Path, which would drop the slash that marks a new folder.
Out = Annotated[str, Option("--out", "-o", help="The file or folder to save to.")]
Limit = Annotated[int, Option(min=1, help="List at most this many.")]
Note = Annotated[str, Option(help="A note that the customer sees.")]
OrgId = Annotated[str, Argument(metavar="ORG", help="The organisation's id.")]
OnlyOrg = Annotated[str | None, Option(help="List only those of the organisation with this id.")]
Unpaid = Annotated[bool, Option("--unpaid", help="List only unpaid invoices.")]
KeyId = Annotated[str, Argument(help="The key's id.")]
KeyName = Annotated[str, Argument(help="A name by which to know the key.")]
TopUpId = Annotated[str, Argument(help="The top-up's id.")]
GpuType = Annotated[str | None, Option(help="The type of GPU. `gardu prices` lists them.")]
IdleTimeout = Annotated[
    str | None, Option(help="Stop after it has been idle this long. By default, 30m.")
]
Packages = Annotated[
    list[str] | None, Option("--package", help="A package for pip to install. Repeatable.")
]
Project = Annotated[str | None, Option(help="The project that pays.")]
MaxRuntime = Annotated[str | None, Option(help="Stop after this long, such as 90m.")]
MaxCost = Annotated[
    str | None, Option("--max-cost", help="Spend no more than this, such as Rp500.000.")
]
GpusPerNode = Annotated[int | None, Option("--gpus", help="GPUs on each node; may be 0.")]
Cpus = Annotated[str | None, Option(help="Processors on each node. By default, the GPUs' share.")]
Memory = Annotated[
    str | None, Option(help="Memory on each node, such as 16GB. By default, the GPUs' share.")
]
Env = Annotated[list[str] | None, Option("--env", "-e", help="A variable, NAME=VALUE. Repeatable.")]
Volumes = Annotated[
    list[str] | None, Option("--volume", help="A volume, as NAME or NAME:ro. Repeatable.")
]
Secrets = Annotated[list[str] | None, Option("--secret", help="A secret to give it. Repeatable.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print the spec as it was understood, and stop.")]
OnlyPrice = Annotated[bool, Option("--estimate", help="Print the price, and stop.")]
Until = Annotated[str | None, Option("--to", help="The date or time to stop before.")]

_ID_START = re.compile(r"job_[0-9a-f]+|[0-9a-f]{4,}")
# An id begins with its time, and jobs up to 17 s apart share this much of it.
_SHORTEST_SAFE_ID_START = len("job_") + 8
_LONGEST_NAME = 100
_MOST_LISTED = 10
_MOST_SWEEPS_SEARCHED = 100
_Purpose = Literal["use", "cancel", "delete"]


def connect(timeout_seconds: float = 30) -> Client:
    """A client that stays open until the command ends."""
    client = Client(timeout_seconds=timeout_seconds)
    atexit.register(client.close)
    return client


def given_fields(context: Context, model: type[BaseModel]) -> dict[str, Any]:
    """The options that were given, of the command's parameters that are named as its fields."""
    given = {}
    for name, value in context.params.items():
        if name in model.model_fields and value not in (None, (), []):
            given[name] = list(value) if isinstance(value, tuple) else value
    return given


def is_id(text: str, kind: Literal["job", "sweep", "schedule"]) -> bool:
    return re.fullmatch(kind + "_[0-9a-f]{24}", text.strip()) is not None


def resolve_job(client: Client, text: str, purpose: _Purpose = "use") -> str:
    """The id of the job that has this id, this start of an id, or this name."""
    text = text.strip()
    if is_id(text, "job") or is_id(text, "schedule"):
        return text
    if is_id(text, "sweep"):
        raise InputError(f"that is a sweep; name one of the jobs in 'gardu show {text}'")
    if not text:
        raise InputError("the job's name or id is empty")
    named, by_id = _jobs_named(client, text), _jobs_whose_id_starts(client, text, purpose)
    if len(by_id) > 1 or (by_id and named):
        raise _choose_one(f"{text!r} could be several jobs", [*by_id, *named])
    if by_id:
        return by_id[0].id
    if not named:
        sweep_id = _newest_sweep_named(client, text)
        hint = f"; the newest sweep of that name is {sweep_id}" if sweep_id else ""
        raise ApiError(404, "not_found", f"no job has the name or the id {text!r}{hint}")
    if purpose == "delete" and len(named) > 1:
        raise _choose_one(f"several jobs are named {text!r}", named)
    job = named[0] if len(named) == 1 else _likeliest(client, named[0])
    # Names are anybody's, and an owner's key would act on a colleague's job of the same name.
    if purpose != "use" and (job.endpoint_id or job.member_id != client.me().member_id):
        raise _choose_one(f"you did not submit the job named {text!r}", [job])
    is_one_machine = {(one.kind, one.member_id) for one in named} == {("dev", job.member_id)}
    if len(named) > 1 and not is_one_machine:
        which = "the newest" if job.state in FINAL_STATES else "the only unfinished one"
        tell(f"Several jobs are named {text!r}. Using {job.id}, {which}.")
    return job.id


def resolve_job_or_sweep(client: Client, text: str) -> str:
    """As `resolve_job`, or else the id of the newest sweep that has this name."""
    text = text.strip()
    if is_id(text, "sweep"):
        return text
    try:
        return resolve_job(client, text)
    except ApiError as error:
        if error.status == 404 and (sweep_id := _newest_sweep_named(client, text)):
            return sweep_id
        raise


def resolve_volume(client: Client, name: str) -> str:
    """A volume's name, with the job's whole id if it is `JOB.outputs` or `JOB.checkpoints`."""
    job, _, tree = name.rpartition(".")
    return (
        f"{resolve_job(client, job)}.{tree}" if tree in ("outputs", "checkpoints") and job else name
    )


def _newest_sweep_named(client: Client, name: str) -> str | None:
    sweeps = client.sweeps(limit=_MOST_SWEEPS_SEARCHED)
    return next((sweep.id for sweep in sweeps if sweep.name == name), None)


def _jobs_named(client: Client, name: str) -> list[Job]:
    if len(name) > _LONGEST_NAME or not name.isprintable():
        return []
    # Checked again, since an older server ignores the filter.
    return [job for job in client.jobs(name=name, limit=_MOST_LISTED + 1) if job.name == name]


def _jobs_whose_id_starts(client: Client, text: str, purpose: _Purpose) -> list[Job]:
    if len(text) > _LONGEST_NAME or not _ID_START.fullmatch(text):
        return []
    start = "job_" + text.removeprefix("job_")
    listed = client.jobs(id_prefix=start, limit=_MOST_LISTED + 1)
    found = [job for job in listed if job.id.startswith(start)]
    if found and purpose != "use" and len(start) < _SHORTEST_SAFE_ID_START:
        raise _choose_one(f"{text!r} is too little of an id to {purpose} by", found)
    return found


def _likeliest(client: Client, newest: Job) -> Job:
    unfinished = list(client.jobs(name=newest.name, unfinished=True, limit=_MOST_LISTED + 1))
    if len(unfinished) > 1:
        raise _choose_one(f"several unfinished jobs are named {newest.name!r}", unfinished)
    return unfinished[0] if unfinished else newest


def _choose_one(problem: str, jobs: list[Job]) -> InputError:
    rows = [
        f"  {job.id}  {local_time(job.created_at)}  {job.state:12}  {job.name}"
        for job in jobs[:_MOST_LISTED]
    ]
    more = ["  and older ones"] if len(jobs) > _MOST_LISTED else []
    return InputError("\n".join([f"{problem}; give the id of the one you mean:", *rows, *more]))
