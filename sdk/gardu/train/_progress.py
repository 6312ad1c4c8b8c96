"""Writes to `GARDU_PROGRESS_FILE`."""

import json
import os
from typing import Any


def report_progress(step: int, **figures: Any) -> None:
    """Say that a step is done, with figures such as `loss=`. Only rank 0 writes."""
    _append({"step": step, **figures})


def report_checkpoint(name: str, *, age_seconds: float = 0, stall_seconds: float = 0) -> None:
    """Say that a checkpoint of your own is complete. `Checkpointer` does this by itself.

    `age_seconds` is how long ago its snapshot was taken, and `stall_seconds` how long training
    waited for it.
    """
    _append({"checkpoint": name, "age_seconds": age_seconds, "stall_seconds": stall_seconds})


def _append(entry: dict[str, Any]) -> None:
    path = os.environ.get("GARDU_PROGRESS_FILE")
    if path and os.environ.get("RANK", "0") == "0":
        with open(path, "a") as file:
            file.write(json.dumps(entry, default=_plain) + "\n")


def _plain(figure: Any) -> Any:
    return figure.tolist() if hasattr(figure, "tolist") else str(figure)
