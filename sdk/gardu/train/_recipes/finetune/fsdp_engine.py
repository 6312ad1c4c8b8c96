"""Training under FSDP2."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from transformers import GradientCheckpointingLayer

from gardu.spec.recipes.finetune import Finetune
from gardu.train._recipes.finetune.engine import (
    MOMENTS,
    Snapshot,
    decay_groups,
    give_moments,
    trained_weights,
)
from gardu.train._recipes.ranks import Ranks


class FsdpEngine:
    def __init__(self, model: Any, recipe: Finetune, ranks: Ranks) -> None:
        self.model, self._device = model, ranks.device
        self._stage, self._max_norm = recipe.layout.zero_stage, recipe.max_grad_norm or math.inf
        _shard(model, recipe, ranks)
        self._weights = trained_weights(model)
        self._optimizer = torch.optim.AdamW(decay_groups(model, recipe.weight_decay), fused=True)
        give_moments(self._optimizer)  # So that a checkpoint can be loaded into them.
        self.snapshot = Snapshot()
        for name, weight in self._weights.items():
            moments = {kind: self._optimizer.state[weight][kind] for kind in MOMENTS}
            self.snapshot.hold(name, {"weight": weight.detach()} | moments)

    def backward(self, loss: torch.Tensor, *, is_last: bool) -> None:
        self.model.set_requires_gradient_sync(is_last or self._stage >= 2)
        self.model.set_reshard_after_backward(is_last or self._stage == 3)
        torch.autograd.backward(loss)

    def step(self, learning_rate: float) -> float:
        norm: Any = nn.utils.clip_grad_norm_(self._weights.values(), self._max_norm)
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        for layer in self.model.modules():
            if isinstance(layer, FSDPModule):
                layer.reshard()  # A layer that no gradient reached would keep its old weights.
        return float(norm.full_tensor())

    def restore(self, step: int, take_empty_step: Callable[[], object]) -> None:
        for state in self._optimizer.state.values():
            state["step"].fill_(step)

    def whole_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, weight in self._weights.items():
            yield name, weight.detach().to(self._device).full_tensor()


def _shard(model: Any, recipe: Finetune, ranks: Ranks) -> None:
    stage = recipe.layout.zero_stage
    shape, names = ((ranks.count,), ("shard",)) if stage else ((ranks.count, 1), ("copy", "shard"))
    options: dict[str, Any] = {
        "mesh": init_device_mesh(ranks.device.type, shape, mesh_dim_names=names),
        "reshard_after_forward": stage == 3,
        # Casting inputs would round the rotary angles that some models keep in FP32.
        "mp_policy": MixedPrecisionPolicy(ranks.dtype, torch.float32, cast_forward_inputs=False),
        "offload_policy": OffloadPolicy(),
    }
    if recipe.offload == "all":
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=ranks.device.type == "cuda")
    blocks = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    # One at a time, so that no rank ever holds the whole model in FP32.
    for block in [*reversed(blocks), model]:
        for weight in block.parameters():
            if weight.requires_grad and weight.dtype != torch.float32:
                weight.data = weight.data.float()
        fully_shard(block, **options)
