"""The job's `srun`: lays a step's tasks out over the nodes, and gives each Slurm's variables."""

import math
import os
import re
import shutil
import sys
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

from gardu_agent.access.in_job import caller, scontrol, srun_options, step_claims
from gardu_agent.access.in_job.caller import ToolError
from gardu_agent.access.in_job.gang import Gang
from gardu_agent.access.in_job.tasks import Task, Tasks
from gardu_agent.task_counts import compressed, spread

_OF_THE_SHELL = {"_", "BASHOPTS", "EUID", "OLDPWD", "PPID", "PWD", "SHELLOPTS", "SHLVL", "UID"}
_DEVICE_LISTS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GARDU_DEVICES")


class _Share(NamedTuple):
    """One node's part in a step."""

    rank: int
    tasks: int
    gpus: list[int]  # By their place among the job's. With none, the tasks see them all.


def main() -> None:
    folder, *arguments = sys.argv[1:]
    caller.run("srun", _run(Gang.read(folder), arguments), failure_code=1)


async def _run(gang: Gang, arguments: list[str]) -> int:
    options = srun_options.read(arguments)
    if {options.gpus_per_task, options.gpus_per_node, options.gpus} == {None}:
        options.gpus_per_task = _number("SLURM_GPUS_PER_TASK")
    tasks = _tasks(gang, options, _lay_out(gang, options))
    is_strict = options.kill_on_bad_exit == "1"
    return await Tasks(gang, tasks).run(sends_input=not os.isatty(0), stops_at_failure=is_strict)


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _ranks(gang: Gang, hostlist: str) -> list[int]:
    ranks = set()
    for host in scontrol.expand(hostlist):
        rank = gang.rank_of(host)
        if rank is None:
            raise ToolError(f"{host} is not one of the job's nodes")
        ranks.add(rank)
    return sorted(ranks)


def _lay_out(gang: Gang, options: Namespace) -> list[_Share]:
    excluded = _ranks(gang, options.exclude)
    ranks = _ranks(gang, options.nodelist) or range(max(0, options.relative), len(gang.members))
    ranks = [rank for rank in ranks if rank not in excluded]
    counts = _task_counts(options, len(ranks), len(gang.members))
    on_node = len(re.findall("[0-9]+", gang.variables["GARDU_DEVICES"]))
    each = options.gpus_per_node or math.ceil((options.gpus or 0) / len(counts))
    wanted = [(options.gpus_per_task or 0) * tasks or each for tasks in counts]
    if wanted[0] > on_node:
        raise ToolError(f"the step needs {wanted[0]} GPUs on a node, and the job has {on_node}")
    claims = Path(gang.variables["TMPDIR"], ".gardu-steps")
    if wanted[0] and not options.overlap:
        gpus_by_rank = step_claims.wait_for(claims, "gpu", ranks, wanted, on_node)
    elif (options.exclusive or options.exact) and not options.overlap:
        at_once = max(_tasks_that_fit(options, len(gang.members)), counts[0])
        gpus_by_rank = {r: [] for r in step_claims.wait_for(claims, "task", ranks, counts, at_once)}
    else:
        chosen = step_claims.least_busy(claims, ranks, len(counts))
        gpus_by_rank = {rank: list(range(n)) for rank, n in zip(chosen, wanted, strict=True)}
    return [_Share(r, n, gpus_by_rank[r]) for r, n in zip(gpus_by_rank, counts, strict=True)]


def _tasks_that_fit(options: Namespace, job_nodes: int) -> int:
    """On one node's processors, of which Slurm would have given each of the job's tasks one."""
    cpus = max(_number("SLURM_CPUS_ON_NODE"), math.ceil(_number("SLURM_NTASKS") / job_nodes))
    each: int = options.cpus_per_task or _number("SLURM_CPUS_PER_TASK") or 1
    return cpus // each


def _task_counts(options: Namespace, usable_nodes: int, job_nodes: int) -> list[int]:
    """For each node of the step, the most first."""
    nodes = options.nodes or usable_nodes
    if not 0 < nodes <= usable_nodes:
        raise ToolError(f"the step needs {max(1, nodes)} nodes, and may use {usable_nodes}")
    of_job = _number("SLURM_NTASKS") or job_nodes
    tasks = options.ntasks or (options.ntasks_per_node or 0) * nodes
    tasks = tasks or math.ceil(of_job * nodes / job_nodes)
    if options.ntasks_per_node and tasks > options.ntasks_per_node * nodes:
        raise ToolError(f"{tasks} tasks do not fit on {nodes} nodes with --ntasks-per-node")
    if options.ntasks_per_node and not options.nodes:
        nodes = math.ceil(tasks / options.ntasks_per_node)
    return spread(tasks, min(nodes, tasks))


def _tasks(gang: Gang, options: Namespace, shares: list[_Share]) -> list[Task]:
    hosts = [gang.members[share.rank].host for share in shares]
    total = sum(share.tasks for share in shares)
    of_step = _exported(gang, options) | _of_step(options, shares, hosts)
    if shares[0].rank:
        of_step["PET_MASTER_ADDR"] = gang.members[shares[0].rank].address
    folder = _quoted(gang, os.path.abspath(options.chdir))
    program, *arguments = options.command
    if os.path.isfile(os.path.join(options.chdir, program)) and not shutil.which(program):
        program = os.path.join(".", program)  # Slurm looks in the folder too.
    command = " ".join(_quoted(gang, word) for word in (program, *arguments))
    tasks: list[Task] = []
    for index, share in enumerate(shares):
        of_node = {"SLURM_NODEID": index, "PET_NODE_RANK": index, "SLURMD_NODENAME": hosts[index]}
        of_node["SLURM_GTIDS"] = ",".join(str(len(tasks) + n) for n in range(share.tasks))
        if listed := ",".join(map(str, share.gpus)) or gang.variables.get("SLURM_JOB_GPUS"):
            of_node["SLURM_STEP_GPUS"] = listed
        for local_id in range(share.tasks):
            variables = of_step | of_node | {"SLURM_PROCID": len(tasks), "SLURM_LOCALID": local_id}
            lines = [_export(gang, name, str(value)) for name, value in variables.items()]
            each = options.gpus_per_task
            gpus = share.gpus[local_id * each : (local_id + 1) * each] if each else share.gpus
            lines += _showing_only(gpus) if gpus else []
            lines.append(f"cd {folder} && exec {command}")
            label = f"{len(tasks):{len(str(total - 1))}}: " if options.label else ""
            tasks.append(Task(share.rank, "\n".join(lines), label, is_of_step=True))
    return tasks


def _exported(gang: Gang, options: Namespace) -> dict[str, object]:
    """The caller's variables, bar those that Gardu has set for each node in its own way."""
    exported: dict[str, object] = {
        name: value
        for name, value in caller.environment().items()
        if gang.variables.get(name) != value and name not in _OF_THE_SHELL
    }
    for entry in filter(None, options.export.split(",")):
        name, equals, value = entry.partition("=")
        if equals:
            exported[name] = value
        elif name.upper() == "NONE":
            print("[gardu] srun: --export=NONE is not honoured.", file=sys.stderr, flush=True)
    return {n: v for n, v in exported.items() if re.fullmatch(r"[A-Za-z_]\w*", n, re.ASCII)}


def _of_step(options: Namespace, shares: list[_Share], hosts: list[str]) -> dict[str, object]:
    per_node = compressed([share.tasks for share in shares])
    names_by_value: list[tuple[object, str]] = [
        (sum(share.tasks for share in shares), "SLURM_NTASKS SLURM_NPROCS SLURM_STEP_NUM_TASKS"),
        (len(shares), "SLURM_NNODES SLURM_STEP_NUM_NODES PET_NNODES"),
        (per_node, "SLURM_TASKS_PER_NODE SLURM_STEP_TASKS_PER_NODE"),
        (",".join(hosts), "SLURM_STEP_NODELIST"),
        (os.getpid(), "SLURM_STEP_ID SLURM_STEPID"),
        (options.ntasks_per_node, "SLURM_NTASKS_PER_NODE"),
        (options.cpus_per_task, "SLURM_CPUS_PER_TASK"),
    ]
    return {name: value for value, names in names_by_value if value for name in names.split()}


def _export(gang: Gang, name: str, value: str) -> str:
    # The node's own packages may lie elsewhere than the caller's.
    own = f'"${{{name}:+:${name}}}"' if name in ("PATH", "PYTHONPATH") else ""
    return f"export {name}={_quoted(gang, value)}{own}"


def _showing_only(gpus: list[int]) -> list[str]:
    kept = ",".join(f"${{{place + 1}}}" for place in gpus)
    lines = [f'set -- ${name}; [ $# = 0 ] || {name}="{kept}"' for name in _DEVICE_LISTS]
    return ["IFS=,", *lines, "unset IFS", f"export PET_NPROC_PER_NODE={len(gpus)}"]


def _quoted(gang: Gang, text: str) -> str:
    text = text.replace("'", "'\\''")
    # Without isolation, each node has the job's folders and shims below a path of its own.
    workspace = Path(gang.variables["GARDU_HOSTFILE"]).parents[1]
    text = text.replace(f"{workspace}/", "'\"${GARDU_HOSTFILE%/*/*}\"'/")
    return f"'{text}'"
