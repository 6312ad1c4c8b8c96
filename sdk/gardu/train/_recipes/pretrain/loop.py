"""The training loop."""

import math
import os
from pathlib import Path
from typing import Any

import numpy
import torch

from gardu.errors import InputError
from gardu.spec.recipes.pretrain import Pretrain, Schedule
from gardu.train._checkpointer import Checkpointer
from gardu.train._recipes import lineage
from gardu.train._recipes.losses import require_finite_step, require_finite_weights
from gardu.train._recipes.pretrain import parallel
from gardu.train._recipes.pretrain.corpus import Corpus, Shuffled, Synthetic
from gardu.train._recipes.pretrain.export import export
from gardu.train._recipes.pretrain.grid import Grid, local
from gardu.train._recipes.pretrain.model import Decoder
from gardu.train._recipes.pretrain.passes import Passes
from gardu.train._recipes.ranks import Ranks, from_all
from gardu.train._recipes.speed import Speedometer


def train(recipe: Pretrain, ranks: Ranks) -> None:
    shape, plan, grid = recipe.shape, recipe.schedule, Grid(recipe.layout, ranks)
    ranks.say(
        f"{shape.parameters:,} parameters on {ranks.count} × {ranks.device.type}: "
        f"dp {grid.dp}, tp {grid.tp}, pp {grid.pp}, ZeRO stage {grid.zero_stage}; a step is "
        f"{grid.dp} × {grid.grad_accum} × {grid.micro_batch} sequences of {plan.seq_len} tokens"
    )
    corpus = Corpus.prepared() if recipe.data else None
    data: Shuffled | Synthetic = (
        Shuffled(corpus, plan.seq_len, recipe.seed)
        if corpus
        else Synthetic(shape.vocab, plan.seq_len, recipe.seed)
    )
    if len(set(from_all(data.identity))) > 1:
        raise InputError("the data changed while the nodes read it; submit again")
    model = parallel.build(recipe, grid)
    optimizer = _optimizer(model)
    passes = Passes(model, grid, plan.seq_len)
    position: dict[str, Any] = {"data": data.identity, "sequences": 0}
    share, lengths = plan.global_batch // grid.dp, [plan.seq_len] * plan.global_batch
    flops = sum(lengths) * shape.training_flops_per_token(plan.seq_len)
    with Checkpointer(
        model, optimizer, extras={"position": position}, every_steps=recipe.checkpoint_every_steps
    ) as saves:
        if ranks.rank == 0:
            lineage.record(recipe.name, shape.sizes())
        if done := saves.resume():
            lineage.require_steps_left(done, plan.steps)
            if position["data"] != data.identity:
                position.update(data=data.identity, sequences=0)
            ranks.say(f"resumed after step {done}, at sequence {position['sequences']} of the data")
        optimizer.param_groups[0]["weight_decay"] = recipe.weight_decay  # Not the checkpoint's.
        speed = Speedometer(ranks, plan.steps, recipe.peak_tflops)
        for step in range(done + 1, plan.steps + 1):
            first = position["sequences"] + grid.dp_index * share
            batch = numpy.stack([data.sequence(number) for number in range(first, first + share)])
            loss = passes.run(torch.from_numpy(batch).to(ranks.device))
            grad_norm = passes.clip(recipe.max_grad_norm)
            require_finite_step(step, loss, grad_norm)
            rate = _learning_rate(plan, recipe.decay_steps, step)
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
            position["sequences"] += plan.global_batch
            speed.report(
                step,
                lengths=lengths,
                flops=flops,
                loss=loss,
                grad_norm=grad_norm,
                learning_rate=rate,
            )
            if step == plan.steps:
                require_finite_weights(map(local, model.parameters()))
            saves.step(step)
        saves.save(plan.steps)
    if recipe.export:
        export(model, grid, plan.seq_len, corpus, Path(os.environ["GARDU_OUTPUT_DIR"]))
        ranks.say("exported the model")


def _optimizer(model: Decoder) -> torch.optim.Optimizer:
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": vectors}]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0, fused=True)


def _learning_rate(plan: Schedule, decay_steps: int, step: int) -> float:
    """Up in a line, level, then down a cosine to a tenth."""
    warmed = min(1, step / max(plan.warmup_steps, 1))
    decayed = max(0, step - plan.steps + decay_steps) / max(decay_steps, 1)
    return plan.learning_rate * warmed * (1 - 0.45 * (1 - math.cos(math.pi * decayed)))
