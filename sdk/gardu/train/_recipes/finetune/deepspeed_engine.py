"""Training under DeepSpeed ZeRO, with torch's fused AdamW so that no job has to compile an op."""

import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from gardu.spec.recipes.finetune import Finetune
from gardu.train._recipes.finetune.engine import (
    MOMENTS,
    Snapshot,
    decay_groups,
    give_moments,
    trained_weights,
)
from gardu.train._recipes.ranks import Ranks
from gardu.train._timing import gloo_group

_KINDS = ("weight", *MOMENTS)
_MOST_BUCKET_ELEMENTS = 2 * 10**8


class DeepSpeedEngine:
    def __init__(self, model: Any, recipe: Finetune, ranks: Ranks) -> None:
        deepspeed = _import_deepspeed(ranks)
        self._fragments, self._ranks = deepspeed.utils, ranks
        self._passes = recipe.layout.grad_accum or 1
        self._is_stage_3 = recipe.layout.zero_stage == 3
        self._weights = trained_weights(model)
        self._shapes = {name: weight.shape for name, weight in self._weights.items()}
        self._optimizer = torch.optim.AdamW(decay_groups(model, recipe.weight_decay), fused=True)
        config = _config(recipe, ranks, sum(shape.numel() for shape in self._shapes.values()))
        for weight in model.parameters():
            weight.data = weight.data.to(ranks.dtype)
        if self._is_stage_3:  # Or DeepSpeed would first move the whole model to one GPU.
            deepspeed.zero.Init(module=model, config_dict_or_path=config, dtype=ranks.dtype)
            for buffer in model.buffers():
                buffer.data = buffer.data.to(ranks.device)
        self.model = deepspeed.initialize(model=model, optimizer=self._optimizer, config=config)[0]
        if not self._is_stage_3:  # It looks for all groups' moments after the first group's step.
            give_moments(self._optimizer)
        self._has_stepped = False
        self._device_mesh = init_device_mesh(ranks.device.type, (ranks.count,))
        self._host_mesh = DeviceMesh.from_group(gloo_group(), "cpu")
        self.snapshot = Snapshot(self._fill_snapshot)
        for name, shape in self._shapes.items():
            rows = self._own_rows(torch.empty(shape, device="meta")).shape
            parts = {kind: _sharded(torch.zeros(rows), self._host_mesh, shape) for kind in _KINDS}
            self.snapshot.hold(name, parts)

    def backward(self, loss: torch.Tensor, *, is_last: bool) -> None:
        self.model.backward(loss * self._passes)  # DeepSpeed divides by them.
        if not is_last:
            self.model.step()  # This only counts the pass.

    def step(self, learning_rate: float) -> float:
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self.model.step()
        self._has_stepped = True
        return float(self.model.get_global_grad_norm())

    def restore(self, step: int, take_empty_step: Callable[[], object]) -> None:
        self._put("weight")
        # Only a step lets the moments be set, and copies the FP32 weights to those that compute.
        take_empty_step()
        for kind in MOMENTS:
            self._put(kind)
        for state in self._optimizer.state.values():
            state["step"].fill_(step)

    def whole_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, self._get(name, "weight")) for name in self._weights)

    def _fill_snapshot(self) -> None:
        """ZeRO's own flat partitions would load only on the same stage and number of GPUs."""
        for name in self._weights if self._has_stepped else ():
            for kind in _KINDS:
                own = self._own_rows(self._get(name, kind))
                self.snapshot.held(name, kind).to_local().copy_(own)

    def _own_rows(self, whole: torch.Tensor) -> torch.Tensor:
        each = math.ceil(len(whole) / self._ranks.count)
        return whole[self._ranks.rank * each :][:each]

    def _get(self, name: str, kind: str) -> Any:
        if kind == "weight":
            return self._fragments.safe_get_full_fp32_param(self._weights[name])
        return self._fragments.safe_get_full_optimizer_state(self._weights[name], kind)

    def _put(self, kind: str) -> None:
        for name, weight in self._weights.items():
            own = self.snapshot.held(name, kind).to_local().to(self._ranks.device)
            whole = _sharded(own, self._device_mesh, self._shapes[name]).full_tensor()
            scope = "full"
            if self._is_stage_3:  # Its `full` setter fails on a size that the ranks do not divide.
                each = math.ceil(whole.numel() / self._ranks.count)
                part = whole.flatten()[self._ranks.rank * each :][:each]
                whole, scope = torch.nn.functional.pad(part, (0, each - len(part))), "local"
            if kind == "weight":
                getattr(self._fragments, f"safe_set_{scope}_fp32_param")(weight, whole)
            else:
                getattr(self._fragments, f"safe_set_{scope}_optimizer_state")(weight, whole, kind)


def _sharded(own: torch.Tensor, mesh: DeviceMesh, shape: torch.Size) -> DTensor:
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(own, mesh, [Shard(0)], shape=shape, stride=stride)


def _import_deepspeed(ranks: Ranks) -> Any:
    os.environ["DS_ACCELERATOR"] = ranks.device.type
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", category=FutureWarning)  # It gives some in every step.
    # It would compile this on a CPU, for an all-reduce that only its inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed()
    return deepspeed


def _config(recipe: Finetune, ranks: Ranks, trained_elements: int) -> dict[str, Any]:
    is_gpu = ranks.device.type == "cuda"
    zero: dict[str, Any] = {
        "stage": recipe.layout.zero_stage,
        "overlap_comm": is_gpu,
        # The default would cost an adapter gigabytes.
        "reduce_bucket_size": min(trained_elements, _MOST_BUCKET_ELEMENTS),
    }
    if recipe.offload != "none":
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": is_gpu}
    if recipe.offload == "all" and recipe.layout.zero_stage == 3:
        zero["offload_param"] = {"device": "cpu", "pin_memory": is_gpu}
    return {
        "train_micro_batch_size_per_gpu": recipe.layout.micro_batch,
        "gradient_accumulation_steps": recipe.layout.grad_accum,
        "gradient_clipping": recipe.max_grad_norm,
        "bf16": {"enabled": ranks.dtype == torch.bfloat16},
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
    }
