"""Helpers for a training loop. They work outside Gardu too. See docs/faults.md.

This package is the only part of Gardu that imports torch.
"""

from gardu.train._checkpointer import Checkpointer
from gardu.train._device import GpuUnusable, pick_device
from gardu.train._progress import report_checkpoint, report_progress
from gardu.train._store import AttemptReplaced

__all__ = [
    "AttemptReplaced",
    "Checkpointer",
    "GpuUnusable",
    "pick_device",
    "report_checkpoint",
    "report_progress",
]
