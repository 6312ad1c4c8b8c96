"""FP8 matrix products, through torchao."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import nn

from gardu.errors import InputError
from gardu.messages import Message

_ALIGNMENT = 16  # FP8 kernels take only matrices whose sides are multiples of this.
_FIRST_CAPABILITY = {"cuda": (8, 9), "rocm": (9, 4)}


def require_fp8_package() -> None:
    """Needs no GPU, so `prepare` can call it."""
    if find_spec("torchao") is None:
        raise InputError(Message("recipes.fp8_package"))


def require_fp8(device: torch.device) -> None:
    needed = "fp8: needs a GPU with FP8, such as an H100, H200, L40S or MI300X"
    if device.type != "cuda":
        raise InputError(f"{needed}; this job has no GPU")
    first = _FIRST_CAPABILITY["rocm" if torch.version.hip else "cuda"]
    if torch.cuda.get_device_capability(device) < first:
        raise InputError(f"{needed}; this job has {torch.cuda.get_device_name(device)}")
    require_fp8_package()


def convert_to_fp8(
    model: nn.Module, device: torch.device, is_wanted: Callable[[str], bool] = lambda name: True
) -> int:
    """Swap the linear layers in place, before any sharding. Returns how many were swapped.

    The weights stay as they are, so checkpoints and exports are the same with and without FP8.
    The output layer keeps its precision, since the loss is most sensitive to it.
    """
    require_fp8(device)
    chosen = {
        name
        for name, layer in model.named_modules()
        if type(layer) is nn.Linear
        and layer.in_features % _ALIGNMENT == layer.out_features % _ALIGNMENT == 0
        and not name.endswith("lm_head")
        and is_wanted(name)
    }
    float8 = import_module("torchao.float8")
    float8.convert_to_float8_training(
        model,
        module_filter_fn=lambda _, name: name in chosen,
        # A batch's count of tokens is a side of the weight gradient's product, and may be any.
        config=float8.Float8LinearConfig(pad_inner_dim=True),
    )
    return len(chosen)
