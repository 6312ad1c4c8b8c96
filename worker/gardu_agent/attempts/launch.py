"""Starts a prepared attempt's command, with the variables that a job is promised."""

import math
import os
import re
from dataclasses import replace

from gardu.protocol.agent import Assignment
from gardu_agent.access.gang import describe, members_of
from gardu_agent.attempts import keeper
from gardu_agent.caches import lending
from gardu_agent.command import RuntimeCommand
from gardu_agent.context import AttemptContext
from gardu_agent.hardware import infiniband, nccl
from gardu_agent.network import addresses
from gardu_agent.node import Node, interface_of
from gardu_agent.runtimes.base import CommandSpec, NetworkMode
from gardu_agent.workloads import gang_tools, slurm
from gardu_agent.workloads.base import Program
from gardu_agent.workloads.shell import variables


def start(
    context: AttemptContext, command: RuntimeCommand, program: Program, master_port: int
) -> None:
    job, runtime, spec = context.assignment, context.node.runtime, command.spec
    secrets = {**job.secrets, **program.secrets}
    defaults, fixed = _set_by_gardu(context, spec, master_port)
    members = members_of(context, spec.network)
    defaults |= _for_launchers(context, spec, program, [member.host for member in members])
    inherited = runtime.inherited(spec)
    defaults |= lending.variables(context, {*inherited, *job.env, *secrets})
    of_gardu = {"PATH": inherited.get("PATH", os.defpath)} | defaults | fixed
    known = {name: value for name, value in of_gardu.items() if name not in secrets}
    env = variables.expand_env(job.env, known, inherited)
    if isinstance(spec.command, list) and program.expands_variables:
        known |= {name: env[name] for name in known.keys() & env.keys()}
        spec = replace(spec, command=variables.expand_argv(spec.command, known | fixed))
    describe(context, members, defaults | env | fixed)
    if job.keep_seconds:
        spec = replace(spec, command=keeper.around(context, spec.command))
    launch = runtime.launch(spec, defaults | env | secrets | fixed, context.layers)
    # For the agent that takes over, if this one dies.
    saved = job.model_dump_json(exclude={"secrets", "registry_login"})
    context.workspace.assignment_file.write_text(saved)
    command.start(launch)


def _set_by_gardu(
    context: AttemptContext, spec: CommandSpec, master_port: int
) -> tuple[dict[str, str], dict[str, str]]:
    """The variables that the job's `env` may replace, and those that it may not."""
    node, assignment, mounts = context.node, context.assignment, context.mounts
    master_address, address, interface = _addresses(context, spec.network)
    gang = {
        "MASTER_ADDR": master_address,
        "MASTER_PORT": master_port,
        "NNODES": assignment.nodes,
        "NODE_RANK": assignment.node_rank,
    }
    defaults: dict[str, object] = {
        **context.default_variables(),
        "PYTHONFAULTHANDLER": 1,  # A crash prints its Python stack.
        **{f"PET_{name}": value for name, value in gang.items()},
        "PET_NPROC_PER_NODE": len(assignment.devices) or 1,
        # Left to itself, torchrun would tell its workers a host name that peers may not resolve.
        "PET_LOCAL_ADDR": address,
        # torchrun would kill its workers after 30 s; the supervisor keeps the real deadline.
        "PET_SHUTDOWN_TIMEOUT": assignment.grace_seconds + 5,
    }
    if interface:
        defaults["GLOO_SOCKET_IFNAME"] = interface
    vendor = node.inventory.vendor
    if vendor and assignment.devices:
        defaults |= _for_nccl(node, assignment, interface)
        devices = vendor.environment(node.gpus_of(assignment))
    else:
        # Unless told so, Accelerate and a Trainer leave CPU processes to train each alone.
        defaults["ACCELERATE_USE_CPU"] = "true"
        devices = {"CUDA_VISIBLE_DEVICES": ""} | (vendor.environment([]) if vendor else {})
    defaults |= _thread_counts(context, spec)
    defaults |= {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}
    fixed = (gang | devices) | {
        "GARDU_MTBF_SECONDS": assignment.mtbf_seconds,
        **context.folder_variables(),
        **context.variables,
        "GARDU_PROGRESS_FILE": mounts["progress.jsonl"].target,
    }
    if spec.network == NetworkMode.PRIVATE and spec.spans_nodes:
        # Whichever of the machine's interfaces the operator or the job names, it is not there.
        fixed |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    elif spec.network != NetworkMode.HOST:
        fixed |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo"}
    if assignment.inputs:
        fixed["GARDU_INPUTS_FILE"] = mounts["inputs.txt"].target
    return {n: str(v) for n, v in defaults.items()}, {n: str(v) for n, v in fixed.items()}


def _for_launchers(
    context: AttemptContext, spec: CommandSpec, program: Program, hosts: list[str]
) -> dict[str, str]:
    """Write the hostfile, and return the variables by which mpirun or a Slurm script spans it."""
    job, cpus, found = context.assignment, spec.limits.cpus, {}
    slots = len(job.devices) or max(1, int(cpus))
    hostfile = gang_tools.write_hostfile(context, hosts, [slots] * job.nodes)
    if job.launch != "head" and not program.has_slurm:
        return {}
    ranks_on_node = slots if re.search(r"\bmpi(run|exec)\b", str(job.command)) else 1
    if program.has_slurm and hosts:
        found = slurm.variables(job, hosts, str(context.mounts["work"].target), cpus)
        if tasks := slurm.tasks_by_node(job):  # Under Slurm, mpirun starts a rank for each.
            hostfile = gang_tools.write_hostfile(context, hosts, tasks, "hostfile-of-tasks")
            ranks_on_node = tasks[0]
    if not job.devices:  # Or each rank would start a thread for every processor.
        found["OMP_NUM_THREADS"] = str(max(1, int(cpus / ranks_on_node)))
    return found | gang_tools.for_mpirun(context, hostfile)


def _thread_counts(context: AttemptContext, spec: CommandSpec) -> dict[str, int]:
    """Left to themselves, libraries start a thread for each of the machine's cores."""
    node, job, cpus = context.node, context.assignment, spec.limits.cpus
    counts = {}
    if node.runtime.has_own_files or job.cpus:
        counts["PYTHON_CPU_COUNT"] = math.ceil(cpus)
        counts["OMP_NUM_THREADS"] = max(1, int(cpus / max(1, len(job.devices))))  # For each rank.
        for name in counts.keys() & node.runtime.inherited(spec).keys():  # Its image has chosen.
            del counts[name]
    if not node.inventory.vendor:  # A slot stands for one thread, unless the job asks for more.
        counts["OMP_NUM_THREADS"] = max(1, int((job.cpus or 1) / max(1, len(job.devices))))
    return counts


def _addresses(context: AttemptContext, network: NetworkMode) -> tuple[str, str | None, str | None]:
    """Node 0's address, this node's, and the interface that has it."""
    job, own = context.assignment, context.node.address
    if network == NetworkMode.PRIVATE:
        return addresses.host_name(0), addresses.host_name(job.node_rank), addresses.INTERFACE
    if network == NetworkMode.HOST:
        return job.master_address, own, interface_of(own)
    return "127.0.0.1", "127.0.0.1", "lo"


def _for_nccl(node: Node, assignment: Assignment, interface: str | None) -> dict[str, str]:
    own = assignment.devices
    links = node.links and [[node.links[a][b] for b in own] for a in own]
    # A container or sandbox is given the adapters only when the job spans nodes.
    has_adapters = assignment.nodes > 1 or not node.runtime.has_own_files
    ports = infiniband.ports() if has_adapters else []
    return nccl.variables(ports, interface, links, assignment.nodes)
