"""Refuses, before the meter starts, a job whose result or checkpoints have nowhere to go."""

import os
import shutil
from pathlib import Path

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.spec.recipes import result_size

CHECKPOINT_BYTES_PER_WEIGHT = 12  # The weight and Adam's two moments, in FP32.


def require_room(
    result_bytes: int, checkpoint_bytes: int, *, writers: int = 1, is_sharded: bool = True
) -> None:
    """Node 0 has one of the result's `writers`, and all of a checkpoint that is not sharded."""
    limit_bytes = os.environ.get(result_size.LIMIT_VARIABLE)
    if limit_bytes and (problem := result_size.excess(result_bytes, int(limit_bytes))):
        raise FieldError("recipe", problem)
    if os.environ.get("GARDU_SHARD_INDEX", "0") != "0":
        result_bytes, checkpoint_bytes = 0, checkpoint_bytes if is_sharded else 0
    if is_sharded and os.environ.get("GARDU_CHECKPOINT_IS_LOCAL"):
        checkpoint_bytes //= int(os.environ["GARDU_SHARD_COUNT"])
    outputs = Path.home()  # It is on their disk, and preparation is not given their folder.
    checkpoints = Path(os.environ.get("GARDU_CHECKPOINT_DIR", outputs))
    checkpoints.mkdir(parents=True, exist_ok=True)
    if checkpoints.stat().st_dev == outputs.stat().st_dev:
        _require_free(outputs, result_bytes // writers + checkpoint_bytes, "both")
    else:
        _require_free(outputs, result_bytes // writers, "result")
        _require_free(checkpoints, checkpoint_bytes, "checkpoint")


def _require_free(folder: Path, needed_bytes: int, what: str) -> None:
    free_bytes = shutil.disk_usage(folder).free
    if needed_bytes > free_bytes:
        problem = Message(f"recipes.no_disk_for_{what}", needed=needed_bytes, free=free_bytes)
        raise FieldError("recipe", problem)
