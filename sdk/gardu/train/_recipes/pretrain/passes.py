"""A step's forward and backward passes, which leave the global batch's mean gradient."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.parallel import DistributedDataParallel

from gardu.train._recipes.pretrain.grid import Grid, local
from gardu.train._recipes.pretrain.model import Decoder


class Passes:
    def __init__(self, model: Decoder, grid: Grid, seq_len: int) -> None:
        self._model, self._grid = model, grid
        self._units = [module for module in model.modules() if isinstance(module, FSDPModule)]
        self._ddp = None
        if grid.is_plain and grid.dp > 1:
            self._ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
        self._schedule = self._pipeline(seq_len) if grid.pp > 1 else None
        self._ends: Any = None
        if grid.pp > 1 and model.shape.tied_embeddings:
            pairs = grid.mesh.mesh.flatten(1)[[0, -1]].T.tolist()
            self._ends, _ = distributed.new_subgroups_by_enumeration(pairs)  # type: ignore[no-untyped-call]

    def run(self, sequences: Tensor) -> float:
        """Takes this rank's sequences, each one token longer than seq_len. Returns the loss."""
        grid = self._grid
        tokens, targets = sequences[:, :-1].contiguous(), sequences[:, 1:].contiguous()
        with loss_parallel() if grid.tp > 1 else nullcontext():
            if self._schedule:
                losses = self._through_stages(self._schedule, tokens, targets)
            else:
                losses = self._accumulate(tokens, targets)
        for unit in self._units:
            unit.reshard()
        if self._ends and hasattr(self._model, "embed_tokens"):
            distributed.all_reduce(local(self._model.embed_tokens.weight.grad), group=self._ends)
        total = torch.zeros((), dtype=torch.float64, device=grid.ranks.device)
        for loss in losses:
            total += loss.detach()
        distributed.all_reduce(total)
        return total.item() / (grid.dp * grid.tp)

    def clip(self, most: float) -> float:
        """Clips by the whole model's norm, and returns that norm. 0 only measures it."""
        model = self._model
        by_copies: dict[int, list[Tensor]] = {}
        for name, parameter in model.named_parameters():
            # A tied embedding counts once, on the first stage.
            if parameter.grad is not None and (model.is_first or name != "embed_tokens.weight"):
                by_copies.setdefault(_copies(parameter), []).append(local(parameter.grad))
        squares = torch.stack(
            [nn.utils.get_total_norm(own).square() / copies for copies, own in by_copies.items()]
        ).sum()
        distributed.all_reduce(squares)
        norm = squares.sqrt()
        if most:
            nn.utils.clip_grads_with_norm_(model.parameters(), most, norm, foreach=True)
        return norm.item()

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self._model.group.cross_entropy(logits, targets) / self._grid.grad_accum

    def _accumulate(self, tokens: Tensor, targets: Tensor) -> list[Tensor]:
        grid, losses = self._grid, []
        dtype = grid.ranks.dtype
        casts = grid.is_plain and dtype != torch.float32  # Otherwise FSDP2 casts the weights.
        parts = zip(tokens.chunk(grid.grad_accum), targets.chunk(grid.grad_accum), strict=True)
        for number, (given, wanted) in enumerate(parts, 1):
            is_last = number == grid.grad_accum
            self._set_zero_stage(is_last=is_last)
            with self._ddp.no_sync() if self._ddp and not is_last else nullcontext():
                with torch.autocast(tokens.device.type, dtype) if casts else nullcontext():
                    loss = self._loss((self._ddp or self._model)(given), wanted)
                torch.autograd.backward(loss)
            losses.append(loss.detach())
        return losses

    def _set_zero_stage(self, *, is_last: bool) -> None:
        """Between micro-batches, stage 2 keeps whole weights, and stage 1 whole gradients too."""
        if isinstance(model := self._model, FSDPModule):
            model.set_requires_gradient_sync(is_last or self._grid.zero_stage >= 2)
            model.set_reshard_after_backward(is_last or self._grid.zero_stage == 3)

    def _through_stages(
        self, schedule: Schedule1F1B, tokens: Tensor, targets: Tensor
    ) -> list[Tensor]:
        losses: list[Tensor] = []
        self._set_zero_stage(is_last=False)
        schedule.step(
            *([tokens] if self._model.is_first else []),
            target=targets if self._model.is_last else None,
            losses=losses,
            return_outputs=False,
        )
        return losses

    def _pipeline(self, seq_len: int) -> Schedule1F1B:
        model, grid = self._model, self._grid

        def example(*width: int, dtype: torch.dtype = model.dtype) -> Tensor:
            tensor = torch.empty(grid.micro_batch, seq_len, *width, dtype=dtype, device="meta")
            return tensor.requires_grad_(dtype.is_floating_point)

        hidden, logits = model.shape.hidden, model.shape.vocab // grid.tp
        stage = PipelineStage(
            # A stage that sees FSDP2 keeps whole weights and gradients until the step's end.
            nn.Sequential(model) if grid.zero_stage >= 2 else model,
            grid.stage,
            grid.pp,
            grid.ranks.device,
            input_args=example(dtype=torch.int64) if model.is_first else example(hidden),
            output_args=example(logits if model.is_last else hidden),
            group=grid.mesh.get_group("pp"),
        )
        return Schedule1F1B(stage, grid.grad_accum, loss_fn=self._loss, scale_grads=False)


def _copies(parameter: Tensor) -> int:
    """How many ranks hold the same part of it as this one."""
    if not isinstance(parameter, DTensor):
        return distributed.get_world_size()
    axes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    return math.prod(size for size, placement in axes if placement.is_replicate())
