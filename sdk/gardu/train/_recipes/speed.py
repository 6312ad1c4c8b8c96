"""Reports each step with its tokens a second and its model FLOPs utilisation (MFU)."""

import math
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from gardu.planner import configs
from gardu.planner.hardware import GIB, GPUS
from gardu.spec.recipes.shapes import Shape
from gardu.train._progress import report_progress
from gardu.train._recipes.ranks import Ranks

# By the name that the driver gives. The first match counts.
_TYPES = {
    r"\bGB200\b": "gb200",
    r"\bB200\b": "b200",
    r"\bH100 PCIe\b": "h100-pcie",
    r"\bH[12]00\b(?! NVL)": "h100",
    r"\bA100\b": "a100-80gb",
    r"\bL40S\b": "l40s",
    r"\bL4\b": "l4",
    r"\bRTX 4090$": "rtx-4090",
    r"\bMI300X\b": "mi300x",
}


def peak_tflops_of(device_name: str) -> float | None:
    types = (gpu_type for name, gpu_type in _TYPES.items() if re.search(name, device_name))
    return next((GPUS[gpu_type].peak_tflops for gpu_type in types), None)


class Speedometer:
    """Make it just before the first step. `peak_tflops` is one GPU's, and overrides the table."""

    def __init__(
        self, ranks: Ranks, steps: int, peak_tflops: float | None = None, shape: Shape | None = None
    ) -> None:
        if peak_tflops is None and ranks.device.type == "cuda":
            peak_tflops = peak_tflops_of(torch.cuda.get_device_name(ranks.device))
        self._peak_flops = peak_tflops and peak_tflops * 1e12 * ranks.count
        self._ranks, self._steps, self._shape = ranks, steps, shape
        self._reports, self._rows, self._tokens, self._seconds = 0, 0, 0, 0.0
        self._since = time.perf_counter()

    def report(self, step: int, *, lengths: list[int], flops: float, **figures: float) -> None:
        """The rows' `lengths` and the `flops` are this step's, over all ranks."""
        seconds = time.perf_counter() - self._since
        self._since += seconds
        tokens_per_s = sum(lengths) / seconds
        self._count(lengths, seconds)
        last = {"summary": self._summary()} if step == self._steps else {}
        mfu = flops / seconds / self._peak_flops if self._peak_flops else None
        report_progress(step, **figures, tokens_per_s=tokens_per_s, mfu=mfu, **last)
        parts = [f"step {step}/{self._steps}"]
        parts += [f"{name} {value:.8g}" for name, value in figures.items()]
        parts += [f"{tokens_per_s:.0f} tokens/s", *([f"MFU {mfu:.1%}"] if mfu is not None else [])]
        self._ranks.say("  ".join(parts))

    def _count(self, lengths: list[int], seconds: float) -> None:
        self._reports += 1
        if self._reports == 2:  # The first step warms up, so it counts only if it is alone.
            self._rows, self._tokens, self._seconds = 0, 0, 0.0
        self._rows += len(lengths)
        self._tokens += sum(lengths)
        self._seconds += seconds

    def _summary(self) -> dict[str, Any]:
        """What the server sets beside the planner's figures."""
        device = self._ranks.device
        peak_bytes = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
        return {
            "tokens_per_s": self._tokens / self._seconds,
            "memory_gib_per_gpu": peak_bytes and peak_bytes / GIB,
            "row_tokens": max(1, round(self._tokens / max(self._rows, 1))),
            "shape": self._shape and self._shape.model_dump(exclude_defaults=True),
        }


class ModelFlops:
    """A Hugging Face model's arithmetic, without padding or recomputing. Make it unsharded."""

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
