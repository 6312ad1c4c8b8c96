"""A mixture-of-experts layer that drops no token."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gardu.spec.recipes.shapes import Shape
from gardu.train._recipes.pretrain.tensor_group import TensorGroup, local


class Experts(nn.Module):
    """Each stack is [ffn, expert, hidden], so that splitting its rows splits every expert alike."""

    def __init__(self, shape: Shape, group: TensorGroup, balance_weight: float) -> None:
        super().__init__()
        self.router = nn.Parameter(torch.empty(shape.experts, shape.hidden))
        self.gate_stack, self.up_stack, self.down_stack = (
            nn.Parameter(torch.empty(shape.ffn, shape.experts, shape.hidden)) for _ in range(3)
        )
        self._count, self._per_token = shape.experts, shape.experts_per_token
        self._group, self._balance_weight = group, balance_weight

    def forward(self, states: Tensor) -> Tensor:
        shares, chosen = self._route(states)
        chosen = chosen.flatten()
        order = chosen.argsort(stable=True)
        rows = order // self._per_token
        tokens = self._group.fan_out(states).flatten(0, 1)
        batches = torch.split(tokens[rows], chosen.bincount(minlength=self._count).tolist())
        stacks = (local(s).unbind(1) for s in (self.gate_stack, self.up_stack, self.down_stack))
        answers = torch.cat(
            [
                (functional.silu(batch @ gate.T) * (batch @ up.T)) @ down
                for batch, gate, up, down in zip(batches, *stacks, strict=True)
            ]
        )
        by_token = answers[order.argsort()].view(*shares.shape, -1)
        mixed = (by_token * self._group.fan_out(shares)[..., None]).sum(dim=2)
        return self._group.sum(mixed.to(states.dtype))

    def _route(self, states: Tensor) -> tuple[Tensor, Tensor]:
        odds = functional.linear(states, local(self.router)).float().softmax(dim=-1)
        best, chosen = odds.topk(self._per_token, dim=-1)
        # Within each sequence, so that the penalty is the same however the batch is split.
        load = torch.zeros_like(odds).scatter_(-1, chosen, 1 / self._per_token).mean(dim=1)
        imbalance = self._count * (load * odds.mean(dim=1)).sum(dim=-1).mean()
        shares = (best / best.sum(dim=-1, keepdim=True)).to(states.dtype)
        penalty = self._balance_weight * imbalance
        return _Penalised.apply(shares, penalty), chosen  # type: ignore[no-untyped-call]


class _Penalised(torch.autograd.Function):
    """Trains as if the penalty were added to the loss, which is on another pipeline stage."""

    @staticmethod
    def forward(context: Any, shares: Tensor, penalty: Tensor) -> Tensor:
        return shares

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones((), dtype=torch.float32)
