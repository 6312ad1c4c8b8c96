"""The one place that chooses between a GPU and the CPU."""

import os

import torch

from gardu.errors import GarduError


class GpuUnusable(GarduError):
    """The job was given GPUs, and torch cannot use them."""


def pick_device() -> torch.device:
    """This rank's GPU, made the current one, or the CPU on `cpu` slots.

    A job that pays for GPUs never gets the CPU. Outside Gardu, it is a GPU if there is one.
    """
    if not (_was_given_gpus() or torch.cuda.is_available()):
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()  # A build may have no kernels for this GPU.
    except (AssertionError, RuntimeError) as error:  # A build without CUDA raises the first.
        cause = str(error).partition("\n")[0]
        raise GpuUnusable(f"torch {torch.__version__} cannot use {device}: {cause}") from None
    return device


def _was_given_gpus() -> bool:
    names = os.environ.get("CUDA_VISIBLE_DEVICES", os.environ.get("ROCR_VISIBLE_DEVICES"))
    return "GARDU_JOB_ID" in os.environ and bool(names)
