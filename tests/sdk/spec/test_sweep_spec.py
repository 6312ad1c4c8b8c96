import re

import pytest

from gardu import InputError
from gardu.cli.run import print_trials
from gardu.spec.job import JobSpec, trials
from gardu.spec.loading import build_spec, load_spec

PRETRAIN = {"name": "pretrain"}
FINETUNE = {"name": "finetune", "model": "debug"}
INFER = {"name": "batch-infer", "model": "debug"}


def specs_of(grid, recipe=PRETRAIN, **fields):
    work = {"recipe": recipe} if recipe else {"command": "python fit.py"}
    spec = build_spec(work | {"sweep": {"grid": grid}} | fields)
    as_sent = JobSpec.model_validate(spec.model_dump(exclude_unset=True))
    assert trials(as_sent) == trials(spec)
    return [trial.spec for trial in trials(spec)]


@pytest.mark.parametrize(
    "name",
    ["learning_rate", "LEARNING_RATE", "recipe.learning_rate", "learning-rate", "--learning-rate"],
)
def test_the_grid_sets_an_option(name):
    specs = specs_of({name: ["1e-3", 0.5]}, PRETRAIN | {"learning_rate": 0.1, "steps": 3})
    found = [(spec.recipe.learning_rate, spec.recipe.steps, spec.env) for spec in specs]
    assert found == [(0.001, 3, {}), (0.5, 3, {})]


@pytest.mark.parametrize(
    "grid",
    [
        *({name: [1, 2]} for name in ("layout.tp", "LAYOUT_TP", "recipe.layout.tp", "tp")),
        {"recipe": {"layout": {"tp": [1, 2]}}},
        {"layout": [{"dp": 2}, {"tp": 2}]},
    ],
)
def test_each_trial_has_its_own_layout(grid):
    layouts = [spec.recipe.layout for spec in specs_of(grid, gpus_per_node=2)]
    assert [(layout.tp, layout.dp) for layout in layouts] == [(1, 2), (2, 1)]


def test_a_size_changes_the_model_of_its_own_trial():
    specs = specs_of({"model.layers": [2, 6], "model": ["debug", "debug-moe"]})
    found = [(spec.recipe.shape.layers, spec.recipe.shape.experts) for spec in specs]
    assert found == [(2, 0), (2, 4), (6, 0), (6, 4)]


def test_a_file_may_leave_a_required_option_to_the_grid(tmp_path):
    (path := tmp_path / "job.yaml").write_text(
        "recipe: {name: finetune, data: rows.jsonl}\n"
        "sweep:\n  grid:\n    model: [org/a, org/b]\n    lora_targets: [[q_proj, v_proj], null]\n"
    )
    recipes = [trial.spec.recipe for trial in trials(load_spec(path))]
    assert [(recipe.model, recipe.lora_targets) for recipe in recipes[1:3]] == [
        ("org/a", []),
        ("org/b", ["q_proj", "v_proj"]),
    ]


def test_a_librarys_variables_stay_variables():
    specs = specs_of({"NCCL_ALGO": ["Ring", "Tree"], "env.MY_PLUGIN": "1", "seed": 4})
    assert (specs[1].env, specs[1].recipe.seed) == ({"NCCL_ALGO": "Tree", "MY_PLUGIN": "1"}, 4)


def test_a_commands_grid_is_variables_that_it_need_not_name():
    specs = specs_of({"learning_rate": ["3.1", "3.10"]}, None)
    assert [spec.env for spec in specs] == [{"learning_rate": "3.1"}, {"learning_rate": "3.10"}]


SAME = "would do the same work"


@pytest.mark.parametrize(
    ("recipe", "grid", "complaint"),
    [
        (PRETRAIN, {"LR": [1, 0.1]}, "sweep.grid.LR: is not an option of the recipe"),
        (PRETRAIN, {"LR": [1, 0.1]}, "did you mean 'learning_rate'?"),
        (PRETRAIN, {"nodes": [1, 2]}, "sweep.grid.nodes: is not an option"),
        (PRETRAIN, {"name": ["pretrain", "finetune"]}, "sweep.grid.name: is not an option"),
        (PRETRAIN, {"lora_rank": [8, 16]}, "is not an option"),
        (PRETRAIN, {"seed": [1, 2], "SEED": [3]}, "sets the same as 'seed'"),
        (PRETRAIN, {"layout.tp": [1], "layout": {"tp": [1]}}, "is in the grid twice"),
        (PRETRAIN, {"seed": [1, 2, "1"]}, "sweep.grid.seed: has '1' twice"),
        (PRETRAIN, {"learning_rate": ["1e-3", "0.001"]}, "(learning_rate=0.001) would do the"),
        (PRETRAIN, {"steps": [None, 20]}, SAME),
        (PRETRAIN, {"model": ["llama-3-8b", "llama-3.1-8b"]}, SAME),
        (PRETRAIN, {"balance_weight": [0.1, 0.2]}, SAME),
        (PRETRAIN, {"zero_stage": [1, 3]}, SAME),  # One GPU shards nothing.
        (PRETRAIN, {"peak_tflops": [1, 2]}, SAME),
        (FINETUNE, {"lora_alpha": [None, 32]}, SAME),
        (FINETUNE, {"lora_targets": ["q_proj v_proj", "v_proj,q_proj"]}, SAME),
        (INFER, {"seed": [1, 2]}, SAME),  # Nothing is sampled.
        (PRETRAIN, {"tp": [1, 2]}, "trial 2 (tp=2) is refused: recipe.layout: tp × pp is 2"),
        (PRETRAIN, {"steps": ["many", 2]}, "trial 1 (steps=many) is refused: recipe.steps: must"),
        (FINETUNE | {"method": "full"}, {"lora_rank": [16, 8]}, "applies only to method: lora"),
        (PRETRAIN, {"CUDA_VISIBLE_DEVICES": [0, 1]}, "is set by Gardu"),
        (None, {"LR": "1e-3, 1e-4"}, "sweep.grid.LR: would be one value; write [1, 2]"),
        (None, {"LR": [1, 1]}, "has '1' twice"),
        (None, {"layout.tp": [1, 2]}, "sweep.grid.layout.tp: is not a variable name"),
        (None, {"SIZES": [[1, 2], [3]]}, "sweep.grid.SIZES.0: must be a valid string"),
    ],
)
def test_a_grid_that_changes_nothing_or_cannot_run_is_refused(recipe, grid, complaint):
    with pytest.raises(InputError, match=re.escape(complaint)):
        specs_of(grid, recipe)


def test_a_refusal_names_the_grids_line(tmp_path):
    (path := tmp_path / "job.yaml").write_text("recipe: pretrain\nsweep:\n  grid:\n    LR: [1, 2]")
    with pytest.raises(InputError, match=r"line 4: sweep\.grid\.LR: is not an option"):
        load_spec(path)


def test_a_dry_run_lists_what_differs(capsys):
    given = {"recipe": PRETRAIN, "gpus_per_node": 2, "sweep": {"grid": {"TP": [1, 2]}}}
    print_trials(build_spec(given))
    assert [line.split() for line in capsys.readouterr().out.splitlines()[1:]] == [
        ["JOB", "layout.dp", "layout.tp", "layout.micro_batch"],
        ["job-1", "2", "1", "8"],
        ["job-2", "1", "2", "16"],
    ]
