"""Finds, before the meter starts, a torch that would leave a job's GPUs unused."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from gardu.messages import Message
from gardu_agent.attempts.software.in_job.venvs import SITE
from gardu_agent.context import AttemptContext
from gardu_agent.errors import AttemptError, NodeError
from gardu_agent.hardware import torch_build
from gardu_agent.hardware.vendor import Vendor
from gardu_agent.runtimes.base import layers_in

_OPT_OUT_VARIABLE = "GARDU_ALLOW_CPU_TORCH"
_TIMEOUT_SECONDS = 60
_ANY_PYTHON = 'exec "$(command -v python || command -v python3)" -I -c "$@"'


class Build(BaseModel):
    version: Annotated[str, Field(pattern=r"^[\w.+-]{1,80}$")]
    cuda: Annotated[str, Field(pattern=r"^[0-9]{1,3}(\.[0-9]{1,4})*$")] | None
    hip: str | None
    has_other_gpu_library: bool
    has_compat_driver: bool


def mismatch(build: Build, vendor: Vendor) -> Message | None:
    if build.has_other_gpu_library:
        return None
    if vendor.api == "hip":
        return None if build.hip else Message("agent.torch_without_rocm", version=build.version)
    if build.cuda is None:
        return Message("agent.torch_without_cuda", version=build.version)
    # A driver runs every minor release of its own major one.
    newest = vendor.newest_cuda_major()
    if newest and int(build.cuda.partition(".")[0]) > newest and not build.has_compat_driver:
        return Message("agent.torch_too_new", version=build.version, cuda=build.cuda, most=newest)
    return None


def of_the_agent(vendor: Vendor) -> Message | None:
    """About the torch that a job with no image gets. To have none is no fault."""
    found = torch_build.describe()
    return mismatch(Build.model_validate(found), vendor) if found else None


async def require_usable(context: AttemptContext) -> None:
    """Refuse the job if its image or its requirements bring such a torch."""
    job, runtime, vendor = context.assignment, context.node.runtime, context.node.inventory.vendor
    is_jobs_own = bool(job.image or job.requirements or job.setup or job.python)
    if vendor is None or not job.devices or job.env.get(_OPT_OUT_VARIABLE) == "1":
        return
    if not (is_jobs_own or context.image or runtime.is_single_use):
        return  # It gets the agent's, which has been checked.
    source = Path(torch_build.__file__).read_text()
    command = ["/bin/sh", "-c", _ANY_PYTHON, "sh", source]
    command += [str(layer / SITE) for layer in layers_in(context.mounts)]
    result = await context.run_setup(command, {}, _TIMEOUT_SECONDS)
    try:
        build = Build.model_validate_json("".join(result.lines[-1:]))
    except ValidationError:  # It has no Python, or no torch.
        return
    problem = mismatch(build, vendor)
    if problem and is_jobs_own:
        raise AttemptError("torch_unusable", Message("agent.job_torch_unusable", problem=problem))
    if problem:
        raise NodeError(Message("agent.pool_torch_unusable", problem=problem))
