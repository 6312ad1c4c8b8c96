"""`finetune` through the platform, on two nodes."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.forked_recipes import run_forked, signal_at_step
from tests.support.model_jobs import (
    finish,
    json_lines,
    metrics_of,
    write_json_lines,
)
from tests.support.stacks import Embedded

pytestmark = pytest.mark.timeout(600)

ROWS = [
    {"prompt": f"Café {n}; how much, for “{'kopi ' * (n % 5)}susu”?", "completion": f"€{n}\nnet"}
    for n in range(30)
]
# Seven rows a step leave the ranks with unequal shares, and eight steps go into a second epoch.
RECIPE = {"name": "finetune", "model": "debug", "data": "rows.jsonl", "method": "full"}
RECIPE |= {"steps": 8, "global_batch": 7, "learning_rate": "1e-3", "peak_tflops": 1}


@pytest.fixture(scope="module")
def client(embedded):
    return embedded.customer()


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code")
    write_json_lines(folder / "rows.jsonl", ROWS)
    table = "".join(f'"{row["prompt"]}";"{row["completion"]}";\n;;\n\n' for row in ROWS)
    messy = f"sep=;\n\n Question ;ANSWER;\n{table}".replace("\n", "\r\n")
    (folder / "messy.csv").write_bytes(messy.encode("utf-8-sig"))
    return folder


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    write_json_lines(folder / "rows.jsonl", ROWS)
    return run_forked(folder, {"one": {"recipe": RECIPE}})["one"]


def assert_same_training(done, one_process):
    expected = {step: line["loss"] for step, line in one_process.steps.items()}
    assert len(expected) == RECIPE["steps"]
    assert done.losses == pytest.approx(expected, abs=1e-5)
    assert metrics_of(done) == pytest.approx(metrics_of(one_process), abs=1e-5)
    ours, theirs = (
        load_file(run.output / "model/model.safetensors") for run in (done, one_process)
    )
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)
    progress = done.job.progress
    assert progress["step"] == RECIPE["steps"]
    assert min(progress["loss"], progress["tokens_per_s"], progress["mfu"]) > 0
    assert min(done.job.predicted.tokens_per_s, done.job.actual.tokens_per_s) > 0


def zero(stage, **more):
    return {"engine": "deepspeed", "layout": {"zero_stage": stage, "micro_batch": 2}} | more


def test_deepspeed_on_two_nodes_matches_one_process(client, code, one_process, tmp_path):
    done = finish(client, tmp_path, RECIPE | zero(3), code=code)
    assert_same_training(done, one_process)


def test_a_killed_job_resumes_as_if_nothing_had_happened(
    no_shared_mount, code, one_process, tmp_path
):
    """With FSDP2, on the same rows as a messy table."""
    env = signal_at_step("KILL", 6)
    recipe = RECIPE | {"data": "messy.csv", "checkpoint_every_steps": 2}
    done = finish(no_shared_mount.customer(), tmp_path, recipe, code=code, env=env, retries=1)
    assert len(done.job.attempts) == 2
    # The save at step 4 had begun, and may have ended.
    assert any(f"Resumed after step {n}, with {7 * n} rows seen" in done.log for n in (2, 4))
    assert_same_training(done, one_process)


def test_a_bad_row_is_named_and_costs_nothing(client, tmp_path):
    write_json_lines(tmp_path / "rows.jsonl", ROWS)
    with (tmp_path / "rows.jsonl").open("a") as file:
        file.write('\n{"prompt": "And tea?", "completion": " "}\n')
    before_idr = client.wallet().balance_idr
    job = finish(client, tmp_path, RECIPE, code=tmp_path, state="failed").job
    assert "rows.jsonl, line 32: 'completion' is empty" in job.reason.message
    assert (job.cost_idr, job.gpu_seconds, client.wallet().balance_idr) == (0, 0, before_idr)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="this machine has no GPU")
def test_both_engines_and_batch_infer_run_on_a_gpu(tmp_path):
    debug = {"name": "finetune", "model": "debug", "steps": 20, "learning_rate": "3e-3"}
    debug |= {"checkpoint_every_steps": 10, "peak_tflops": 1000}
    cases = [{"method": "full"}, {"method": "qlora"}, zero(3), zero(2, offload="optimizer")]
    with Embedded(tmp_path, nodes=1, slots=None) as stack:
        client = stack.customer()
        for number, options in enumerate(cases):
            figures = metrics_of(finish(client, tmp_path / str(number), debug | options, nodes=1))
            assert figures["held_out_loss_after"] < 0.9 * figures["held_out_loss_before"], options
        recipe = {"name": "batch-infer", "model": "debug", "max_new_tokens": 8}
        done = finish(client, tmp_path / "infer", recipe, nodes=1)
        assert [row["line"] for row in json_lines(done.output / "results.jsonl")] == [
            *range(1, 257)
        ]
