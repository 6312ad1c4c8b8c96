"""What the training loop asks of FSDP2 and of DeepSpeed."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import nn

MOMENTS = ("exp_avg", "exp_avg_sq")


class Snapshot(nn.Module):
    """What a checkpoint holds: each trained weight and its AdamW moments, and nothing frozen.

    Both engines give the same names and shapes, so either resumes from the other.
    """

    def __init__(self, refresh: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._refresh = refresh

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        self._refresh()
        return super().state_dict(*arguments, **options)

    def hold(self, name: str, tensors: Mapping[str, torch.Tensor]) -> None:
        for kind, tensor in tensors.items():
            self.register_buffer(_key(name, kind), tensor)

    def held(self, name: str, kind: str) -> Any:
        return self.get_buffer(_key(name, kind))


class Engine(Protocol):
    model: Any
    snapshot: Snapshot

    def backward(self, loss: torch.Tensor, *, is_last: bool) -> None:
        """Gradients are summed over a step's passes, and averaged over ranks."""

    def step(self, learning_rate: float) -> float:
        """Returns the gradient's norm before clipping."""

    def restore(self, step: int, take_empty_step: Callable[[], object]) -> None:
        """Take up what was loaded into the snapshot."""

    def whole_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The trained ones, gathered one at a time. Every rank must read them all."""


def trained_weights(model: nn.Module) -> dict[str, Any]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def give_moments(optimizer: torch.optim.Optimizer) -> None:
    """AdamW would make them only in its first step."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            moments = {kind: torch.zeros_like(weight) for kind in MOMENTS}
            optimizer.state[weight] = {"step": torch.zeros((), device=weight.device)} | moments


def decay_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    weights = trained_weights(model).values()
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": weight_decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def _key(name: str, kind: str) -> str:
    return f"{name.replace('.', '/')}:{kind}"
