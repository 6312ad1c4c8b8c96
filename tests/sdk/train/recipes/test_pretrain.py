"""`pretrain` under each layout with forked ranks, and through the platform on two nodes."""

import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gardu.spec.recipes import catalogue
from gardu.train._recipes.pretrain.corpus import Synthetic
from tests.support.forked_recipes import run_forked
from tests.support.jobs import await_log, log_of, run
from tests.support.processes import ROOT, eventually, gardu
from tests.support.stacks import Embedded

pytestmark = pytest.mark.timeout(1800)

STEPS = 4
# Gradients are over this from the first step, so a wrong norm would change the weights too.
COMMON = {"name": "pretrain", "seed": 1, "steps": STEPS, "max_grad_norm": 0.5}
TOLERANCE = 1e-5


@pytest.fixture(scope="module")
def client(embedded):
    return embedded.customer(10**8)


def submit(client, gpus, spec=None, **options):
    nodes = min(gpus, 2)
    shape = {"nodes": nodes, "gpus_per_node": gpus // nodes, "grace_period": 120}
    return client.submit(shape | {"recipe": COMMON | options} | (spec or {}))


def finished(client, job):
    job = client.wait(job.id)
    assert job.state == "succeeded", f"{job.reason}\n{log_of(client, job)}"
    return job


def figures(client, job):
    return figures_in(log_of(client, job))


def figures_in(log):
    """Each step's loss and gradient norm."""
    found = re.findall(r"step (\d+)/\d+  loss (\S+)  grad_norm (\S+)", log)
    return {int(step): (float(loss), float(norm)) for step, loss, norm in found}


def assert_alike(own, expected, steps):
    assert list(own) == list(steps)
    worst = max(abs(own[step][0] - expected[step][0]) for step in steps)
    print(f"worst difference in loss: {worst:.1e}")
    assert worst < TOLERANCE
    # Adam hides a gradient of the wrong scale from the loss.
    assert [own[s][1] for s in steps] == pytest.approx([expected[s][1] for s in steps], rel=1e-4)


def exported(client, job, folder):
    client.download(job.id, folder)
    return loaded(folder)


def loaded(folder):
    model, problems = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values()), problems
    return model


def assert_export_goes_on_alike(model, expected, steps):
    """`transformers` finds, on the next batch, the loss that the next step has."""
    data = Synthetic(model.config.vocab_size, 64, COMMON["seed"])
    numbers = range(16 * steps, 16 * (steps + 1))
    batch = torch.stack([torch.from_numpy(data.sequence(number)) for number in numbers])
    loss = model(batch, labels=batch).loss.item()
    assert loss == pytest.approx(expected[steps + 1][0], abs=TOLERANCE)


RECOMPUTED = {"activation_checkpointing": True}
LAYOUTS = {
    "ddp": ("debug", 2, {"dp": 2, "grad_accum": 2}),
    "fsdp2": ("debug", 2, {"zero_stage": 3, "grad_accum": 2} | RECOMPUTED),
    "hybrid-zero2": ("debug", 4, {"dp_shard": 2, "zero_stage": 2, "grad_accum": 2}),
    "tied-tensor": ("debug-qwen", 2, {"tp": 2}),
    "tensor-loss-in-pieces": ("debug", 2, {"tp": 2, "micro_batch": 16}),
    "tied-pipeline": ("debug-qwen", 2, {"pp": 2, "grad_accum": 4}),
    "experts-zero1-tensor": ("debug-moe", 4, {"tp": 2, "zero_stage": 1, "grad_accum": 2}),
    "experts-fsdp2-pipeline": ("debug-moe", 4, {"pp": 2, "zero_stage": 3} | RECOMPUTED),
}


def forked_run(ranks, **options):
    recipe = catalogue.read(COMMON | options).fitted(1, ranks)  # As the server does.
    return {"ranks": ranks, "recipe": recipe.model_dump(mode="json")}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    cases = {
        name: forked_run(ranks, model=model, layout=layout)
        for name, (model, ranks, layout) in LAYOUTS.items()
    }
    # A batch has 2**19 logits, so each rank takes its half in four pieces.
    cases["tensor-loss-in-pieces"]["piece_logits"] = 2**16
    for model, _, _ in LAYOUTS.values():
        cases[model] = forked_run(1, model=model, steps=STEPS + 1)
    return run_forked(tmp_path_factory.mktemp("runs"), cases)


@pytest.fixture
def alone(runs):
    """One process's figures for a model, for one step more than the others take."""
    return lambda model: figures_in(runs[model].log)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_trains_and_exports_as_one_process_does(runs, alone, name):
    run, expected = runs[name], alone(LAYOUTS[name][0])
    assert run.exit_code == 0, run.log
    assert_alike(figures_in(run.log), expected, range(1, STEPS + 1))
    assert_export_goes_on_alike(loaded(run.output), expected, STEPS)


def test_a_plan_runs_and_is_set_beside_what_happened(embedded, client, tmp_path):
    login = {"GARDU_URL": embedded.url, "GARDU_API_KEY": client.key, "cwd": tmp_path}
    flags = "--model debug --tokens 10k --seq-len 64 --global-batch 16 --gpu-type cpu --gpus 2"
    planned = gardu("plan", *flags.split(), "--out", "job.yaml", **login)
    assert "Rp148.000 an hour" in planned.stdout, planned.stderr
    ran = gardu("run", "job.yaml", **login)
    assert ran.returncode == 0, ran.stderr
    assert re.search(r"Predicted: [\d,]+ tokens/s.*\nActual: +[\d,]+ tokens/s.*Rp", ran.stderr)


def test_the_example_learns_and_reports_its_speed(cold_nodes, alone):
    client = cold_nodes.customer(10**8)
    login = {"GARDU_URL": cold_nodes.url, "GARDU_API_KEY": client.key}
    ran = gardu("run", ROOT / "examples/pretrain/job.yaml", "--detach", "--json", **login)
    assert ran.returncode == 0, ran.stderr
    job = finished(client, client.job(json.loads(ran.stdout)["id"]))
    own = figures(client, job)
    assert own[1] == pytest.approx(alone("debug")[1], abs=TOLERANCE)
    assert (job.progress["step"], job.progress["mfu"]) == (20, None)
    assert job.progress["loss"] < 0.7 * own[1][0]
    assert job.progress["tokens_per_s"] > 0


def test_a_checkpoint_goes_on_under_other_layouts_on_nodes_with_no_shared_mount(
    no_shared_mount, alone, tmp_path
):
    legs = [(1, 2, {"zero_stage": 3}), (3, 4, {"tp": 2, "pp": 2}), (STEPS, 1, {})]
    client, spec, done, expected = no_shared_mount.customer(10**8), {}, 0, alone("debug-qwen")
    for steps, gpus, layout in legs:
        options = {"model": "debug-qwen", "steps": steps, "checkpoint_every_steps": 1}
        job = finished(client, submit(client, gpus, spec, **options, layout=layout))
        assert_alike(figures(client, job), expected, range(done + 1, steps + 1))
        assert_export_goes_on_alike(exported(client, job, tmp_path / job.id), expected, steps)
        spec, done, earlier = {"resume_from": job.id}, steps, spec
    _, kept = run(client, "cd $GARDU_RESUME_DIR; echo */checkpoint-*", **earlier)
    assert kept.split() == ["attempt-1/checkpoint-2", "attempt-1/checkpoint-3"]


def test_an_interrupted_job_goes_on_exactly_where_it_was_in_its_data(embedded, client, tmp_path):
    rows = [f"{n};Kalimat ke-{n} di café ini berbunyi {n * n}." for n in range(100)]
    (tmp_path / "text.csv").write_bytes("\r\n".join(["no;Text", *rows]).encode("utf-8-sig"))
    client.volumes.create("texts")
    client.volumes.upload(tmp_path / "text.csv", "texts")
    options = {"data": "texts:/text.csv", "peak_tflops": "0,5", "layout": {"zero_stage": 3}}
    job = submit(client, 2, **options, steps=10**6)
    await_log(client, job, "step 2/")
    embedded.admin.preempt(job.id)
    stopped_at = int(await_log(client, job, r"resumed after step (\d+)")[0])
    await_log(client, job, f"step {stopped_at + 2}/")
    client.wait(client.cancel(job.id).id)
    steady = finished(client, submit(client, 2, **options, steps=stopped_at + 2))
    assert figures(client, steady).items() <= figures(client, job).items()
    assert log_of(client, job).count(f"step {stopped_at}/") == 1

    flops_per_token = 6 * (4 * 36_864 + 512 * 64) + 12 * 4 * 64 * 64
    flops_per_s = steady.progress["tokens_per_s"] * flops_per_token
    assert steady.progress["mfu"] == pytest.approx(flops_per_s / (2 * 0.5e12))
    assert exported(client, steady, tmp_path / "model").config.eos_token_id == 256
    assert AutoTokenizer.from_pretrained(tmp_path / "model").encode("café") == [*"café".encode()]


def test_a_bad_row_is_named_before_anything_is_billed(client, tmp_path):
    (tmp_path / "text.jsonl").write_text('{"text": "baik"}\n\n{"teks": "salah"}\n')
    job = submit(client, 2, {"code": client.upload_code(tmp_path).id}, data="text.jsonl")
    job = client.wait(job.id)
    assert (job.state, job.reason.code, job.cost_idr) == ("failed", "bad_input", 0)
    assert "text.jsonl, line 3: has no 'text', only teks" in job.reason.message


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_it_learns_in_bf16_on_real_gpus(tmp_path):
    with Embedded(tmp_path, nodes=1, slots=None) as stack:
        eventually(lambda: list(stack.node_states().values()) == ["ready"], "the node")
        stack.admin.set_price(next(stack.admin.nodes()).gpu_type, 1000)
        client = stack.customer()
        spec = {"gpus_per_node": min(torch.cuda.device_count(), 2)}
        job = finished(client, submit(client, 1, spec, steps=20, layout={"zero_stage": 3}))
        assert "× cuda" in log_of(client, job)
        assert job.progress["loss"] < 0.7 * figures(client, job)[1][0]
        assert exported(client, job, tmp_path / "model").dtype == torch.bfloat16
