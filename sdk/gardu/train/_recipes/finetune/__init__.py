"""The `finetune` recipe. See docs/customers/finetune.md."""

from gardu.spec.recipes.finetune import Finetune
from gardu.train._recipes.needs import hide_packages, large_imports, require_packages
from gardu.train._recipes.precision import require_fp8_package


def prepare(recipe: Finetune) -> None:
    require_packages(
        "transformers",
        *(["peft"] if recipe.method != "full" else []),
        *(["bitsandbytes"] if recipe.method == "qlora" else []),
        *(["deepspeed"] if recipe.engine == "deepspeed" else []),
    )
    if recipe.fp8:
        require_fp8_package()
    hide_packages()
    with large_imports():
        from gardu.train._recipes.finetune.preparation import check_and_fetch

    check_and_fetch(recipe)


def run(recipe: Finetune) -> None:
    hide_packages(with_deepspeed=recipe.engine == "deepspeed", with_fp8=recipe.fp8)
    with large_imports():
        from gardu.train._recipes.finetune.training import train

    train(recipe)
