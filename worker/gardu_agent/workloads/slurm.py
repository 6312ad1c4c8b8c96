"""The variables with which Slurm would start a batch script. `gardu run` sets its directives'."""

import math
import re
import zlib
from collections.abc import Sequence

from gardu.protocol.agent import Assignment
from gardu.spec.sbatch_directives import CLUSTER_NAME, CLUSTER_VARIABLE
from gardu_agent.task_counts import compressed, spread
from gardu_agent.workloads.shell.scripts import Script

TOOLS = {"srun", "scontrol"}


def is_wanted(job: Assignment, scripts: Sequence[Script]) -> bool:
    if job.env.get(CLUSTER_VARIABLE) == CLUSTER_NAME:
        return True
    names_a_tool = any(re.search(r"\b(srun|scontrol)\b", script.text) for script in scripts)
    return job.launch == "head" and names_a_tool


def tasks_by_node(job: Assignment) -> list[int]:
    """Empty if the script asks for no number of tasks."""
    total = _number(job, "SLURM_NTASKS") or _number(job, "SLURM_NTASKS_PER_NODE") * job.nodes
    return spread(total, job.nodes) if total else []


def variables(job: Assignment, hosts: Sequence[str], work_dir: str, cpus: float) -> dict[str, str]:
    gpus, tasks = len(job.devices), tasks_by_node(job)
    names_by_value = [
        (_as_number(job.job_id), "SLURM_JOB_ID SLURM_JOBID"),
        (",".join(hosts), "SLURM_JOB_NODELIST SLURM_NODELIST"),
        (job.nodes, "SLURM_JOB_NUM_NODES SLURM_NNODES"),
        (hosts[job.node_rank], "SLURMD_NODENAME"),
        (hosts[0], "SLURM_SUBMIT_HOST SLURM_LAUNCH_NODE_IPADDR"),
        (job.node_rank, "SLURM_NODEID SLURM_PROCID"),
        (0, "SLURM_LOCALID"),
        (work_dir, "SLURM_SUBMIT_DIR"),
        (math.ceil(cpus), "SLURM_CPUS_ON_NODE"),
        (compressed([math.ceil(cpus)] * job.nodes), "SLURM_JOB_CPUS_PER_NODE"),
        (compressed(tasks or [1] * job.nodes), "SLURM_TASKS_PER_NODE"),
        (job.attempt_number - 1, "SLURM_RESTART_COUNT"),
    ]
    # As in Slurm, a script that asks for none of these has no such variables.
    if gpus:
        names_by_value += [
            (gpus, "SLURM_GPUS_ON_NODE SLURM_GPUS_PER_NODE"),
            (gpus * job.nodes, "SLURM_GPUS"),
            (",".join(map(str, range(gpus))), "SLURM_JOB_GPUS"),
        ]
    if tasks:
        names_by_value.append((sum(tasks), "SLURM_NTASKS SLURM_NPROCS"))
    if "SLURM_ARRAY_TASK_ID" in job.env:
        names_by_value.append((_as_number(job.sweep_id or job.job_id), "SLURM_ARRAY_JOB_ID"))
    return {name: str(value) for value, names in names_by_value for name in names.split()}


def _number(job: Assignment, variable: str) -> int:
    text = job.env.get(variable, "")
    return int(text) if re.fullmatch("[0-9]{1,9}", text) else 0


def _as_number(gardu_id: str) -> int:
    """Scripts do arithmetic with a Slurm job's id."""
    return 10**8 + zlib.crc32(gardu_id.encode()) % (9 * 10**8)
