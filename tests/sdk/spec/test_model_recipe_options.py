import re

import pytest

from gardu.errors import InputError
from gardu.spec.loading import build_spec, load_spec
from gardu.spec.recipes import catalogue
from gardu.spec.recipes.base import Place


def recipe(name, **options):
    given = {"name": name, "model": "debug"} | options
    return build_spec({"recipe": given, "nodes": 2, "gpus_per_node": 2}).recipe.fitted(2, 2)


@pytest.mark.parametrize(
    ("given", "model", "is_on_hub", "place"),
    [
        ("Debug", "debug", False, None),
        ("gpt2", "gpt2", True, None),
        (" Org/Model-1.5B ", "Org/Model-1.5B", True, None),
        ("https://huggingface.co/Org/Model/tree/main", "Org/Model", True, None),
        ("./models/mine", "./models/mine", False, Place(None, "models/mine")),
        ("models\\mine\\", "./models/mine", False, Place(None, "models/mine")),
        ("Weights:/llama", "weights:/llama", False, Place("weights", "llama")),
    ],
)
def test_a_model_is_on_the_hub_or_in_a_folder(given, model, is_on_hub, place):
    made = recipe("finetune", model=given, data="sets:/a.jsonl")
    assert (made.model, made.hub_model()) == (model, model if is_on_hub else None)
    assert (made.places().get("model"), made.places()["data"]) == (place, ("sets", "a.jsonl"))
    assert catalogue.read(made.model_dump(mode="json")).fitted(2, 2) == made


@pytest.mark.parametrize(
    ("global_batch", "layout", "expected"),
    [
        (32, {}, (4, 2)),
        (4, {}, (1, 1)),
        (21, {}, (3, 2)),
        (32, {"micro_batch": 3}, (3, 3)),
        (32, {"grad_accum": 8}, (1, 8)),
        (32, {"dp": 4, "tp": 1, "pp": 1, "micro_batch": 8, "grad_accum": 1}, (8, 1)),
    ],
)
def test_a_layout_is_fitted_to_the_batch(global_batch, layout, expected):
    made = recipe("finetune", global_batch=global_batch, layout=layout)
    assert (made.layout.dp, made.layout.micro_batch, made.layout.grad_accum) == (4, *expected)
    assert catalogue.read(made.model_dump(mode="json")).fitted(2, 2) == made


def test_options_are_read_as_people_type_them(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "recipe:\n  name: finetune\n  model: debug\n  method: QLoRA\n  engine: DeepSpeed\n"
        "  learning_rate: 2e-4\n  epochs: 1,5\n  offload: true\n  merge: yes\n"
        "  lora_targets: q_proj, v_proj\n"
    )
    made = load_spec(tmp_path / "job.yaml").recipe
    assert (made.method, made.engine, made.offload, made.merge) == (
        "qlora",
        "deepspeed",
        "all",
        True,
    )
    assert (made.learning_rate, made.epochs, made.lora_targets) == (2e-4, 1.5, ["q_proj", "v_proj"])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("finetune", {"model": "gpt2"}, "data: is required"),
        ("finetune", {"model": "llama 3"}, "model: must be a Hugging Face id"),
        ("finetune", {"model": "../up"}, "model: must be a path inside"),
        ("finetune", {"data": "rows.xlsx"}, "data: must be a .jsonl"),
        ("finetune", {"revision": "v2"}, "revision: applies only"),
        ("finetune", {"epoch": 2}, "did you mean 'epochs'"),
        ("finetune", {"steps": 5, "epochs": 1}, "steps: replaces 'epochs'"),
        ("finetune", {"steps": 5, "warmup_steps": 6}, "warmup_steps: must be at most"),
        ("finetune", {"eval_data": "a.csv", "eval_rows": 0}, "eval_data: replaces"),
        ("finetune", {"method": "full", "merge": True}, "merge: applies only"),
        ("finetune", {"method": "qlora", "fp8": True}, "fp8: does not apply"),
        ("finetune", {"offload": "optimizer"}, "offload: must be 'all' with fsdp2"),
        ("finetune", {"engine": "deepspeed", "layout": {"zero_stage": 0}}, "must be 1, 2 or 3"),
        ("finetune", {"layout": {"tp": 2}}, "layout.tp: must be 1"),
        ("finetune", {"layout": {"dp": 2}}, "must equal the job's 4 GPUs"),
        ("finetune", {"global_batch": 3}, "too few rows for 4 GPUs"),
        ("finetune", {"layout": {"micro_batch": 2, "grad_accum": 2}}, "4 × 2 × 2 = 16"),
        ("batch-infer", {"task": "Embeddings", "temperature": 1}, "only to task: generate"),
        ("batch-infer", {"pooling": "cls"}, "pooling: applies only to task: embed"),
        ("batch-infer", {"top_p": 0.9}, "give a temperature"),
    ],
)
def test_what_cannot_run_is_refused_at_submission(name, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        recipe(name, **options)
