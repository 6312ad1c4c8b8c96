"""The combinations of method, engine and layout, with real ranks but no platform."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.forked_recipes import run_forked, signal_at_step
from tests.support.model_jobs import metrics_of, write_json_lines

pytestmark = pytest.mark.timeout(1800)

STEPS = 5
ROWS = [{"prompt": f"Twice {n}{'?' * n}", "completion": f"It is {2 * n}."} for n in range(7)]
RECIPE = {"name": "finetune", "model": "debug", "steps": STEPS, "global_batch": 7}
RECIPE |= {"learning_rate": 1e-3, "weight_decay": 0.1, "method": "full"}
RECOMPUTED = {"activation_checkpointing": True}


def case(ranks, engine="fsdp2", stage=3, layout=None, bf16=False, **options):
    layout = {"zero_stage": stage, "micro_batch": 2} | (layout or {})
    recipe = RECIPE | {"engine": engine, "layout": layout} | options
    return {"ranks": ranks, "recipe": recipe, "bf16": bf16}


LAYOUTS = {
    "full-unsharded": case(2, stage=0),
    "full-stage-2-offloaded": case(3, stage=2, offload="all"),
    "full-zero-1": case(2, "deepspeed", 1),
    "full-zero-2-offloaded": case(2, "deepspeed", 2, offload="optimizer"),
    "lora-stage-1": case(2, stage=1, layout=RECOMPUTED, method="lora"),
    "lora-zero-3": case(2, "deepspeed", layout=RECOMPUTED, method="lora", offload="all"),
    "qlora-stage-3": case(2, layout=RECOMPUTED, method="qlora"),
    "qlora-zero-3": case(2, "deepspeed", method="qlora"),
}
IN_BF16 = {
    "full-bf16": case(2, bf16=True),
    "qlora-bf16": case(2, method="qlora", bf16=True),
    "lora-zero-3-bf16": case(2, "deepspeed", method="lora", bf16=True),
}
# Each is stopped by SIGTERM after one step, and the next takes over its checkpoints.
HANDOVERS = [
    case(2, "deepspeed", 2),
    case(3, "deepspeed"),
    case(2),
    case(1, "deepspeed", 1),
    case(1),
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    write_json_lines(folder / "rows.jsonl", ROWS)
    alone = {method: case(1, method=method) for method in ("full", "lora", "qlora")}
    stop = signal_at_step("TERM", 1) | {"GARDU_CHECKPOINT_DIR": str(folder / "handover")}
    handover = {f"handover-{n}": run | {"env": stop} for n, run in enumerate(HANDOVERS, 1)}
    others = {
        "by-hand": case(1, data="rows.jsonl", eval_data="rows.jsonl", schedule="linear"),
        "diverging": case(1, learning_rate=1, weight_decay=1e30),
    }
    return run_forked(folder, alone | LAYOUTS | IN_BF16 | handover | others)


def figures(run, name):
    return {step: line[name] for step, line in run.steps.items()}


@pytest.mark.parametrize("name", [*LAYOUTS, *IN_BF16])
def test_a_layout_matches_one_process(runs, name):
    run, alone = runs[name], runs[name.partition("-")[0]]
    assert (run.exit_code, len(run.steps)) == (0, STEPS), run.log
    tolerance = 0.1 if name in IN_BF16 else 1e-5
    assert figures(run, "loss") == pytest.approx(figures(alone, "loss"), abs=tolerance)
    # AdamW would hide gradients that are all too large by one factor.
    assert figures(run, "grad_norm") == pytest.approx(figures(alone, "grad_norm"), rel=tolerance)
    assert metrics_of(run) == pytest.approx(metrics_of(alone), abs=tolerance)


@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_an_adapter_is_output_alone_and_lowers_the_unquantised_models_loss(runs, method):
    run = runs[method]
    base = run.folder / "home/recipe/debug"
    row = AutoTokenizer.from_pretrained(base).encode(
        "user: 3 + 4?<|end|>assistant: It is 7.<|end|>"
    )
    model, tokens = AutoModelForCausalLM.from_pretrained(base), torch.tensor([row])
    labels = tokens.masked_fill(torch.arange(len(row)) < len(row) - len("It is 7.") - 1, -100)
    before = model(tokens, labels=labels).loss
    assert (
        PeftModel.from_pretrained(model, run.output / "adapter")(tokens, labels=labels).loss
        < before
    )
    assert metrics_of(run)["held_out_loss_after"] < metrics_of(run)["held_out_loss_before"]
    assert not (run.output / "model").exists()


def test_a_checkpoint_resumes_under_another_engine_stage_and_number_of_ranks(runs):
    for step, loss in figures(runs["full"], "loss").items():
        leg = runs[f"handover-{step}"]
        assert leg.exit_code == 143, leg.log
        assert figures(leg, "loss") == pytest.approx({step: loss}, abs=1e-5)


def test_the_losses_are_those_of_a_plain_loop_on_the_answers(runs):
    run = runs["by-hand"]
    start = run.folder / "home/recipe/debug"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(start),
        AutoTokenizer.from_pretrained(start),
    )
    prompts = [tokenizer.encode(f"user: {row['prompt']}<|end|>assistant: ") for row in ROWS]
    answers = [tokenizer.encode(f"{row['completion']}<|end|>") for row in ROWS]
    inputs, labels = torch.zeros(7, 50, dtype=int), torch.full((7, 50), -100)
    for at, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        inputs[at, : len(prompt + answer)] = torch.tensor(prompt + answer)
        labels[at, len(prompt) : len(prompt + answer)] = torch.tensor(answer)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    losses = []
    for _ in range(STEPS + 1):
        loss = model(input_ids=inputs, labels=labels).loss
        losses.append(loss.item())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    assert list(figures(run, "loss").values()) == pytest.approx(losses[:-1], abs=1e-5)
    held_out = [metrics_of(run)[f"held_out_loss_{when}"] for when in ("before", "after")]
    assert held_out == pytest.approx([losses[0], losses[-1]], abs=1e-5)
    exported = AutoModelForCausalLM.from_pretrained(run.output / "model")
    assert exported(input_ids=inputs, labels=labels).loss.item() == pytest.approx(
        losses[-1], abs=1e-5
    )


def test_a_run_that_diverges_stops_and_outputs_nothing(runs):
    run = runs["diverging"]
    assert run.exit_code != 0
    assert "lower the learning_rate" in run.log
    assert list(run.output.iterdir()) == []
