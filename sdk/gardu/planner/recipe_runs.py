"""A recipe job in the planner's terms: whether it can fit, and how it should go."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gardu.messages import Message, sentences
from gardu.models import RunFigures
from gardu.planner import layouts, memory, search, serving, training, wording
from gardu.planner.constants import FITTED
from gardu.planner.hardware import GIB, Cluster, Gpu
from gardu.planner.layouts import Batch, Space
from gardu.planner.market import Offer
from gardu.planner.request import MAX_GPUS
from gardu.planner.work import Sizes, Split, Work
from gardu.spec.recipes.base import Recipe
from gardu.spec.recipes.batch_infer import BatchInfer
from gardu.spec.recipes.finetune import Finetune
from gardu.spec.recipes.layout import Layout
from gardu.spec.recipes.pretrain import Pretrain
from gardu.spec.recipes.shapes import KNOWN, Shape, find_known

# Weights, gradients and optimizer state are exact. This much of the rest is beyond doubt.
_SURE_SHARE = 0.7
_SHORT_ROW_TOKENS, _LONG_ROW_TOKENS = 64, 2048


class Extent(NamedTuple):
    """What only the job can know, of a model that it downloads and rows that it reads."""

    shape: Shape
    row_tokens: int
    steps: int


def known_shape(recipe: Recipe) -> Shape | None:
    if isinstance(recipe, Pretrain):
        return recipe.shape
    name = (
        find_known(recipe.hub_model() or "") if isinstance(recipe, Finetune | BatchInfer) else None
    )
    return KNOWN[name] if name else None


def shortage(recipe: Recipe, gpus: int, gpu: Gpu) -> Message | None:
    """Why a fitted recipe clearly cannot run."""
    if (shape := known_shape(recipe)) is None:
        return None
    if isinstance(recipe, Pretrain | Finetune):
        space, split = _training(recipe, shape, gpus, _SHORT_ROW_TOKENS)
        used = memory.peak(space.work, split, gpu)
        needed_bytes, sure_bytes = sum(used), sum(used[:3]) + _SURE_SHARE * sum(used[3:])
        if _cannot_load(space.work, gpu):
            needed_bytes = sure_bytes = max(needed_bytes, space.work.base_bytes)
    else:
        needed_bytes = sure_bytes = 2 * shape.parameters
    if sure_bytes <= gpu.memory_gib * GIB:
        return None
    return Message(
        "planner.recipe_shortage",
        needed_gib=needed_bytes / GIB,
        gpu_type=gpu.name,
        has_gib=gpu.memory_gib,
    )


def _cannot_load(work: Work, gpu: Gpu) -> bool:
    """The finetune recipe quantises the whole base on each GPU, and only then shards it."""
    return work.method == "qlora" and work.base_bytes > gpu.memory_gib * GIB


def predicted(recipe: Recipe, gpus: int, offer: Offer, extent: Extent | None) -> RunFigures | None:
    """From the job's sizes alone, and never from its timings."""
    if isinstance(recipe, Pretrain):
        extent = Extent(recipe.shape, recipe.schedule.seq_len, recipe.schedule.steps)
    if extent and isinstance(recipe, BatchInfer):
        return _of_inference(recipe, extent, gpus, offer)
    if not (extent and isinstance(recipe, Pretrain | Finetune)):
        return None
    space, split = _training(recipe, extent.shape, gpus, extent.row_tokens)
    tokens = extent.steps * split.global_batch * extent.row_tokens
    option = training.option(space.work, split, offer, tokens)
    return RunFigures(
        tokens_per_s=option.tokens_per_s,
        memory_gib_per_gpu=option.memory_gib_per_gpu,
        seconds=(option.gpu_hours or 0) * 3600 / gpus,
        cost_idr=option.cost_idr,
    )


def _training(
    recipe: Pretrain | Finetune, shape: Shape, gpus: int, row_tokens: int
) -> tuple[Space, Split]:
    if isinstance(recipe, Pretrain):
        work = Work(shape, recipe.schedule.seq_len, is_fp8=recipe.fp8)
        space = Space(work, Batch(recipe.schedule.global_batch, is_exact=True), splits_model=True)
        return space, layouts.given(space, recipe.layout, gpus)
    work = Work(
        shape,
        min(row_tokens, recipe.max_seq_len or row_tokens),
        "deepspeed" if recipe.engine == "deepspeed" else "torch",
        method=recipe.method,
        lora_rank=recipe.lora_rank,
        is_fp8=recipe.fp8,
        offload=recipe.offload,
    )
    space = Space(work, Batch(recipe.global_batch, is_exact=False), splits_model=False)
    return space, layouts.given(space, Layout(**dict(recipe.layout)), gpus)


def way_out(recipe: Recipe, gpus: int, offer: Offer) -> Message:
    if not (isinstance(recipe, Pretrain | Finetune) and (shape := known_shape(recipe))):
        return Message("planner.whole_model_on_each")
    row_tokens = isinstance(recipe, Finetune) and recipe.max_seq_len
    space, asked = _training(recipe, shape, gpus, row_tokens or _LONG_ROW_TOKENS)
    if _cannot_load(space.work, offer.cluster.gpu):
        lora = way_out(recipe.model_copy(update={"method": "lora"}), gpus, offer)
        return sentences(Message("planner.use_lora"), lora)
    for count in [gpus, *(more for more in search.counts(offer, MAX_GPUS) if more > gpus)]:
        for layout in _layouts_near(recipe, space, asked, count, offer):
            text, each = f"layout: {wording.layout(layout)}", offer.per_node(count)
            if count == gpus:
                return Message("planner.fits_same_gpus", spec=text)
            place = f"nodes: {count // each}, gpus_per_node: {each}, {text}"
            if offer.availability(count) in ("never", "over_quota"):
                return Message("planner.fits_beyond_reach", spec=place)
            return Message("planner.fits_nearest", spec=place)
    return Message("planner.nothing_holds_recipe")


def _layouts_near(
    recipe: Pretrain | Finetune, space: Space, asked: Split, gpus: int, offer: Offer
) -> Iterator[dict[str, int | bool]]:
    """Those with the fewest changes first, and of them the fastest."""

    def changes(split: Split) -> int:
        keys = "tp", "pp", "zero_stage", "activation_checkpointing"
        return sum(getattr(split, key) != getattr(asked, key) for key in keys)

    for split in sorted(layouts.fastest(space, gpus, offer.cluster_of(gpus)), key=changes):
        layout = layouts.as_layout(split)
        del layout["grad_accum"]  # The recipe works it out, and keeps the global batch.
        changed = recipe.model_copy(update={"layout": type(recipe.layout).model_validate(layout)})
        try:
            changed.fitted(1, gpus)
        except ValueError:
            continue
        yield layout


def _of_inference(recipe: BatchInfer, extent: Extent, gpus: int, offer: Offer) -> RunFigures:
    """`transformers` takes a batch's prompts at once, and launches each kernel from Python."""
    sizes, rows, cluster = Sizes(extent.shape), recipe.batch_size, offer.cluster
    answer_tokens = min(recipe.max_new_tokens, extent.row_tokens - 1) * (recipe.task == "generate")
    traffic = serving.Traffic(sizes, "bf16", extent.row_tokens, answer_tokens, rows)
    batch_seconds = rows * serving.prefill_seconds(traffic, cluster, 1)
    batch_seconds += (answer_tokens + 1) * _token_seconds(traffic, cluster, rows)
    seconds = training.start_seconds(sizes, 1) + math.ceil(extent.steps / gpus) * batch_seconds
    cache_bytes = rows * extent.row_tokens * traffic.kv_bytes_per_token
    return RunFigures(
        tokens_per_s=gpus * rows * extent.row_tokens / batch_seconds,
        memory_gib_per_gpu=(traffic.weight_bytes + cache_bytes) / GIB,
        seconds=seconds,
        cost_idr=math.floor(seconds * gpus * (offer.price_idr or 0) / 3600),
    )


def _token_seconds(traffic: serving.Traffic, cluster: Cluster, rows: int) -> float:
    on_gpu = serving.token_seconds(traffic, cluster, serving.Replicas(1, 1, 1), rows)
    return max(sum(on_gpu.values()), traffic.sizes.layers * FITTED.launch_seconds / 3)
