"""The arithmetic that a Hugging Face model needs, for MFU. Padding and recomputing do not count."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch import nn

from gardu.planner import configs
from gardu.spec.recipes.shapes import Shape


class ModelFlops:
    """Make it before the model is sharded."""

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        self.shape: Shape | None = None
        with suppress(ValueError):  # Not every model is one that the planner knows.
            self.shape = configs.shape_of(config.to_dict())[0]
        heads = getattr(config, "num_attention_heads", 0)
        head_size = getattr(config, "head_dim", None) or (heads and config.hidden_size // heads)
        self._attention_width = getattr(config, "num_hidden_layers", 0) * heads * head_size
        experts = getattr(config, "num_local_experts", 0) or getattr(config, "num_experts", 0)
        active = getattr(config, "num_experts_per_tok", 1) / experts if experts else 1
        self._weights = self._trained_weights = 0.0
        for name, layer in model.named_modules():
            for weight in () if isinstance(layer, nn.Embedding) else layer.parameters(False):
                packed = getattr(weight, "quant_state", None)
                count = math.prod((packed or weight).shape) if weight.ndim > 1 else 0
                used = count * active if "experts" in name.split(".") else count
                self._weights += used
                self._trained_weights += used if weight.requires_grad else 0

    def forward(self, row_lengths: Iterable[int]) -> float:
        return sum(n * (2 * self._weights + 4 * self._attention_width * n) for n in row_lengths)

    def training(self, row_lengths: Iterable[int]) -> float:
        """A frozen weight costs two products for each token, and a trained one three."""
        per_token = 4 * self._weights + 2 * self._trained_weights
        return sum(n * (per_token + 12 * self._attention_width * n) for n in row_lengths)
