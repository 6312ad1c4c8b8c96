"""Helpers for a training loop. They work outside Gardu too. See docs/customers/faults.md.

This package is the only part of Gardu that imports torch.
"""

from typing import TYPE_CHECKING

from gardu.train import _timing  # noqa: F401  (Its fork handler must precede any data loader.)
from gardu.train._device import GpuUnusable, pick_device
from gardu.train._progress import report_checkpoint, report_progress
from gardu.train._store import AttemptReplaced

if TYPE_CHECKING:
    from gardu.train._checkpointer import Checkpointer

__all__ = [
    "AttemptReplaced",
    "Checkpointer",
    "GpuUnusable",
    "pick_device",
    "report_checkpoint",
    "report_progress",
]


def __getattr__(name: str) -> object:
    if name != "Checkpointer":
        raise AttributeError(f"module 'gardu.train' has no attribute {name!r}")
    from gardu.train._checkpointer import Checkpointer  # torch's checkpoints take seconds to load.

    return Checkpointer
