"""The `pretrain` recipe. See docs/customers/pretrain.md.

Each stage imports what it alone needs, since torch's engines take seconds to load.
"""

import os

from gardu.spec.recipes.pretrain import Pretrain
from gardu.spec.recipes.result_size import HAS_GPUS_VARIABLE
from gardu.train._recipes import lineage, room
from gardu.train._recipes.needs import large_imports
from gardu.train._recipes.prepared import remark
from gardu.train._recipes.pretrain import corpus


def prepare(recipe: Pretrain) -> None:
    if recipe.fp8:
        from gardu.train._recipes.precision import require_fp8_package

        require_fp8_package()
    plan = recipe.schedule
    lineage.require_continuable(recipe.name, recipe.shape.sizes(), plan.steps)
    room.require_room(
        recipe.result_bytes(has_gpus=bool(os.environ.get(HAS_GPUS_VARIABLE))),
        recipe.shape.parameters * room.CHECKPOINT_BYTES_PER_WEIGHT,
        writers=recipe.layout.pp,
    )
    if recipe.data is None:
        remark("The recipe has no 'data', so it trains on synthetic tokens.")
        return
    count = corpus.tokenise(recipe, recipe.data)
    epochs = plan.steps * plan.global_batch * plan.seq_len / count
    remark(f"The data is {count:,} tokens, and {plan.steps} steps are {epochs:.3g} epochs.")


def run(recipe: Pretrain) -> None:
    with large_imports():
        from gardu.train._recipes.pretrain.loop import train
    from gardu.train._recipes.ranks import joined

    with joined() as ranks:
        train(recipe, ranks)
