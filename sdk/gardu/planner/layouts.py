"""The ways to split training over so many GPUs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.models import PlanOption
from gardu.planner import memory, speed
from gardu.planner.hardware import GIB, Cluster
from gardu.planner.work import Split, Work
from gardu.spec.recipes.layout import Layout

# Room for the allocator's fragments and for the estimate's own error.
HEADROOM = 1.1
_BATCH_SLACK = 4 / 3
_LARGEST_MICRO_BATCH_TOKENS = 65_536
_MOST_STAGES = 64


class Batch(NamedTuple):
    sequences: int
    is_exact: bool

    def passes(self, sequences_per_pass: int) -> int:
        """How many make a step, or 0 if none do."""
        passes = round(self.sequences / sequences_per_pass)
        ratio = passes * sequences_per_pass / self.sequences
        slack = 1 if self.is_exact else _BATCH_SLACK
        return passes if 1 / slack <= ratio <= slack else 0


class Space(NamedTuple):
    """What a search may not change."""

    work: Work
    batch: Batch
    splits_model: bool  # The finetune recipe has no tp or pp.


def usual_batch(work: Work, task: str) -> Batch:
    """A million tokens for a billion parameters, and sixteen million for Llama 3's 405."""
    if task == "finetune":
        return Batch(128, is_exact=False)
    tokens = 2**20 * (work.active_parameters / 1e9) ** 0.45
    return Batch(2 ** round(math.log2(max(tokens / work.seq_len, 8))), is_exact=False)


def fastest(space: Space, gpus: int, cluster: Cluster, headroom: float = HEADROOM) -> list[Split]:
    """Those that fit, fastest first, each with its best micro-batch."""
    work, gpu, found = space.work, cluster.gpu, []
    room_bytes = gpu.usable_gib * GIB / headroom
    if work.trained * 14 * (work.offload == "none") > room_bytes * gpus:
        return []
    for grid in grids(space, gpus, cluster):
        rates = []
        for split in batchings(space, grid):
            if sum(memory.peak(work, split, gpu)) > room_bytes:
                split = split._replace(activation_checkpointing=True)
                if sum(memory.peak(work, split, gpu)) > room_bytes:
                    break
            rates.append((split.global_batch / sum(speed.step(work, split, cluster)), split))
            if len(rates) > 1 and rates[-1] < rates[-2]:
                break
        found += [max(rates)] if rates else []
    return [split for _, split in sorted(found, key=lambda pair: -pair[0])]


def leanest(space: Space, gpus: int, cluster: Cluster) -> Split | None:
    """The one that needs the least memory, whether or not it fits."""
    firsts = (next(batchings(space, grid), None) for grid in grids(space, gpus, cluster))
    splits = [split._replace(activation_checkpointing=True) for split in firsts if split]
    return min(splits, key=lambda s: sum(memory.peak(space.work, s, cluster.gpu)), default=None)


def grids(space: Space, gpus: int, cluster: Cluster) -> Iterator[Split]:
    """With a micro-batch of one, and no count of passes yet."""
    work, shape = space.work, space.work.shape
    sizes = math.gcd(shape.kv_head_count, shape.ffn, shape.vocab, gpus)
    if work.engine_name != "torch":  # The others pad the vocabulary.
        sizes = math.gcd(shape.kv_head_count, shape.ffn, gpus)
    most_tp = max(cluster.gpus_per_node, 2) if space.splits_model else 1
    most_pp = min(work.layers, _MOST_STAGES) if space.splits_model else 1
    for tp in (tp for tp in range(1, most_tp + 1) if sizes % tp == 0):
        for pp in (pp for pp in range(1, most_pp + 1) if gpus // tp % pp == 0):
            dp = gpus // tp // pp
            for stage, shards in _shardings(space, dp, cluster.gpus_per_node // tp, pp):
                yield Split(dp, tp, pp, stage, shards, 1, 1, False)


def batchings(space: Space, grid: Split) -> Iterator[Split]:
    """From the smallest micro-batch up."""
    micro_batch = 1
    while micro_batch == 1 or micro_batch * space.work.seq_len <= _LARGEST_MICRO_BATCH_TOKENS:
        if (passes := space.batch.passes(grid.dp * micro_batch)) < grid.pp:
            return
        yield Split(*grid[:5], micro_batch, passes, False)
        micro_batch *= 2


def _shardings(space: Space, dp: int, neighbours: int, pp: int) -> Iterator[tuple[int, int]]:
    work = space.work
    for stage in work.engine.zero_stages:
        if work.engine_name == "deepspeed" and stage > 1 and pp > 1:
            continue
        if dp > 1 or stage in (work.engine.zero_stages[0], 3):
            yield stage, dp if stage else 1
    if work.engine_name == "torch" and space.splits_model:
        # Hybrid sharding: gathering stays inside a node, or inside a ring that is still short.
        yield from (
            (3, shards) for shards in (neighbours, 64) if 1 < shards < dp and not dp % shards
        )


def given(space: Space, layout: Layout, gpus: int | None) -> Split:
    """Fills in what was left out. Refuses only what no engine could run."""
    work, tp, pp = space.work, layout.tp, layout.pp
    dp = layout.dp or max((gpus or 0) // (tp * pp), 1)
    if gpus not in (None, dp * tp * pp):
        product = f"{dp} × {tp} × {pp} = {dp * tp * pp}"
        raise FieldError("layout", Message("planner.wrong_split", product=product, gpus=gpus))
    if work.shape.heads % tp:
        problem = Message("planner.tp_must_divide_heads", tp=tp, heads=work.shape.heads)
        raise FieldError("layout.tp", problem)
    # Nanotron can give the embedding and the output layer stages of their own.
    if pp > work.layers and not work.engine.balances_stages:
        raise FieldError("layout.pp", Message("recipes.too_many_stages", pp=pp, layers=work.layers))
    stage = layout.zero_stage
    if stage is None:
        stage = min(layout.usual_stage(work.shape), work.engine.zero_stages[-1])
        stage = max(stage, work.engine.zero_stages[0]) if space.splits_model else 3
    shards = (layout.dp_shard or dp) if stage else 1
    if dp % shards:
        problem = Message("recipes.shards_must_divide", dp_shard=shards, dp=dp)
        raise FieldError("layout.dp_shard", problem)
    sequences = space.batch.sequences
    micro_batch = layout.micro_batch or 1
    if space.batch.is_exact and layout.grad_accum and not layout.micro_batch:
        micro_batch = max(sequences // (dp * layout.grad_accum), 1)
    passes = layout.grad_accum or max(round(sequences / (dp * micro_batch)), 1)
    split = Split(dp, tp, pp, stage, shards, micro_batch, passes, layout.activation_checkpointing)
    if space.batch.is_exact and split.global_batch != sequences:
        problem = Message(
            "recipes.batch_mismatch", global_batch=sequences, product=split.global_batch
        )
        raise FieldError("global_batch", problem)
    return split


def is_tight(option: PlanOption) -> bool:
    """A server fills its memory with cache on purpose."""
    return not option.serving and option.memory_gib_per_gpu * HEADROOM > option.usable_gib_per_gpu


def as_layout(split: Split) -> dict[str, int | bool]:
    is_hybrid = split.zero_stage and split.dp_shard < split.dp
    return {key: value for key, value in split._asdict().items() if key != "dp_shard" or is_hybrid}
