import json
import subprocess
import sys

import pytest
from pydantic import ValidationError

from gardu.spec.fields import explain
from gardu.spec.job import JobSpec
from gardu.spec.recipes import catalogue
from gardu.spec.recipes.pretrain import Pretrain
from gardu.spec.recipes.shapes import KNOWN

SHAPE = {"layers": 2, "hidden": 48, "heads": 6, "kv_heads": 2, "ffn": 96, "vocab": 300}


def fitted(gpus=4, **options):
    spec = JobSpec.model_validate({"recipe": {"name": "pretrain", **options}, "nodes": gpus})
    return spec.recipe.fitted(gpus, 1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (4, 0, 4, 1)),
        ({"layout": {"dp": 2, "tp": 2, "pp": 1, "zero_stage": 3}}, (2, 3, 8, 1)),
        ({"layout": {"pp": 4}}, (1, 0, 4, 4)),
        ({"layout": {"dp_shard": 2, "micro_batch": "2"}}, (4, 3, 2, 2)),
        ({"layout": {"grad_accum": 4}}, (4, 0, 1, 4)),
        ({"layout": {"pp": 2}, "global_batch": 18}, (2, 0, 3, 3)),
        ({"model": "Llama-3 8B"}, (4, 3, 1, 64)),
        ({"model": "llama-3.1-70b", "layout": {"pp": 2}}, (2, 1, 1, 128)),
        ({"model": SHAPE | {"gated_mlp": True}, "layout": {"tp": 2}}, (2, 0, 8, 1)),
        ({"model": {"like": "debug-moe", "layers": 2}, "data": "Books:\\id"}, (4, 0, 4, 1)),
    ],
)
def test_what_is_left_out_is_filled_in_once(options, expected):
    recipe = catalogue.read({"name": "pretrain", **options}).fitted(2, 2)
    layout = recipe.layout
    assert (layout.dp, layout.zero_stage, layout.micro_batch, layout.grad_accum) == expected
    assert layout.dp * layout.micro_batch * layout.grad_accum == recipe.global_batch
    assert catalogue.read(json.loads(recipe.model_dump_json())).fitted(2, 2) == recipe


@pytest.mark.parametrize(
    ("options", "field", "cause"),
    [
        ({"layout": {"dp": 2, "tp": 4}}, "layout", "4 × 1 × 2 = 8 GPUs, but the job has 4"),
        ({"layout": {"pp": 3}}, "layout", "must divide the GPUs"),
        ({"model": SHAPE, "layout": {"tp": 4}}, "layout.tp", "heads, which is 6"),
        ({"model": SHAPE | {"kv_heads": 3}, "layout": {"tp": 2}}, "layout.tp", "kv_heads"),
        ({"model": SHAPE | {"vocab": 301}, "layout": {"tp": 2}}, "layout.tp", "vocab"),
        ({"model": SHAPE, "layout": {"pp": 4}}, "layout.pp", "2 layers"),
        ({"layout": {"dp_shard": 3}}, "layout.dp_shard", "must divide dp"),
        ({"layout": {"dp_shard": 2, "zero_stage": 0}}, "layout.dp_shard", "zero_stage"),
        ({"layout": {"zero_stage": 4}}, "layout.zero_stage", "3"),
        ({"layout": {"tp": 0}}, "layout.tp", "1"),
        ({"layout": {"micro_batch": 3}}, "global_batch", "dp × micro_batch, which is 12"),
        ({"layout": {"micro_batch": 1, "grad_accum": 2}}, "global_batch", "is 16, but"),
        ({"layout": {"pp": 4, "grad_accum": 2}}, "layout.grad_accum", "at least 4"),
        ({"layout": {"zero": 3}}, "layout.zero", "did you mean 'zero_stage'"),
        ({"model": "lama3-8b"}, "model", "'lama3-8b' is not a known model; did you mean"),
        ({"model": {"like": "gpt"}}, "model.like", "'gpt' is not a known model"),
        ({"model": {"layers": 2}}, "model.hidden", "is required"),
        ({"model": SHAPE | {"heads": 5}}, "model.heads", "must divide hidden"),
        ({"model": SHAPE | {"kv_heads": 4}}, "model.kv_heads", "6 heads"),
        ({"model": SHAPE | {"head_dim": 7}}, "model.head_dim", "even"),
        ({"model": SHAPE | {"experts": 1}}, "model.experts_per_token", "1 experts"),
        ({"model": SHAPE | {"experts": 2, "style": "qwen2"}}, "model.style", "qwen3"),
        ({"model": SHAPE | {"gated_mlp": False}}, "model.gated_mlp", "must be true"),
        ({"model": SHAPE | {"vocab": 256}, "data": "a.txt"}, "model.vocab", "257"),
        ({"tokenizer": "org/name"}, "tokenizer", "'data'"),
        ({"tokenizer": "../up", "data": "a.txt"}, "tokenizer", "inside the code folder"),
        ({"learning_rate": "fast"}, "learning_rate", "must be a number"),
        ({"learning_rate": float("nan")}, "learning_rate", "must be"),
        ({"weight_decay": "1,000"}, "weight_decay", "ambiguous"),
        ({"decay_steps": 21}, "decay_steps", "20 steps"),
        ({"steps": 0}, "steps", "1"),
    ],
)
def test_what_cannot_run_is_refused_with_its_cause(options, field, cause):
    with pytest.raises(ValidationError) as refusal:
        fitted(**options)
    path, message = explain(refusal.value.errors()[0])
    assert ".".join(path) == f"recipe.{field}"
    assert cause in str(message)


@pytest.mark.parametrize("typed", [3e-4, "3e-4", "3E-4", "0,0003", " .0003 "])
def test_numbers_are_read_as_people_type_them(typed):
    assert fitted(learning_rate=typed).learning_rate == 0.0003


@pytest.mark.parametrize(
    ("tokenizer", "hub_model", "folder"),
    [
        ("Bytes", None, None),
        ("https://huggingface.co/org/Name", "org/Name", None),
        ("./own/", None, "own"),
        ("Models:/own", None, "models:/own"),
    ],
)
def test_a_tokenizer_is_downloaded_or_read_from_a_folder(tokenizer, hub_model, folder):
    recipe = catalogue.read({"name": "pretrain", "data": "a.txt", "tokenizer": tokenizer})
    recipe = catalogue.read(recipe.model_dump())
    places = {option: str(place) for option, place in recipe.places().items()}
    assert recipe.hub_model() == hub_model
    assert places == {"data": "a.txt"} | ({"tokenizer": folder} if folder else {})


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("llama-3.1-8b", 8.0),
        ("llama-3.1-70b", 70.6),
        ("mixtral-8x7b", 46.7),
        ("qwen3-30b-a3b", 30.5),
    ],
)
def test_known_models_have_their_published_sizes(name, billions):
    assert round(KNOWN[name].parameters / 1e9, 1) == billions


def test_every_option_is_described():
    schema = Pretrain.model_json_schema()
    for part in schema, *schema["$defs"].values():
        assert {key for key, own in part["properties"].items() if "description" not in own} <= {
            "name"
        }


def test_the_options_need_no_torch():
    check = "import sys, gardu.spec.recipes.pretrain; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
