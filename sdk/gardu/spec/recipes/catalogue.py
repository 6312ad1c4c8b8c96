"""Every recipe, and how a job runs one."""

import difflib
from typing import Annotated, Any

from pydantic import BeforeValidator

from gardu import models
from gardu.errors import FieldError
from gardu.messages import Message
from gardu.spec.fields import fold_case
from gardu.spec.recipes.base import Recipe
from gardu.spec.recipes.batch_infer import BatchInfer
from gardu.spec.recipes.finetune import Finetune
from gardu.spec.recipes.pretrain import Pretrain
from gardu.spec.recipes.serve import Serve

RECIPES: dict[str, type[Recipe]] = {
    "pretrain": Pretrain,
    "finetune": Finetune,
    "batch-infer": BatchInfer,
}
# -P keeps the customer's code folder off the import path, where `datasets.py` would be a module.
PREPARE_COMMAND = ["python", "-P", "-m", "gardu.train._recipes", "prepare"]


def run_command(recipe: Recipe) -> list[str]:
    launcher = [] if isinstance(recipe, Serve) else ["torchrun", "--no-python", "--"]
    return [*launcher, *PREPARE_COMMAND[:-1], "run"]


def stored(options: dict[str, Any]) -> Recipe:
    """One that the server has written."""
    return Serve.model_validate(options) if options["name"] == "serve" else read(options)


def read(given: object) -> Recipe:
    """By its name alone, so that a mistake is not reported once for each recipe."""
    if isinstance(given, Recipe):
        return given
    options = options_of(given)
    return RECIPES[options["name"]].model_validate(options)


def options_of(given: object) -> dict[str, Any]:
    """Those that are given, of which only the name is checked."""
    options = {"name": given} if isinstance(given, str) else given
    if not isinstance(options, dict):
        raise ValueError(Message("spec.not_a_mapping"))
    name = str(fold_case(options.get("name") or "")).replace("_", "-")
    if name not in RECIPES:
        problem = Message("recipes.unknown", names=list(RECIPES))
        if near := difflib.get_close_matches(name, RECIPES, n=1):
            problem = Message("recipes.unknown_near", names=list(RECIPES), near=near[0])
        raise FieldError("name", problem)
    given_options = {key: value for key, value in options.items() if value is not None}
    return given_options | {"name": name}


AnyRecipe = Annotated[Pretrain | Finetune | BatchInfer, BeforeValidator(read)]


def describe() -> list[models.Recipe]:
    return [
        models.Recipe(
            name=name,
            description=(recipe.__doc__ or "").partition("\n")[0],
            options=recipe.model_json_schema(),
        )
        for name, recipe in RECIPES.items()
    ]
