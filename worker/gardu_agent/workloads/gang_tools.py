"""What a command needs to start work on its other nodes: `ssh`, a hostfile and settings."""

import shlex
from collections.abc import Sequence

from gardu_agent.context import AttemptContext
from gardu_agent.runtimes.agent_python import PRELOAD_ASIDE

HOSTFILE = "hostfile"
# What the nodes but the first run under `launch: head`. It does nothing, so a hang still shows.
WAIT_FOR_HEAD = """trap 'exit 0' TERM
while :; do sleep 2147483647 & wait $! 2>/dev/null || [ $? != 127 ] || exit 127; done"""


def shim(context: AttemptContext, tool: str) -> str:
    """A script that runs that module of `access/in_job`."""
    python = context.node.runtime.python_argv(
        f"gardu_agent.access.in_job.{tool}", context.assignment
    )
    argv = shlex.join([*python, str(context.mounts["gang"].target)])
    return f'#!/bin/sh\n{PRELOAD_ASIDE}; exec {argv} "$@"\n'


def write_hostfile(
    context: AttemptContext, hosts: Sequence[str], slots: Sequence[int], name: str = HOSTFILE
) -> str:
    """Return where the job finds it."""
    lines = [f"{host} slots={count}\n" for host, count in zip(hosts, slots, strict=False) if count]
    file = context.workspace.gang / name
    file.write_text("".join(lines))
    file.chmod(0o644)
    return str(context.mounts["gang"].target / name)


def for_mpirun(context: AttemptContext, hostfile: str) -> dict[str, str]:
    """So that a plain `mpirun` spans the job. Open MPI 4 reads OMPI_, and 5 reads PRTE_."""
    variables = {
        "OMPI_MCA_orte_default_hostfile": hostfile,
        "OMPI_MCA_orte_keep_fqdn_hostnames": "1",
        "PRTE_MCA_prte_default_hostfile": hostfile,
        "PRTE_MCA_prte_keep_fqdn_hostnames": "1",
        # Every job on a machine would bind its ranks to the same first cores.
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        # A job does not choose its user.
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    # Seeing Slurm's variables, it would ask Slurm for the nodes.
    for project in "OMPI", "PRTE":
        variables |= {f"{project}_MCA_plm": "^slurm", f"{project}_MCA_ras": "^slurm"}
    if not context.node.runtime.has_own_files:
        # Its files in /dev/shm are named by host and local rank, so two nodes on one machine
        # would write over each other's. System V's segments have no names.
        variables["OMPI_MCA_shmem"] = "sysv"
    return variables
