"""Finds a recipe's option, a nested one too, by any of the ways that people spell it."""

import difflib
import re
from functools import cache
from typing import Any, get_args

from gardu.spec.fields import Input
from gardu.spec.recipes.base import Recipe
from gardu.spec.recipes.model_options import DEBUG

OptionPath = tuple[str, ...]

# What other trainers call them. These only make a suggestion.
_OTHER_NAMES = {
    "lr": "learning_rate",
    "batch_size": "global_batch",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "r": "lora_rank",
    "rank": "lora_rank",
    "wd": "weight_decay",
}


def find(kind: type[Recipe], name: str) -> OptionPath | None:
    """`layout.tp`, `recipe.layout.tp`, `LAYOUT_TP` and `tp` are one option."""
    return _paths_by_spelling(kind).get(_spelling(name))


def nearest(kind: type[Recipe], name: str) -> str | None:
    paths, spelling = _paths_by_spelling(kind), _spelling(name)[:100]
    near = difflib.get_close_matches(_OTHER_NAMES.get(spelling, spelling), paths, n=1, cutoff=0.7)
    return ".".join(paths[near[0]]) if near else None


def with_value(options: dict[str, Any], path: OptionPath, value: object) -> dict[str, Any]:
    if len(path) == 1:
        return options | {path[0]: value}
    outer, inner = path
    held = options.get(outer) or (DEBUG if outer == "model" else {})
    if not isinstance(held, dict):  # A known model, one of whose sizes is to change.
        held = {"like": held}
    others = {key: kept for key, kept in held.items() if key != inner}
    return options | {outer: others if value is None else others | {inner: value}}


def _spelling(name: str) -> str:
    return re.sub(r"[\s._-]+", "_", name.lower()).strip("_").removeprefix("recipe_")


@cache
def _paths_by_spelling(kind: type[Recipe]) -> dict[str, OptionPath]:
    paths: dict[str, OptionPath] = {name: (name,) for name in kind.model_fields if name != "name"}
    for outer, field in kind.model_fields.items():
        for nested in (field.annotation, *get_args(field.annotation)):
            if isinstance(nested, type) and issubclass(nested, Input):
                for inner in nested.model_fields:
                    paths[f"{outer}_{inner}"] = (outer, inner)
                    paths.setdefault(inner, (outer, inner))
    return paths
