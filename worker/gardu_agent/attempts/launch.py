"""The folders and the variables that a job is given."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from gardu.protocol.agent import OPTIONS_VARIABLE, RESUMED, Assignment
from gardu.spec.fields import volume_variable
from gardu_agent.hardware import infiniband, nccl
from gardu_agent.node import Node, interface_of
from gardu_agent.runtimes.base import Cell, Launch, Mount
from gardu_agent.storage.workspace import INSIDE, Workspace
from gardu_agent.workloads.shell import variables


def shared_checkpoints(node: Node, job_id: str) -> Path:
    return (node.shared_dir or node.data_dir) / "checkpoints" / job_id


def checkpoint_dir(node: Node, assignment: Assignment, workspace: Workspace) -> Path:
    if assignment.stores_checkpoints:
        return workspace.checkpoints
    return shared_checkpoints(node, assignment.job_id)


def mount(node: Node, source: Path, name: str, *, is_writable: bool = True) -> Mount:
    """Its target is where the job sees it, whatever the runtime."""
    return Mount(source, INSIDE / name if node.runtime.has_own_files else source, is_writable)


def scratch_mounts(node: Node, workspace: Workspace) -> dict[str, Mount]:
    folders = {"work": workspace.work, "home": workspace.home, "/tmp": workspace.tmp}
    return {name: mount(node, folder, name) for name, folder in folders.items()}


def job_mounts(node: Node, assignment: Assignment, workspace: Workspace) -> dict[str, Mount]:
    paths = {path.name: path for path in (workspace.progress_file, workspace.inputs_file)}
    paths |= {
        "output": workspace.output,
        "checkpoints": checkpoint_dir(node, assignment, workspace),
    }
    return scratch_mounts(node, workspace) | {n: mount(node, p, n) for n, p in paths.items()}


def basics(mounts: dict[str, Mount]) -> dict[str, str]:
    return {
        "HOME": str(mounts["home"].target),
        "TMPDIR": str(mounts["/tmp"].target),
        "LANG": "C.UTF-8",
        "USER": "gardu",
        "PYTHONUNBUFFERED": "1",
    }


def of_the_job(assignment: Assignment, mounts: dict[str, Mount]) -> dict[str, str]:
    """What a recipe is told while it prepares, as well as while it runs."""
    env = {OPTIONS_VARIABLE: assignment.recipe} if assignment.recipe else {}
    names = {"model": "GARDU_MODEL_CACHE_DIR", RESUMED: "GARDU_RESUME_DIR"}
    names |= {f"volumes/{v.name}": volume_variable(v.name) for v in assignment.volumes}
    env |= {names[name]: str(mounts[name].target) for name in names.keys() & mounts.keys()}
    if assignment.stores_checkpoints:
        env["GARDU_CHECKPOINT_IS_LOCAL"] = "1"
    return env | {
        "GARDU_JOB_ID": assignment.job_id,
        "GARDU_ATTEMPT": str(assignment.attempt_number),
        "GARDU_SHARD_INDEX": str(assignment.node_rank),
        "GARDU_SHARD_COUNT": str(assignment.nodes),
        "GARDU_DEVICES": ",".join(map(str, assignment.devices)),
        "GARDU_CHECKPOINT_DIR": str(mounts["checkpoints"].target),
    }


def while_preparing(assignment: Assignment, mounts: dict[str, Mount]) -> dict[str, str]:
    """The job's own `env`, less each value that needs what is known only once it starts."""
    known = basics(mounts) | of_the_job(assignment, mounts) | _folders(mounts)
    given = {
        name: value
        for name, value in assignment.env.items()
        if not variables.extends_itself(name, value)
    }
    return variables.expand_env(given, known, {})


def job_launch(
    node: Node,
    assignment: Assignment,
    cell: Cell,
    mounts: dict[str, Mount],
    master_port: int,
    engine_port: int | None,
) -> Launch:
    defaults, fixed = _set_by_gardu(node, assignment, mounts, master_port)
    fixed |= {"PORT": str(engine_port)} if engine_port else {}
    inherited = node.runtime.inherited(cell)
    of_gardu = {"PATH": inherited.get("PATH", os.defpath)} | defaults | fixed
    known = {name: value for name, value in of_gardu.items() if name not in assignment.secrets}
    env = variables.expand_env(assignment.env, known, inherited)
    if isinstance(cell.command, list) and not (assignment.recipe or assignment.is_notebook):
        known |= {name: env[name] for name in known.keys() & env.keys()}
        cell = replace(cell, command=variables.expand_argv(cell.command, known | fixed))
    packages = mounts.get("packages")
    whole = defaults | env | assignment.secrets | fixed
    return node.runtime.launch(cell, whole, packages and packages.target)


def _folders(mounts: dict[str, Mount]) -> dict[str, str]:
    return {"PWD": str(mounts["work"].target), "GARDU_OUTPUT_DIR": str(mounts["output"].target)}


def _set_by_gardu(
    node: Node, assignment: Assignment, mounts: dict[str, Mount], master_port: int
) -> tuple[dict[str, str], dict[str, str]]:
    """Those that the job's `env` may replace, and those that it may not."""
    is_apart = node.runtime.has_own_network(
        assignment.nodes > 1, is_replica=bool(assignment.service)
    )
    address = "127.0.0.1" if is_apart else node.address
    gang = {
        "MASTER_ADDR": address if is_apart else assignment.master_address,
        "MASTER_PORT": master_port,
        "NNODES": assignment.nodes,
        "NODE_RANK": assignment.node_rank,
    }
    defaults: dict[str, object] = {
        **basics(mounts),
        "PYTHONFAULTHANDLER": 1,  # A crash prints its Python stack.
        **{f"PET_{name}": value for name, value in gang.items()},
        "PET_NPROC_PER_NODE": len(assignment.devices),
        # Left to itself, torchrun would tell its workers a host name that peers may not resolve.
        "PET_LOCAL_ADDR": address,
        # torchrun would kill its workers after 30 s; the supervisor keeps the real deadline.
        "PET_SHUTDOWN_TIMEOUT": assignment.grace_seconds + 5,
    }
    if interface := interface_of(address):
        defaults["GLOO_SOCKET_IFNAME"] = interface
    if vendor := node.inventory.vendor:
        defaults |= _for_nccl(node, assignment, interface)
        devices = vendor.environment(node.gpus_of(assignment))
    else:
        defaults["OMP_NUM_THREADS"] = 1
        # Unless told so, Accelerate and a Trainer leave CPU processes to train each alone.
        defaults["ACCELERATE_USE_CPU"] = "true"
        devices = {"CUDA_VISIBLE_DEVICES": ""}
    defaults |= {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}
    fixed = (gang | devices) | {
        **of_the_job(assignment, mounts),
        "GARDU_MTBF_SECONDS": assignment.mtbf_seconds,
        **_folders(mounts),
        "GARDU_PROGRESS_FILE": mounts["progress.jsonl"].target,
    }
    if assignment.inputs:
        fixed["GARDU_INPUTS_FILE"] = mounts["inputs.txt"].target
    if assignment.service:
        fixed["GARDU_ENDPOINT"] = assignment.service.endpoint
    return _as_text(defaults), _as_text(fixed)


def _as_text(values: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in values.items()}


def _for_nccl(node: Node, assignment: Assignment, interface: str | None) -> dict[str, str]:
    own = assignment.devices
    links = node.links and [[node.links[a][b] for b in own] for a in own]
    # A box is given the adapters only when the job spans nodes.
    has_adapters = assignment.nodes > 1 or not node.runtime.has_own_files
    ports = infiniband.ports() if has_adapters else []
    return nccl.variables(ports, interface, links, assignment.nodes)
