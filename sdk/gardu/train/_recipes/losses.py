"""Cross-entropy that never holds all the logits in FP32."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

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
