"""Runs recipes off the platform, with real ranks that are forks of a warm Python."""

import json
import os
from contextlib import ExitStack

from tests.support import warm
from tests.support.processes import ROOT, clean_env, free_port

_STAGE = str(ROOT / "tests/support/recipe_stage.py")


class Forked:
    """What one run left."""

    def __init__(self, folder, exit_code):
        self.folder, self.output = folder, folder / "output"
        self.log = (folder / "log").read_text()
        self.exit_code = exit_code
        progress = folder / "progress.jsonl"
        lines = map(json.loads, progress.read_text().splitlines() if progress.exists() else [])
        self.steps = {line["step"]: line for line in lines if "step" in line}


def signal_at_step(name, step):
    """For the `env` of a warm job: rank 0 of its first attempt gets this signal."""
    hook = ROOT / "tests/support/signal_at_step.py"
    return {"TEST_FORK_HOOK": str(hook), "TEST_SIGNAL": f"{name} {step}"}


def run_forked(folder, runs):
    """`runs` maps a name to a run. Their code folder is `folder`.

    A run has a `recipe`, and perhaps a number of `ranks`, an `env`, `bf16` or `piece_logits`.
    """
    return {name: _run(folder / name, run) for name, run in runs.items()}


def _run(folder, run):
    for name in ("home", "output", "checkpoints"):
        (folder / name).mkdir(parents=True)
    env = {
        "HOME": folder / "home",
        "GLOO_SOCKET_IFNAME": "lo",
        "GARDU_RECIPE": json.dumps(run["recipe"]),
        "GARDU_OUTPUT_DIR": folder / "output",
        "GARDU_CHECKPOINT_DIR": folder / "checkpoints",
        "GARDU_PROGRESS_FILE": folder / "progress.jsonl",
    } | run.get("env", {})
    count = run.get("ranks", 1)
    gang = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    gang |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    ranks = [env | gang | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(count)]
    exit_code = _together("prepare", folder, run, [env]) or _together("run", folder, run, ranks)
    return Forked(folder, exit_code)


def _together(stage, folder, run, envs):
    python = warm.TORCH if run["recipe"]["name"] == "pretrain" else warm.TRANSFORMERS
    arguments, processes = ["-P", _STAGE, stage, json.dumps(run)], []
    with ExitStack() as exits, open(os.devnull) as nothing, (folder / "log").open("ab") as log:
        for env in envs:
            whole_env = clean_env(**warm.CPU_JOB, **env)
            processes.append(python.fork(arguments, [nothing, log, log], whole_env, folder.parent))
            exits.callback(processes[-1].kill)
        exit_codes = [process.wait() for process in processes]
    return next(filter(None, exit_codes), 0)
