import json

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from gardu.train._recipes.batch_infer.results import Results
from tests.support.forked_recipes import run_forked, signal_at_step
from tests.support.model_jobs import (
    example_recipe,
    finish,
    json_lines,
    require_hub,
    write_json_lines,
)
from tests.support.processes import ROOT

pytestmark = pytest.mark.timeout(600)

ROWS = [{"id": n, "prompt": f"Café {n}{' lagi' * (n % 7)}?"} for n in range(53)]
GREEDY = {"name": "batch-infer", "model": "debug", "data": "rows.jsonl"}
GREEDY |= {"batch_size": 3, "max_new_tokens": 6, "peak_tflops": 1}
SAMPLED = GREEDY | {"temperature": 1, "checkpoint_every_seconds": 1e-6}


@pytest.fixture(scope="module")
def client(embedded):
    return embedded.customer()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    write_json_lines(folder / "rows.jsonl", ROWS)
    write_json_lines(folder / "fewer.jsonl", ROWS[1:])
    shared = {"GARDU_CHECKPOINT_DIR": str(folder / "checkpoints")}
    tuning = {"name": "finetune", "model": "debug", "steps": 5, "learning_rate": 0.01}
    embedding = {"name": "batch-infer", "model": "debug", "data": "rows.jsonl", "task": "embed"}
    return run_forked(
        folder,
        {
            "greedy": {"recipe": GREEDY, "ranks": 2},
            "sampled": {"recipe": SAMPLED},
            "stopped": {
                "recipe": GREEDY | {"temperature": 1},
                "ranks": 3,
                "env": shared | signal_at_step("TERM", 2),
            },
            "inherited": {
                "recipe": SAMPLED,
                "env": {"GARDU_RESUME_DIR": shared["GARDU_CHECKPOINT_DIR"]},
            },
            "resumed": {"recipe": SAMPLED, "ranks": 2, "env": shared},
            "changed": {"recipe": SAMPLED | {"data": "fewer.jsonl"}, "env": shared},
            "tuned": {"recipe": tuning | {"merge": True, "global_batch": 4}},
            "adapted": {"recipe": GREEDY | {"adapter": "tuned/output/adapter"}},
            "merged": {"recipe": GREEDY | {"model": "./tuned/output/model"}},
            "embedded": {"recipe": embedding | {"pooling": "last", "max_seq_len": 30}},
        },
    )


def results_of(run):
    assert [path.name for path in run.output.iterdir()] == ["results.jsonl"], run.log
    return json_lines(run.output / "results.jsonl")


def test_answers_are_those_of_each_prompt_alone(runs):
    folder = runs["greedy"].folder / "home/recipe/debug"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    results = results_of(runs["greedy"])
    assert len({result["output"] for result in results}) > 5
    for line, (row, result) in enumerate(zip(ROWS, results, strict=True), 1):
        prompt = tokenizer.encode(f"user: {row['prompt']}<|end|>assistant: ")
        answer = model.generate(torch.tensor([prompt]), max_new_tokens=6)[0, len(prompt) :]
        assert result == {
            "line": line,
            "input": row,
            "output": tokenizer.decode(answer, skip_special_tokens=True),
            "finish_reason": "stop" if answer[-1] == tokenizer.eos_token_id else "length",
            "prompt_tokens": len(prompt),
            "completion_tokens": len(answer),
        }


def test_a_killed_job_writes_each_row_once_and_in_order(runs, no_shared_mount, tmp_path):
    write_json_lines(tmp_path / "rows.jsonl", ROWS)
    env = signal_at_step("KILL", 5)
    client = no_shared_mount.customer()
    client.volumes.create("sets")
    client.volumes.upload(tmp_path / "rows.jsonl", "sets")
    done = finish(client, tmp_path, SAMPLED | {"data": "sets:/rows.jsonl"}, env=env, retries=1)
    assert len(done.job.attempts) == 2
    # The save of the fourth round had begun, and may have ended.
    assert any(f"Resumed after row {rows}." in done.log for rows in (18, 24))
    assert [result["input"] for result in results_of(done)] == ROWS
    assert results_of(done) == results_of(runs["sampled"]) != results_of(runs["greedy"])
    progress = done.job.progress
    assert (progress["step"], progress["rows"]) == (18, len(ROWS))
    assert min(progress["tokens_per_s"], progress["mfu"]) > 0
    assert min(done.job.predicted.tokens_per_s, done.job.actual.tokens_per_s) > 0


@pytest.mark.parametrize("name", ["resumed", "inherited"])
def test_a_stopped_run_goes_on_with_another_number_of_ranks(runs, name):
    assert (runs["stopped"].exit_code, list(runs["stopped"].output.iterdir())) == (143, [])
    assert "Resumed after row 18." in runs[name].log
    assert min(runs[name].steps) > 6
    assert results_of(runs[name]) == results_of(runs["sampled"])


def test_results_of_other_data_are_not_taken_up(runs):
    assert "has changed" in runs["changed"].log
    assert [result["input"] for result in results_of(runs["changed"])] == ROWS[1:]


def test_an_adapter_answers_as_the_merged_model_does(runs):
    assert results_of(runs["adapted"]) == results_of(runs["merged"]) != results_of(runs["greedy"])


def test_long_texts_are_cut_counted_and_pooled_without_their_padding(runs):
    run = runs["embedded"]
    folder = run.folder / "home/recipe/debug"
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    tokens = [tokenizer.encode(row["prompt"]) for row in ROWS]
    assert f"Truncated {sum(len(row) > 30 for row in tokens)} rows to 30 tokens" in run.log
    for row, result in zip(tokens, results_of(run), strict=True):
        state = model(torch.tensor([row[:30]])).last_hidden_state[0, -1]
        assert result["embedding"] == pytest.approx((state / state.norm()).tolist(), abs=1e-5)


def test_a_real_models_embeddings_are_its_mean_pooled_states(client, tmp_path):
    recipe = example_recipe("batch-infer")
    require_hub(name := recipe["model"])
    code = ROOT / "examples/batch-infer"
    results = results_of(finish(client, tmp_path, recipe, code=code))
    assert [result["input"]["id"] for result in results] == [f"r{n}" for n in range(1, 13)]
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    for result in results:
        inputs = tokenizer(result["input"]["text"], return_tensors="pt")
        mean = model(**inputs).last_hidden_state[0].mean(0)
        assert result["embedding"] == pytest.approx((mean / mean.norm()).tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("pieces", "rows"),
    [
        pytest.param({(0, 4): None, (4, 6): None}, 6, id="in-a-row"),
        pytest.param({(0, 4): None, (2, 9): None, (4, 6): None}, 9, id="of-a-replaced-attempt"),
        pytest.param({(0, 4): None, (6, 9): None}, 4, id="one-never-uploaded"),
        pytest.param({(0, 4): -1, (4, 6): None}, 3, id="one-cut-short"),
    ],
)
def test_saved_pieces_give_each_row_once(pieces, rows, tmp_path, monkeypatch):
    monkeypatch.setenv("GARDU_CHECKPOINT_DIR", str(tmp_path))
    (tmp_path / "results-f").mkdir()
    for (start, stop), cut in pieces.items():
        text = "".join(f"{json.dumps({'row': n})}\n" for n in range(start, stop))
        (tmp_path / f"results-f/rows-{start}-{stop}.jsonl").write_text(text[:cut])
    results = Results(tmp_path / "growing", "f")
    results.resume()
    results.move_to(tmp_path / "whole")
    assert (results.rows, json_lines(tmp_path / "whole")) == (
        rows,
        [{"row": n} for n in range(rows)],
    )
