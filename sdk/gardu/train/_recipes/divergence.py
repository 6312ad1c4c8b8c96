"""Ends a training whose numbers are no longer finite, before it saves or outputs them."""

import math
from collections.abc import Iterable

import torch

from gardu.errors import InputError
from gardu.train._progress import report_progress

_ADVICE = "lower the learning_rate or the weight_decay"


def require_finite_step(step: int, loss: float, grad_norm: float) -> None:
    """Every rank has the same figures, so they all stop."""
    if math.isfinite(loss) and math.isfinite(grad_norm):
        return
    report_progress(step, loss=loss, grad_norm=grad_norm)
    figures = f"the loss is {loss} and the gradient norm {grad_norm}"
    raise InputError(f"training diverged at step {step}: {figures}; {_ADVICE}")


def require_finite_weights(weights: Iterable[torch.Tensor]) -> None:
    """No later loss shows what the last step's update did, or a cast to a narrower type."""
    if not all(weight.isfinite().all() for weight in weights):
        raise InputError(f"training diverged: some weights are not finite; {_ADVICE}")
