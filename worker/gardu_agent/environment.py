"""The variables that a job is given."""

from pathlib import Path

from gardu.protocol import Assignment
from gardu_agent.node import Node, interface_of
from gardu_agent.workspace import Workspace


def checkpoint_dir(node: Node, assignment: Assignment) -> Path:
    return node.shared_dir / "checkpoints" / assignment.job_id


def job_environment(
    node: Node, assignment: Assignment, workspace: Workspace, master_port: int
) -> dict[str, str]:
    uuids = node.inventory.uuids
    gang = {
        "MASTER_ADDR": assignment.master_address,
        "MASTER_PORT": master_port,
        "NNODES": assignment.nodes,
        "NODE_RANK": assignment.node_rank,
    }
    defaults: dict[str, object] = {
        "HOME": workspace.home,
        "TMPDIR": workspace.tmp,
        "LANG": "C.UTF-8",
        "USER": "gardu",
        "PYTHONUNBUFFERED": 1,
        "PYTHONFAULTHANDLER": 1,  # A crash prints its Python stack.
        **{f"PET_{name}": value for name, value in gang.items()},
        "PET_NPROC_PER_NODE": len(assignment.devices),
        # Left to itself, torchrun would tell its workers a host name that peers may not resolve.
        "PET_LOCAL_ADDR": node.address,
        # torchrun would kill its workers after 30 s; the supervisor keeps the real deadline.
        "PET_SHUTDOWN_TIMEOUT": assignment.grace_seconds + 5,
    }
    if interface := interface_of(node.address):
        defaults["GLOO_SOCKET_IFNAME"] = interface
    if not uuids:
        defaults["OMP_NUM_THREADS"] = 1
    fixed = gang | {
        "CUDA_VISIBLE_DEVICES": ",".join(uuids[d] for d in assignment.devices) if uuids else "",
        "GARDU_DEVICES": ",".join(map(str, assignment.devices)),
        "GARDU_JOB_ID": assignment.job_id,
        "GARDU_ATTEMPT": assignment.attempt_number,
        "GARDU_MTBF_SECONDS": assignment.mtbf_seconds,
        "GARDU_OUTPUT_DIR": workspace.output,
        "GARDU_CHECKPOINT_DIR": checkpoint_dir(node, assignment),
        "GARDU_PROGRESS_FILE": workspace.progress_file,
        "GARDU_SHARD_INDEX": assignment.node_rank,
        "GARDU_SHARD_COUNT": assignment.nodes,
    }
    if assignment.inputs:
        fixed["GARDU_INPUTS_FILE"] = workspace.inputs_file
    return {name: str(value) for name, value in (defaults | assignment.env | fixed).items()}
