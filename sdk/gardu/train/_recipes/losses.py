"""Cross-entropy in little memory, and the checks that end a training which has diverged."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gardu.errors import InputError
from gardu.train._progress import report_progress

PIECE_LOGITS = 2**26


def in_pieces(
    summed_loss: Callable[[Tensor, Tensor], Tensor], logits: Tensor, targets: Tensor
) -> Tensor:
    """Takes a row of logits for each target. It needs about 5 bytes for a logit, and not 12."""
    rows = math.ceil(PIECE_LOGITS / logits.shape[-1])
    if len(logits) <= rows:
        return summed_loss(logits, targets)
    pieces = zip(torch.split(logits, rows), torch.split(targets, rows), strict=True)
    return torch.stack([checkpoint(summed_loss, *p, use_reentrant=False) for p in pieces]).sum()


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
