"""Whether a job can go on from another's checkpoint, judged without opening its pickles."""

import json
import os
from pathlib import Path

from gardu.errors import InputError
from gardu.recipes.shapes import Shape
from gardu.train._store import inherited

_SHAPE_FILE = "pretrain-shape.json"
_FREE_TO_CHANGE = {"rope_theta", "norm_eps", "experts_per_token"}


def record(shape: Shape) -> None:
    path = Path(os.environ["GARDU_CHECKPOINT_DIR"], _SHAPE_FILE)
    if not path.exists():
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(_sizes(shape)))
        draft.replace(path)


def require_continuable(shape: Shape, steps: int) -> None:
    if not (saved := inherited()):
        return
    require_steps_left(saved.step, steps)
    try:
        theirs = json.loads((saved.path.parent.parent / _SHAPE_FILE).read_text())
    except FileNotFoundError:
        raise InputError("resume_from: that job did not run the pretrain recipe") from None
    for name, own in _sizes(shape).items():
        if theirs.get(name) != own:
            raise InputError(
                f"resume_from: that job's model has {name} {theirs.get(name)}, and this one {own}"
            )


def require_steps_left(done: int, steps: int) -> None:
    if done > steps:
        raise InputError(
            f"steps: is {steps}, but the checkpoint is already at step {done}; "
            "count from the start of the first job"
        )


def _sizes(shape: Shape) -> dict[str, object]:
    filled = {"kv_heads": shape.kv_head_count, "head_dim": shape.head_width}
    return shape.model_dump(exclude=_FREE_TO_CHANGE) | filled
