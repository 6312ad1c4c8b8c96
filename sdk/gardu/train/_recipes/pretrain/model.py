"""A Llama- or Qwen-style decoder, or one pipeline stage of it. Names follow `transformers`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from gardu.spec.recipes.shapes import Shape
from gardu.train._recipes.pretrain.grid import TensorGroup, local


class Norm(nn.Module):
    """With a `group`, each of its ranks normalises other heads with the same weight."""

    def __init__(self, width: int, eps: float, group: TensorGroup | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self._eps, self._group = eps, group or TensorGroup(None)

    def forward(self, states: Tensor) -> Tensor:
        weight = self._group.fan_out(local(self.weight)).to(states.dtype)
        return functional.rms_norm(states, weight.shape, weight, self._eps).to(states.dtype)


class Attention(nn.Module):
    def __init__(self, shape: Shape, group: TensorGroup) -> None:
        super().__init__()
        self._width = width = shape.head_width
        has_bias, has_norms = shape.style == "qwen2", shape.style == "qwen3"
        self.q_proj = nn.Linear(shape.hidden, shape.heads * width, has_bias)
        self.k_proj = nn.Linear(shape.hidden, shape.kv_head_count * width, has_bias)
        self.v_proj = nn.Linear(shape.hidden, shape.kv_head_count * width, has_bias)
        self.o_proj = nn.Linear(shape.heads * width, shape.hidden, bias=False)
        self.q_norm = Norm(width, shape.norm_eps, group) if has_norms else nn.Identity()
        self.k_norm = Norm(width, shape.norm_eps, group) if has_norms else nn.Identity()

    def forward(self, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        query, key, value = (
            layer(states).unflatten(-1, (-1, self._width))
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = functional.scaled_dot_product_attention(
            _rotated(self.q_norm(query), cos, sin).transpose(1, 2),
            _rotated(self.k_norm(key), cos, sin).transpose(1, 2),
            value.transpose(1, 2),
            is_causal=True,
            enable_gqa=True,
        )
        output: Tensor = self.o_proj(mixed.transpose(1, 2).flatten(2))
        return output


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.hidden, shape.ffn, bias=False)
        self.up_proj = nn.Linear(shape.hidden, shape.ffn, bias=False)
        self.down_proj = nn.Linear(shape.ffn, shape.hidden, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        inner = functional.silu(self.gate_proj(states)) * self.up_proj(states)
        output: Tensor = self.down_proj(inner)
        return output


class Block(nn.Module):
    def __init__(
        self, shape: Shape, group: TensorGroup, balance_weight: float, recomputes: bool
    ) -> None:
        super().__init__()
        self.input_layernorm = Norm(shape.hidden, shape.norm_eps)
        self.self_attn = Attention(shape, group)
        self.post_attention_layernorm = Norm(shape.hidden, shape.norm_eps)
        self.mlp = Experts(shape, group, balance_weight) if shape.experts else Mlp(shape)
        self._recomputes = recomputes

    def forward(self, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if not self._recomputes:
            return self._compute(states, cos, sin)
        output: Tensor = checkpoint(self._compute, states, cos, sin, use_reentrant=False)
        return output

    def _compute(self, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        states = states + self.self_attn(self.input_layernorm(states), cos, sin)
        output: Tensor = states + self.mlp(self.post_attention_layernorm(states))
        return output


class Decoder(nn.Module):
    """The first stage takes tokens. The last gives logits for this rank's part of the vocab.

    With tied embeddings, the first and the last stage each have a copy under the same name.
    """

    def __init__(
        self,
        shape: Shape,
        layers: range,
        group: TensorGroup,
        dtype: torch.dtype,
        *,
        balance_weight: float,
        recomputes: bool,
    ) -> None:
        super().__init__()
        self.shape, self.group, self.dtype = shape, group, dtype
        self.is_first, self.is_last = layers.start == 0, layers.stop == shape.layers
        if self.is_first or (self.is_last and shape.tied_embeddings):
            self.embed_tokens = nn.Embedding.from_pretrained(  # type: ignore[no-untyped-call]
                torch.empty(shape.vocab, shape.hidden), freeze=False
            )
        self.layers = nn.ModuleDict(
            {str(n): Block(shape, group, balance_weight / shape.layers, recomputes) for n in layers}
        )
        if self.is_last:
            self.norm = Norm(shape.hidden, shape.norm_eps)
        if self.is_last and not shape.tied_embeddings:
            self.lm_head = nn.Linear(shape.hidden, shape.vocab, bias=False)

    def forward(self, given: Tensor) -> Tensor:
        states: Tensor = self.embed_tokens(given).to(self.dtype) if self.is_first else given
        cos, sin = self._rotation(states.shape[1], states.device)
        for block in self.layers.values():
            states = block(states, cos, sin)
        if not self.is_last:
            return states
        states = self.norm(states)
        if self.shape.tied_embeddings:
            return functional.linear(self.group.fan_out(states), local(self.embed_tokens.weight))
        logits: Tensor = self.lm_head(states)
        return logits

    def _rotation(self, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
        width = self.shape.head_width
        speeds = self.shape.rope_theta ** -(torch.arange(0, width, 2, device=device) / width)
        angles = torch.arange(length, device=device)[:, None, None] * speeds
        return angles.cos().to(self.dtype), angles.sin().to(self.dtype)


class Experts(nn.Module):
    """Drops no token. A stack is [ffn, expert, hidden], so a split of rows splits each alike."""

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
