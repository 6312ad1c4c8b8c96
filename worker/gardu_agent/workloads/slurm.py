"""The variables with which Slurm would start a batch script. `gardu run` sets its directives'."""

import math
import re
from collections.abc import Sequence

from gardu.protocol.agent import Assignment
from gardu.spec.sbatch import CLUSTER_NAME, CLUSTER_VARIABLE, job_number
from gardu_agent.workloads.shell.scripts import Script

TOOLS = {"srun", "scontrol"}
# Open MPI would see those variables, and ask Slurm for its nodes.
_NOT_FOR_MPIRUN = {
    f"{mca}_MCA_{part}": "^slurm" for mca in ("OMPI", "PRTE") for part in ("plm", "ras")
}


def is_wanted(job: Assignment, scripts: Sequence[Script]) -> bool:
    if job.env.get(CLUSTER_VARIABLE) == CLUSTER_NAME:
        return True
    names_a_tool = any(re.search(r"\b(srun|scontrol)\b", script.text) for script in scripts)
    return job.launch == "head" and names_a_tool


def variables(job: Assignment, hosts: Sequence[str], work_dir: str, cpus: float) -> dict[str, str]:
    gpus = len(job.devices)
    per_node = job.env.get("SLURM_NTASKS_PER_NODE", "")
    tasks = job.env.get("SLURM_NTASKS") or (per_node.isdecimal() and int(per_node) * job.nodes)
    names_by_value = [
        (job_number(job.job_id), "SLURM_JOB_ID SLURM_JOBID"),
        (",".join(hosts), "SLURM_JOB_NODELIST SLURM_NODELIST"),
        (job.nodes, "SLURM_JOB_NUM_NODES SLURM_NNODES"),
        (hosts[job.node_rank], "SLURMD_NODENAME"),
        (hosts[0], "SLURM_SUBMIT_HOST SLURM_LAUNCH_NODE_IPADDR"),
        (job.node_rank, "SLURM_NODEID SLURM_PROCID"),
        (0, "SLURM_LOCALID"),
        (work_dir, "SLURM_SUBMIT_DIR"),
        (gpus, "SLURM_GPUS_ON_NODE SLURM_GPUS_PER_NODE"),
        (gpus * job.nodes, "SLURM_GPUS"),
        (",".join(map(str, range(gpus))), "SLURM_JOB_GPUS"),
        (math.ceil(cpus), "SLURM_CPUS_ON_NODE"),
        (job.attempt_number - 1, "SLURM_RESTART_COUNT"),
    ]
    if tasks:  # As in Slurm, a script that asks for none has none.
        names_by_value.append((tasks, "SLURM_NTASKS SLURM_NPROCS"))
    found = {name: str(value) for value, names in names_by_value for name in names.split()}
    return found | _NOT_FOR_MPIRUN
