"""Whether a job can go on from another's checkpoint, judged without opening its pickles."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from gardu.errors import InputError
from gardu.messages import Message
from gardu.train._store import inherited


def record(recipe_name: str, facts: Mapping[str, object]) -> None:
    path = Path(os.environ["GARDU_CHECKPOINT_DIR"], f"{recipe_name}-lineage.json")
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(facts))
    draft.replace(path)


def require_continuable(
    recipe_name: str, fixed: Mapping[str, object], steps: int, data: str | None = None
) -> None:
    """`fixed` must be as that job recorded it. If `data` differs, there must be a step for it."""
    if not (saved := inherited()):
        return
    try:
        theirs = json.loads((saved.path.parents[1] / f"{recipe_name}-lineage.json").read_text())
    except FileNotFoundError:
        raise InputError(Message("recipes.other_recipe", recipe_name=recipe_name)) from None
    for name, own in fixed.items():
        if theirs.get(name) != own:
            raise InputError(
                Message(
                    "recipes.other_lineage", name=name, theirs=str(theirs.get(name)), own=str(own)
                )
            )
    require_steps_left(saved.step, steps, at_least=int(theirs.get("data") != data))


def require_steps_left(done: int, steps: int, at_least: int = 0) -> None:
    if done + at_least > steps:
        raise InputError(Message("recipes.steps_done", steps=steps, done=done))
