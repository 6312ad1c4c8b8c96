"""What `prepare` makes of rows and models, in this process."""

import json
import math
import re
import sys
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pyarrow
import pytest
import torch
from pyarrow import parquet
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

from gardu.errors import InputError
from gardu.spec.recipes import catalogue
from gardu.train._recipes import batch_infer, finetune, lineage
from gardu.train._recipes.batch_infer import rounds
from gardu.train._recipes.batch_infer.embedding import TextEmbedder
from gardu.train._recipes.batch_infer.generation import Generator
from gardu.train._recipes.conversations import Conversation
from gardu.train._recipes.debug_model import make_debug_model
from gardu.train._recipes.finetune import tokenizing
from gardu.train._recipes.finetune.examples import Examples
from gardu.train._recipes.pretrained import load_model, load_tokenizer
from gardu.train._recipes.ranks import Ranks
from gardu.train._recipes.speed import ModelFlops
from tests.support.model_jobs import json_lines, write_json_lines

ALONE = Ranks(0, 1, 0, torch.device("cpu"))
PAIR = {"prompt": "Q", "completion": "A"}
CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
ASKED = "user: Q<|end|>assistant: [A<|end|>]"


@pytest.fixture(autouse=True)
def _job_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for recipe in (finetune, batch_infer):  # Other tests in this process may want them.
        monkeypatch.setattr(recipe, "hide_packages", lambda: None)


@pytest.fixture
def own_model(tmp_path):
    return make_debug_model().rename(tmp_path / "mine")


def prepare(folder, rows, **options):
    write_json_lines(folder / "rows.jsonl", rows)
    given = {"name": "finetune", "model": "debug", "data": "rows.jsonl"} | options
    (finetune if given["name"] == "finetune" else batch_infer).prepare(catalogue.read(given))


def shown(tokenizer, tokens):
    """The text, with what is learnt in brackets."""
    parts = (
        f"[{tokenizer.decode(t)}]" if t >= 0 else tokenizer.decode(~t) for t in tokens.tolist()
    )
    return "".join(parts).replace("][", "")


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"text": " Once "}, {}, "[Once<|end|>]"),
        (PAIR, {}, ASKED),
        ({"Question": "Q", "Answer": "A", "id": 4}, {}, ASKED),
        ({"instruction": "Q", "input": "", "output": "A"}, {}, ASKED),
        ({"instruction": "Q", "input": "C", "output": "A"}, {}, ASKED.replace("Q", "Q\n\nC")),
        ({"soal": "Q", "kunci": "A"}, {"prompt_field": "Soal", "completion_field": "kunci"}, ASKED),
        ({"prompt": "Q", "completion": 0}, {}, ASKED.replace("[A", "[0")),
        (PAIR | {"system": "S"}, {}, f"system: S<|end|>{ASKED}"),
        (PAIR, {"chat_template": False}, "Q\n[A<|end|>]"),
        ({"messages": CHAT * 2}, {}, ASKED * 2),
        ({"messages": json.dumps(CHAT)}, {}, ASKED),
        ({"messages": repr(CHAT)}, {}, ASKED),
        ({"messages": "", "text": "Once", "prompt": "", "completion": ""}, {}, "[Once<|end|>]"),
        (PAIR | {"messages": None, "text": None}, {}, ASKED),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, {}, ASKED),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            {},
            ASKED,
        ),
    ],
)
def test_the_loss_is_on_the_answer(tmp_path, row, options, expected):
    prepare(tmp_path, [row], **options)
    tokens = Examples(1, 0, 0).batch(0, 1)[0]
    assert shown(load_tokenizer(tmp_path / "recipe/debug"), tokens) == expected


def test_parquet_with_mixed_calls_gives_the_tokens_of_jsonl(tmp_path):
    calls = [{"name": "a", "arguments": {"x": 1}}, {"name": "b", "arguments": {"y": "z"}}]
    answers = [{"role": "assistant", "tool_calls": [{"function": call}]} for call in calls]
    rows = [{"messages": [CHAT[0], answer]} for answer in (*answers, CHAT[1])]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    for data in ("rows.jsonl", "rows.parquet"):
        prepare(tmp_path, rows, data=data)  # The second adds its rows to the first's.
    tokenizer = load_tokenizer(tmp_path / "recipe/debug")
    texts = [shown(tokenizer, tokens) for tokens in Examples(0, 0, 0).held_out()]
    assert texts[:3] == texts[3:]
    assert f"[<tool_call>{json.dumps(calls[1])}</tool_call><|end|>]" in texts[1]


@pytest.mark.parametrize("task", ["generate", "embed"])
def test_a_model_that_gives_nan_gives_no_results(own_model, task):
    recipe = catalogue.read({"name": "batch-infer", "model": "debug", "task": task})
    kind, given = (
        (Generator, {"tokens": [5]}) if task == "generate" else (TextEmbedder, {"text": "a"})
    )
    worker = kind(own_model, recipe.model_copy(update={"max_new_tokens": 2}), ALONE)
    line = json.dumps({"line": 3, "input": {"note": math.nan}} | given).encode()
    assert b'"input": {"note": null}' in rounds._share(worker, [line]).lines[0]
    worker.model.get_input_embeddings().weight.data.fill_(math.nan)
    with pytest.raises(InputError, match="not finite for line 3"):
        rounds._share(worker, [line])


def test_a_text_that_is_cut_to_be_embedded_says_so(tmp_path):
    rows = [{"text": "short"}, {"text": "long " * 9}]
    prepare(tmp_path, rows, name="batch-infer", task="embed", max_seq_len=20)
    prepared = json_lines(tmp_path / "recipe/rows.jsonl")
    assert [row.get("truncated") for row in prepared] == [None, True]


REASONING = (
    "{% for m in messages %}{{ m.role }}: {{ '<think/>' if loop.last and m.role == 'assistant' }}"
    "{{ m.content }}{{ eos_token }}{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)


@pytest.mark.parametrize("is_fast", [True, False])
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        pytest.param(None, "User:\nQ\nAssistant:\n[A<|end|>]\n" * 2, id="a-base-model"),
        pytest.param(REASONING, ASKED + ASKED.replace("[A", "[<think/>A"), id="rewrites-turns"),
    ],
)
def test_answers_are_found_in_other_templates(own_model, template, expected, is_fast, monkeypatch):
    tokenizer = load_tokenizer(own_model)
    tokenizer.chat_template = template
    tokenizing.give_chat_template(tokenizer)
    monkeypatch.setattr(type(tokenizer), "is_fast", is_fast)
    marked = tokenizing.mark(tokenizer, Conversation(CHAT * 2), as_chat=True)
    [tokens] = tokenizing.encode(tokenizer, marked)
    assert shown(tokenizer, tokens) == expected


def test_each_epoch_has_every_training_row_once_and_no_held_out_one(tmp_path):
    prepare(tmp_path, [{"text": str(n)} for n in range(20)])
    examples = Examples(20, 4, 1)
    first, second, held_out = (
        [row.tobytes() for row in rows]
        for rows in (examples.batch(0, 16), examples.batch(16, 16), examples.held_out())
    )
    assert first != second
    assert sorted(first) == sorted(second)
    assert len({*first, *held_out}) == 20


@pytest.mark.parametrize(
    ("skips", "fate", "training"),
    [
        (False, "Truncated 1 row to max_seq_len (30 tokens), first on line 2.", "3 rows for 3"),
        (True, "Left out 1 row longer than max_seq_len (30 tokens), first on", "2 rows for 2"),
    ],
)
def test_long_rows_are_cut_or_left_out_as_asked(tmp_path, capsys, skips, fate, training):
    rows = [PAIR, PAIR | {"completion": "A" * 40}, PAIR, PAIR]
    prepare(tmp_path, rows, max_seq_len=30, skip_long_rows=skips, epochs=3, global_batch=4)
    printed = capsys.readouterr().out
    assert fate in printed
    assert f"Training on {training} steps, with 1 held out." in printed


def test_every_token_of_a_long_text_is_learnt_once(tmp_path):
    text = " ".join(map(str, range(700)))
    prepare(tmp_path, [{"text": text}])
    pieces = Examples(0, 0, 0).held_out()
    learnt = [token for piece in pieces for token in piece[1:].tolist()]
    assert [len(piece) for piece in pieces[:-1]] == [1024, 1024]
    assert load_tokenizer(tmp_path / "recipe/debug").decode(learnt) == f"{text[1:]}<|end|>"


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "rows.jsonl: has no rows"),
        (
            [PAIR, {"soal": "Q"}],
            {},
            "line 2: needs 'text', 'messages', or 'prompt' and 'completion'",
        ),
        ([PAIR, {"prompt": "Q", "completion": None}], {}, "line 2: 'completion' is empty"),
        ([{"prompt": "Q", "completion": "", "text": "Q"}], {}, "line 1: 'completion' is empty"),
        ([{"text": {"a": 1}}], {}, "line 1: 'text' must be text"),
        ([{"messages": "hello"}], {}, "line 1: 'messages' must be a list of messages"),
        ([{"messages": CHAT[:1]}], {}, "line 1: has no answer"),
        ([{"messages": [{"role": "boss", "content": "Q"}]}], {}, "message 1 has the role 'boss'"),
        ([PAIR], {"prompt_field": "soal"}, "has no 'soal'; it has 'prompt', 'completion'"),
        (
            [PAIR, PAIR | {"prompt": "Q" * 40}, PAIR | {"prompt": "Q" * 50}],
            {"max_seq_len": 30},
            "line 2: no answer starts within max_seq_len (30 tokens), like 1 later row; "
            "set max_seq_len: 70 to",
        ),
        ([PAIR, PAIR | {"completion": "A" * 1024}], {}, "line 2: is longer than max_seq_len (1024"),
        ([PAIR], {"max_seq_len": 4, "skip_long_rows": True}, "has no rows within max_seq_len"),
        ([PAIR], {"max_seq_len": 2000}, "reads at most 1024 tokens"),
        ([PAIR], {"eval_rows": 1}, "eval_rows: must leave some"),
        ([PAIR], {"eval_data": "held.csv"}, "eval_data: there is no 'held.csv'"),
        ([PAIR], {"lora_targets": "q_proj c_attn"}, "the model has no 'c_attn'"),
        ([PAIR], {"model": "./absent"}, "model: there is no 'absent'"),
        ([PAIR, {"prompt": "Q" * 900}], {"name": "batch-infer"}, "line 2: has 918 tokens"),
        ([{"id": 1}], {"name": "batch-infer", "task": "embed"}, "line 1: needs 'text'"),
        ([PAIR], {"name": "batch-infer", "adapter": "recipe"}, "has no adapter_config.json"),
    ],
)
def test_bad_input_is_named(tmp_path, rows, options, message):
    (tmp_path / "recipe").mkdir()
    with pytest.raises(InputError, match=re.escape(message)):
        prepare(tmp_path, rows, **options)


def with_code(folder):
    (folder / "own.py").write_text("raise SystemExit('ran')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))


def less_one_weight(folder):
    weights = {name: w.clone() for name, w in load_file(folder / "model.safetensors").items()}
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (with_code, "code that comes with a model is never run"),
        (less_one_weight, "lacks 1 of its weights, such as lm_head.weight"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "model.safetensors").write_text("version"), "cannot be loaded"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (AutoConfig.for_model("bert").save_pretrained, "not a causal language model"),
    ],
)
def test_an_unusable_model_is_named(tmp_path, own_model, spoil, message):
    spoil(own_model)
    with pytest.raises(InputError, match=f"model: './mine' .*{message}"):
        prepare(tmp_path, [PAIR], model="./mine")


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(InputError, match=r"lacks bitsandbytes; .*gardu\[recipes\]"):
        prepare(tmp_path, [PAIR], method="qlora")


@pytest.fixture
def hub_answering(tmp_path, monkeypatch):
    """Puts a server that gives every request one answer in the hub's place."""
    answer = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(answer[0])
            self.send_header("X-Error-Code", answer[1])
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        api = huggingface_hub.HfApi(f"http://127.0.0.1:{server.server_port}", token=False)
        monkeypatch.setattr(huggingface_hub, "model_info", api.model_info)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        yield lambda *given: answer.extend(given)
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "code", "error", "message"),
    [
        (401, "RepoNotFound", InputError, "has no model 'org/model'"),
        (403, "GatedRepo", InputError, "'org/model' is gated.*HF_TOKEN"),
        (404, "RevisionNotFound", InputError, "has no revision 'v2'"),
        (500, "", SystemExit, "'org/model' could not be fetched"),
    ],
)
def test_the_hubs_refusal_is_explained(tmp_path, hub_answering, status, code, error, message):
    hub_answering(status, code)
    with pytest.raises(error, match=message):
        prepare(tmp_path, [PAIR], model="org/model", revision="v2")


def test_a_nodes_own_copy_serves_while_the_hub_is_down(tmp_path, hub_answering, own_model, capsys):
    hub_answering(500, "")
    cached = tmp_path / "hub/models--org--model"
    for name in ("refs", "snapshots"):
        (cached / name).mkdir(parents=True)
    (cached / "refs/main").write_text("a" * 40)
    own_model.rename(cached / "snapshots" / ("a" * 40))
    prepare(tmp_path, [PAIR], model="org/model")
    assert "the node's own copy of org/model" in capsys.readouterr().out


def test_flops_are_those_that_torch_counts(own_model):
    model = load_model(own_model, "auto")
    model.set_attn_implementation("eager")  # The counter does not see into SDPA on a CPU.
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 100, dtype=int)).logits.sum().backward()
    assert ModelFlops(model).training([100]) == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_an_array_on_one_line_keeps_every_row(tmp_path, capsys):
    (tmp_path / "rows.json").write_text(json.dumps([PAIR] * 300))
    prepare(tmp_path, [], data="rows.json")
    assert "rows.json: 300 rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([PAIR] * 3, {}, None),
        ([PAIR] * 4, {"steps": 3}, None),
        ([PAIR] * 4, {}, "already at step 2"),
        ([PAIR] * 3, {"steps": 1}, "already at step 2"),
        ([PAIR] * 3, {"lora_rank": 4}, "has lora_rank 16, and this one 4"),
        ([PAIR] * 3, {"method": "full"}, "has method lora or qlora, and this one full"),
    ],
)
def test_a_job_goes_on_only_where_it_can_and_would_train(
    tmp_path, monkeypatch, rows, options, cause
):
    (saved := tmp_path / "attempt-1/checkpoint-2").mkdir(parents=True)
    (saved / ".complete").touch()
    monkeypatch.setenv("GARDU_CHECKPOINT_DIR", str(tmp_path))
    prepare(tmp_path, [PAIR] * 3, steps=2)
    plan = json.loads((tmp_path / "recipe/plan.json").read_text())
    lineage.record("finetune", plan["fixed"] | {"data": plan["fingerprint"]})
    monkeypatch.setenv("GARDU_RESUME_DIR", str(tmp_path))
    with pytest.raises(InputError, match=cause) if cause else nullcontext():
        prepare(tmp_path, rows, **{"steps": 2} | options)


def test_inference_goes_on_only_from_its_own_rows(tmp_path, monkeypatch):
    monkeypatch.setenv("GARDU_RESUME_DIR", str(tmp_path))
    with pytest.raises(InputError, match="saved no rows of this data"):
        prepare(tmp_path, [PAIR], name="batch-infer")
