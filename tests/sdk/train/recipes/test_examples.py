"""A customer's own scripts, submitted as they are. Each result needs every rank's work."""

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support import warm
from tests.support.jobs import await_log, log_of
from tests.support.processes import ROOT, gardu
from tests.support.stacks import CREDIT_IDR, PRICE_IDR

EXAMPLES = ROOT / "examples"
MEGATRON = warm.WarmPython(
    "import megatron.core.models.gpt, megatron.core.optimizer",
    PYTHONPATH=str(Path(__file__).with_name("cuda_on_cpu")),
    LOCAL_RANK="0",  # It changes torch only in a rank.
    **warm.CPU_JOB,
)
ONE_PROCESS = "--nodes", 1, "--gpus", 1


@dataclass
class Result:
    kind: str
    log: str
    files: dict[str, Path]

    def losses(self):
        """Each step's loss, by the node and the rank that printed it."""
        found = defaultdict(list)
        for node, rank, loss in re.findall(
            r"(?:node (\d)\] )?rank (\d) step \d+ loss (\S+)", self.log
        ):
            found[int(node or 0), int(rank)].append(float(loss))
        return found


@pytest.fixture
def run_example(embedded, tmp_path):
    """Submits a spec with `gardu run`. The job must succeed, and be billed by the formula."""

    def run(spec_file, *options, gpus=4, python=warm.TORCH, **env):
        client = embedded.customer()
        # With no index, `requirements` must be met by what is installed.
        env = python.job_env() | {"PIP_NO_INDEX": 1} | env
        options += tuple(f"--env={name}={value}" for name, value in env.items())
        login = {"GARDU_URL": embedded.url, "GARDU_API_KEY": client.key}
        submitted = gardu("run", spec_file, "--detach", "--json", *options, **login)
        assert submitted.returncode == 0, submitted.stderr
        job = client.wait(json.loads(submitted.stdout)["id"])
        log = log_of(client, job)
        assert (job.state, job.exit_code) == ("succeeded", 0), log

        [attempt] = job.attempts
        assert len(set(attempt.nodes)) == min(gpus, 2)
        seconds = math.ceil((attempt.ended_at - attempt.started_at).total_seconds())
        assert job.cost_idr == gpus * seconds * PRICE_IDR // 3600
        assert client.wallet().balance_idr == CREDIT_IDR - job.cost_idr
        files = client.download(job.id, tmp_path / job.id)
        return Result(job.kind, log, {file.name: file for file in files})

    return run


def alone_in(folder, tmp_path):
    """A spec that runs the folder's script as one process, with none of its launcher's options."""
    command = 'torchrun train.py --out "$GARDU_OUTPUT_DIR"'
    spec_file = tmp_path / "alone.json"
    spec_file.write_text(json.dumps({"command": command, "code": str(EXAMPLES / folder)}))
    return spec_file


def assert_close(actual, expected, within=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=within)


def assert_shared_the_batches(spread, alone):
    """Four ranks saw different rows, and together took the steps of one process."""
    losses, [expected] = spread.losses(), alone.losses().values()
    assert sorted(losses) == [(0, 0), (0, 1), (1, 2), (1, 3)]
    assert len({own[0] for own in losses.values()}) == 4
    assert_close(np.mean(list(losses.values()), axis=0), expected)
    assert expected[-1] < expected[0] / 2


def test_ddp_follows_the_gradient_of_both_nodes_data(run_example):
    rate = 0.005  # Too slow to converge, since either node alone would reach the same end.
    result = run_example(EXAMPLES / "ddp/job.yaml", gpus=2, LR=rate)

    streams = [torch.Generator().manual_seed(rank) for rank in (0, 1)]
    bound = 3**-0.5  # As `Linear` draws its weights. DDP keeps those of rank 0.
    weights, _ = (torch.empty(3).uniform_(-bound, bound, generator=own) for own in streams)
    truth, expected = torch.tensor([2.0, -3.0, 0.5]), []
    for _ in range(200):
        inputs = torch.cat([torch.randn(64, 3, generator=own) for own in streams])
        errors = inputs @ (weights - truth)
        expected.append(errors[:64].square().mean())
        weights -= rate * 2 * errors @ inputs / len(inputs)
    assert_close([float(loss) for loss in re.findall(r"loss (\S+)", result.log)], expected[::50])


def test_deepspeed_zero_3_trains_the_model_of_one_process(run_example):
    spec_file = EXAMPLES / "deepspeed/job.yaml"
    spread = run_example(spec_file, python=warm.TRANSFORMERS)
    alone = run_example(spec_file, *ONE_PROCESS, gpus=1, python=warm.TRANSFORMERS)
    assert_shared_the_batches(spread, alone)
    gathered, whole = (torch.load(result.files["model.pt"]) for result in (spread, alone))
    assert gathered["0.weight"].shape == (64, 8)
    torch.testing.assert_close(gathered, whole, rtol=0, atol=1e-5)

    spec_file = EXAMPLES / "deepspeed/launcher.yaml"
    launched = run_example(spec_file, gpus=2, python=warm.TRANSFORMERS)
    assert "node-1: rank 1 step 1 " in launched.log
    torch.testing.assert_close(torch.load(launched.files["model.pt"]), whole, rtol=0, atol=1e-5)


def test_a_stop_lets_deepspeeds_ranks_save_and_reaches_no_other_job(embedded, tmp_path):
    """Its launcher would run `pkill -f` on every node, which a stand-in would note."""
    rank = """
        trap 'sleep 3; echo saved $RANK; exit' TERM
        # The launcher starts its ranks before it begins to catch SIGTERM.
        until grep -qE 'SigCgt:.*[4-7c-f]...$' /proc/$PPID/status; do sleep 0.1; done
        echo up; while :; do sleep 1; done
    """
    for name, text in {"pkill": f"touch {tmp_path}/called", "rank": rank}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    client = embedded.customer()
    env = warm.TRANSFORMERS.job_env() | {"PATH": f"{tmp_path}:$PATH"}
    command = f"""
        echo "PYTHONPATH=$PYTHONPATH" >.deepspeed_env
        unset PYTHONPATH  # Or it would be a fork, and its pdsh none of the job's processes.
        deepspeed --no_python {tmp_path}/rank
    """
    spec = {"command": command, "nodes": 2, "launch": "head", "env": env, "grace_period": 120}
    job = client.submit(spec)
    await_log(client, job, r": up\n", count=2)
    assert client.wait(client.cancel(job.id).id).state == "cancelled"
    assert sorted(re.findall(r"saved \d", log_of(client, job))) == ["saved 0", "saved 1"]
    assert not (tmp_path / "called").exists()


def test_a_slurm_script_trains_on_both_nodes(run_example):
    log = run_example(EXAMPLES / "slurm/train.sbatch", gpus=2).log
    assert sorted(re.findall(r"rank (\d) of 2 has the slope 3.000", log)) == ["0", "1"]


def test_accelerate_launch_trains_the_model_of_one_process(run_example, tmp_path):
    spread = run_example(EXAMPLES / "accelerate/job.yaml")
    alone = run_example(alone_in("accelerate", tmp_path), gpus=1)
    assert_shared_the_batches(spread, alone)
    weights = (load_file(result.files["model.safetensors"]) for result in (spread, alone))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)
    # 250 rows do not divide among the ranks, and none may count twice.
    [score] = re.findall(r"\d+ of 250 held-out", alone.log)
    assert score in spread.log


def test_megatron_cuts_the_model_four_ways_and_has_the_losses_of_one_process(run_example, tmp_path):
    spread = run_example(EXAMPLES / "megatron/job.yaml", python=MEGATRON)
    alone = run_example(alone_in("megatron", tmp_path), gpus=1, python=MEGATRON)
    losses, [expected] = spread.losses(), alone.losses().values()
    assert sorted(losses) == [(1, 2), (1, 3)]  # The last stage is on the second node.
    assert_close(list(losses.values()), [expected, expected])
    assert expected[-1] < expected[0] - 0.5

    whole = torch.load(alone.files["stage-0-part-0.pt"])
    name = "decoder.layers.{}.mlp.linear_fc1.weight".format
    for stage in (0, 1):
        parts = [torch.load(spread.files[f"stage-{stage}-part-{part}.pt"]) for part in (0, 1)]
        assert name(2) not in parts[0]
        for layer in (0, 1):
            joined = torch.cat([part[name(layer)] for part in parts])
            assert_close(joined, whole[name(2 * stage + layer)], within=1e-4)


def test_heat_crosses_between_the_nodes_of_a_batch_job(run_example):
    result = run_example(EXAMPLES / "heat/job.yaml")
    strips = [np.load(file) for _, file in sorted(result.files.items())]
    assert (result.kind, [len(strip) for strip in strips]) == ("batch", [32, 32, 32, 31])
    plate = np.concatenate(strips)

    points = np.arange(1, 128) / 128
    distance_squared = (points - 0.5) ** 2 + (points[:, None] - 0.45) ** 2
    # The scheme's exact result: each step only scales each of the plate's sine modes.
    modes = np.sin(np.pi * np.outer(np.arange(1, 128), points)) / 8
    decay = 0.8 * np.sin(np.pi * points / 2) ** 2
    amplitudes = modes @ np.exp(-distance_squared / 0.005) @ modes
    assert_close(plate, modes @ (amplitudes * (1 - decay - decay[:, None]) ** 300) @ modes, 1e-12)
    # The equation's own result, while the edges are still far: a Gaussian that widens.
    width = 0.005 + 4 * 300 * 0.2 / 128**2
    assert_close(plate, 0.005 / width * np.exp(-distance_squared / width), within=1e-3)
