"""The `pretrain` recipe. See docs/pretrain.md.

Each stage imports what it alone needs, since torch's engines take seconds to load.
"""

from gardu.recipes.pretrain import Pretrain
from gardu.train._recipes import lineage
from gardu.train._recipes.prepared import remark
from gardu.train._recipes.pretrain import corpus


def prepare(recipe: Pretrain) -> None:
    if recipe.fp8:
        from gardu.train._recipes.precision import require_fp8_package

        require_fp8_package()
    plan = recipe.schedule
    lineage.require_continuable(recipe.name, recipe.shape.sizes(), plan.steps)
    if recipe.data is None:
        remark("The recipe has no 'data', so it trains on synthetic tokens.")
        return
    count = corpus.tokenise(recipe, recipe.data)
    epochs = plan.steps * plan.global_batch * plan.seq_len / count
    remark(f"The data is {count:,} tokens, and {plan.steps} steps are {epochs:.3g} epochs.")


def run(recipe: Pretrain) -> None:
    from gardu.train._recipes.pretrain.loop import train
    from gardu.train._recipes.ranks import joined

    with joined() as ranks:
        train(recipe, ranks)
