"""What an endpoint's replica runs. See docs/customers/serving.md."""

import os
import runpy
from typing import NoReturn

from gardu.errors import InputError
from gardu.spec.recipes.serve import Serve
from gardu.train._recipes.needs import hide_packages, large_imports, require_packages
from gardu.train._recipes.serve import vllm
from gardu.train._recipes.serve.plan import ServingPlan


def prepare(recipe: Serve) -> None:
    needs = ["transformers", "fastapi", "openai", "uvicorn"] * (recipe.engine == "transformers")
    if needs:
        needs.append("sentence_transformers" if recipe.task == "embed" else "jsonschema_rs")
    require_packages("huggingface_hub", *needs, extra="serve")
    hide_packages()
    from gardu.train._recipes.serve.preparation import check_and_fetch

    check_and_fetch(recipe).save()


def run(recipe: Serve) -> None:
    plan = ServingPlan.saved()
    if recipe.engine == "vllm":
        _become(vllm.argv(recipe, plan, os.environ), vllm.variables(recipe, os.environ))
    if command := recipe.command:
        argv = ["/bin/sh", "-c", command] if isinstance(command, str) else command
        _become(argv, {"GARDU_MODEL_DIR": str(plan.model_folder)})
    hide_packages()
    if recipe.task == "embed":
        with large_imports():
            from gardu.train._recipes.serve.embeddings import serve

        serve(recipe, plan)
    else:
        runpy.run_module(f"{__package__}.engine_main", run_name="__main__", alter_sys=True)


def _become(argv: list[str], defaults: dict[str, str]) -> NoReturn:
    try:
        os.execvpe(argv[0], argv, defaults | dict(os.environ))
    except OSError as error:
        raise InputError(f"cannot run {argv[0]!r}: {error.strerror}") from None
