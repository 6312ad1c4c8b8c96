"""Tries the processor, memory and process limits on a real process."""

from gardu.messages import Message
from gardu.protocol.agent import MissingProtection, Protection
from gardu_agent.limits import resources
from gardu_agent.limits.in_effect import limiting_folders
from gardu_agent.limits.resources import Limits
from gardu_agent.runtimes.base import Unusable
from gardu_agent.runtimes.isolation import IsolatingRuntime, created_probe

_PROTECTIONS = {"cpu": Protection.CPU, "memory": Protection.MEMORY, "pids": Protection.PROCESSES}


def enable_limits(runtime: IsolatingRuntime) -> list[MissingProtection]:
    """Turn on those that work in this runtime, and return the others."""
    runtime.controllers = frozenset(_PROTECTIONS)
    if _problem(runtime) is None:
        return []
    problems = {}
    for controller in _PROTECTIONS:  # An engine refuses them all if it lacks one.
        runtime.controllers = frozenset([controller])
        if problem := _problem(runtime):
            problems[controller] = problem
    runtime.controllers = frozenset(_PROTECTIONS.keys() - problems.keys())
    fix = Message("agent.get_cgroups")
    if runtime.name == "container":
        fix = Message("agent.get_engine_cgroups")
    return [
        MissingProtection(protection=_PROTECTIONS[controller], reason=problem, fix=fix)
        for controller, problem in problems.items()
    ]


def _problem(runtime: IsolatingRuntime) -> Message | None:
    # Odd numbers, so that a limit on the agent or the engine is not taken for the job's.
    cpus = round(min(resources.of_this_process().cpus, 1) * 0.87, 2)
    limits = Limits(cpus=cpus, memory_mib=251, processes=97)
    try:
        with created_probe(runtime, limits=limits) as (pid, _):
            dropped = runtime.controllers - limiting_folders(pid, limits).keys()
    except Unusable as error:
        return error.reason
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        return Message("agent.cgroup_failed", cause=(cause or str(error))[-300:])
    return Message("agent.limits_dropped", controllers=sorted(dropped)) if dropped else None
