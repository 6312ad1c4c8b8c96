"""The `batch-infer` recipe. See docs/customers/batch-infer.md."""

from gardu.spec.recipes.batch_infer import BatchInfer
from gardu.train._recipes.needs import hide_packages, large_imports, require_packages
from gardu.train._recipes.precision import require_fp8_package


def prepare(recipe: BatchInfer) -> None:
    require_packages("transformers", *(["peft"] if recipe.adapter else []))
    if recipe.task == "embed":
        require_packages("sentence_transformers")
    if recipe.fp8:
        require_fp8_package()
    hide_packages()
    with large_imports():
        from gardu.train._recipes.batch_infer.preparation import check_and_fetch

    check_and_fetch(recipe)


def run(recipe: BatchInfer) -> None:
    hide_packages(with_fp8=recipe.fp8)
    with large_imports():
        from gardu.train._recipes.batch_infer.rounds import infer

    infer(recipe)
