"""Starts torchrun or Accelerate so that it spans the job, and the script gets all its arguments.

The agent copies this file into a job, whose own Python runs it. So it imports nothing of Gardu.
"""

from __future__ import annotations

import contextlib
import io
import os
import sys
from pathlib import Path

# Not NNODES and NODE_RANK, which scripts that were written for one machine assign.
_NODES, _NODE_RANK = int(os.environ["GARDU_SHARD_COUNT"]), os.environ["GARDU_SHARD_INDEX"]
_MAY_WORK_APART = Path(__file__).with_name("may-work-apart").exists()
_HAS_HEAD = Path(__file__).with_name("has-head").exists()


def torchrun(arguments: list[str]) -> None:
    from torch.distributed import run

    options, program = _split(arguments)
    arguments = [*options, "--", *program] if program else arguments
    given = run.parse_args(arguments)  # type: ignore[no-untyped-call]
    if _NODES > 1 and (given.standalone or given.nnodes in ("1", "1:1")):
        _work_alone("--standalone" if given.standalone else "--nnodes 1")
    run.main(arguments)


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Its own options, and the script with its arguments.

    argparse would read those too, and stop at one that abbreviates two of torchrun's options.
    """
    from torch.distributed import run

    parser = run.get_args_parser()
    for index, argument in enumerate(arguments):
        if argument in ("--", "-h", "--help"):
            break
        with contextlib.suppress(SystemExit), contextlib.redirect_stderr(io.StringIO()):
            parser.parse_args(arguments[: index + 1])
            return arguments[:index], arguments[index:]
    return arguments, []


def accelerate_launch(arguments: list[str]) -> None:
    from accelerate.commands import launch

    parser = launch.launch_command_parser()
    given = parser.parse_args(arguments)
    nodes, rank = _NODES, _NODE_RANK
    if nodes > 1 and given.num_machines == 1:
        _work_alone("--num_machines 1")
        nodes, rank = 1, "0"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ["GARDU_DEVICES"]
    devices = visible if given.gpu_ids in (None, "all") else given.gpu_ids
    processes = given.num_processes or nodes * len(devices.split(","))
    if processes % nodes:
        _refuse(
            f"--num_processes counts all {nodes} nodes' processes, so it cannot be {processes}."
        )
    # A flag replaces what a config file says, and of two flags the later one counts.
    flags = [
        *(f"--num_machines={nodes}", f"--machine_rank={rank}", f"--num_processes={processes}"),
        f"--main_process_ip={os.environ['PET_MASTER_ADDR']}",
        f"--main_process_port={os.environ['PET_MASTER_PORT']}",
        *("--rdzv_backend=static", "--gpu_ids=all"),
        "--deepspeed_multinode_launcher=standard",  # The others start every node from one.
    ]
    spanning = parser.parse_args([*flags, *arguments])
    has_a_strategy = given.use_fsdp or given.use_deepspeed or given.use_megatron_lm
    kind = _distributed_type(given.config_file)
    if given.cpu or kind == "MULTI_CPU":
        os.environ["ACCELERATE_USE_CPU"] = "true"
    if processes > 1 and not has_a_strategy and kind in ("NO", "MULTI_CPU", "MULTI_GPU"):
        # Its only launcher of several processes without MPI, whatever the device.
        spanning.multi_gpu, spanning.cpu = True, False
    launch.launch_command(spanning)


def _distributed_type(config_file: str | None) -> str:
    from accelerate.commands.config import default_config_file, load_config_from_file

    if config_file is None and not os.path.isfile(default_config_file):
        return "NO"
    return str(load_config_from_file(config_file).distributed_type.value)


def deepspeed(arguments: list[str]) -> None:
    if _NODES > 1 and not _MAY_WORK_APART and "--no_ssh" not in arguments:
        _refuse("Every node would start deepspeed. Give the job 'launch: head'.")
    if _HAS_HEAD:  # Of two flags, the later one counts.
        arguments = [
            f"--hostfile={os.environ['GARDU_HOSTFILE']}",
            f"--master_addr={os.environ['MASTER_ADDR']}",
            f"--master_port={os.environ['MASTER_PORT']}",
            *arguments,
        ]
    from deepspeed.launcher import runner

    runner.main(arguments)


def _work_alone(option: str) -> None:
    if not _MAY_WORK_APART:
        _refuse(f"With {option}, the job's nodes would not train together. Remove it.")
    os.environ.update(PET_NNODES="1", PET_NODE_RANK="0", PET_STANDALONE="1")


def _refuse(cause: str) -> None:
    sys.exit(f"[gardu] {cause}")


def main(name: str, *arguments: str) -> None:
    sys.argv = [name, *arguments]
    if name == "torchrun":
        torchrun([*arguments])
    elif name == "deepspeed":
        deepspeed([*arguments])
    else:
        accelerate_launch([*arguments[1:]])  # Past `launch`.


if __name__ == "__main__":
    main(*sys.argv[1:])
