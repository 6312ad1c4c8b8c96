"""What a command needs to start work on its other nodes: `ssh`, and settings for mpirun."""

import shlex

from gardu_agent.context import AttemptContext
from gardu_agent.runtimes.agent_python import PRELOAD_ASIDE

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


def for_mpirun(hostfile: str) -> dict[str, str]:
    """So that a plain `mpirun` spans the job. Open MPI 4 reads OMPI_, and 5 reads PRTE_."""
    return {
        "OMPI_MCA_orte_default_hostfile": hostfile,
        "OMPI_MCA_orte_keep_fqdn_hostnames": "1",
        "PRTE_MCA_prte_default_hostfile": hostfile,
        "PRTE_MCA_prte_keep_fqdn_hostnames": "1",
        # Every job on a machine would bind its ranks to the same first cores.
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
    }
