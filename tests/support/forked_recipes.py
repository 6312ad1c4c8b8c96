"""Runs recipes off the platform, in forks of one process, so that the imports are paid once.

Reads a JSON list of runs from standard input. Each has a `folder`, a `recipe`, its number of
`ranks`, and perhaps an `env`, `bf16` or `piece_logits`. A run leaves `log`, `progress.jsonl` and
`output/` in its folder.
"""

import json
import multiprocessing
import os
import runpy
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from tests.support.processes import FAST_START, ROOT, clean_env, free_port

SIGNAL_AT_STEP = ROOT / "tests/sdk/train/recipes/signal_at_step"
_SLOW_IMPORTS = {
    "pretrain": ["torch._dynamo", "gardu.train._recipes.pretrain.loop"],
    "finetune": [
        "peft",
        "transformers.models.llama.modeling_llama",
        "gardu.train._recipes.finetune.training",
    ],
    "batch-infer": [
        "transformers.models.llama.modeling_llama",
        "gardu.train._recipes.batch_infer.rounds",
    ],
}


class Forked:
    """What one run left."""

    def __init__(self, folder):
        self.folder, self.output = folder, folder / "output"
        self.log = (folder / "log").read_text()
        self.exit_code = int((folder / "exit").read_text())
        progress = folder / "progress.jsonl"
        lines = map(json.loads, progress.read_text().splitlines() if progress.exists() else [])
        self.steps = {line["step"]: line for line in lines if "step" in line}


def run_forked(folder, runs, timeout_seconds=1800):
    """`runs` maps a name to a run. Their code folder is `folder`."""
    listed = [{"folder": str(folder / name), "ranks": 1} | run for name, run in runs.items()]
    path = os.pathsep.join([str(ROOT), FAST_START["PYTHONPATH"]])
    subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=json.dumps(listed).encode(),
        cwd=folder,
        env=clean_env(PYTHONPATH=path, OMP_NUM_THREADS=1, GLOO_SOCKET_IFNAME="lo"),
        timeout=timeout_seconds,
        check=True,
    )
    return {name: Forked(folder / name) for name in runs}


def _stage(stage, run, env):
    os.environ.update({name: str(value) for name, value in env.items()})
    log = os.open(Path(run["folder"], "log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    runpy.run_path(str(SIGNAL_AT_STEP / "sitecustomize.py"))
    if run.get("bf16"):  # What a GPU would compute in.
        import_module("gardu.train._recipes.ranks").Ranks.dtype = import_module("torch").bfloat16
    if "piece_logits" in run:
        import_module("gardu.train._recipes.losses").PIECE_LOGITS = run["piece_logits"]
    import_module("gardu.train._recipes.__main__").main(stage)


def _together(stage, run, envs):
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=_stage, args=(stage, run, env)) for env in envs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return next((process.exitcode for process in processes if process.exitcode), 0)


def _run(run):
    folder, count = Path(run["folder"]), run["ranks"]
    for name in ("home", "output", "checkpoints"):
        (folder / name).mkdir(parents=True)
    env = {
        "HOME": folder / "home",
        "GARDU_RECIPE": json.dumps(run["recipe"]),
        "GARDU_OUTPUT_DIR": folder / "output",
        "GARDU_CHECKPOINT_DIR": folder / "checkpoints",
        "GARDU_PROGRESS_FILE": folder / "progress.jsonl",
    } | run.get("env", {})
    gang = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    gang |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    ranks = [env | gang | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(count)]
    exit_code = _together("prepare", run, [env]) or _together("run", run, ranks)
    (folder / "exit").write_text(str(exit_code))


if __name__ == "__main__":
    runs = json.load(sys.stdin)
    # The usual way to look for a GPU starts CUDA, which a fork then cannot use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    needs = import_module("gardu.train._recipes.needs")
    with_deepspeed = any(each["recipe"].get("engine") == "deepspeed" for each in runs)
    needs.hide_packages(with_deepspeed=with_deepspeed)  # As a job does before its imports.
    for each in runs:
        for module in _SLOW_IMPORTS[each["recipe"]["name"]]:
            import_module(module)
    if with_deepspeed:
        import_module("deepspeed")
    for each in runs:
        _run(each)
