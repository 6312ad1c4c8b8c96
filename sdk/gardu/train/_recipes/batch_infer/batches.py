"""What goes into a model at once, and what comes out for each row."""

from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence


class Result(NamedTuple):
    fields: dict[str, Any]
    tokens: int  # Read and written.
    is_finite: bool = True  # Of the scores that an answer's tokens were chosen by.


def model_inputs(
    rows: list[list[int]], pad_id: int, side: str, device: torch.device
) -> dict[str, torch.Tensor]:
    ids = [torch.tensor(row) for row in rows]
    masks = [torch.ones_like(row) for row in ids]
    return {
        "input_ids": pad_sequence(ids, True, pad_id, side).to(device),
        "attention_mask": pad_sequence(masks, True, 0, side).to(device),
    }
