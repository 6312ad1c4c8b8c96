"""Progress, fenced checkpoints and graceful stops for the Hugging Face Trainer."""

import os
import time
from pathlib import Path
from typing import Any

from torch import distributed
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from gardu.errors import InputError
from gardu.train._progress import report_checkpoint, report_progress
from gardu.train._store import Store
from gardu.train._timing import STOPPED_EXIT_CODE, Pace

__all__ = ["CheckpointCallback", "ProgressCallback"]


class ProgressCallback(TrainerCallback):
    """Reports each step, and what the Trainer logs under the step that it belongs to.

    A step that is not logged has the last one that was in `last_logged`.
    """

    def __init__(self) -> None:
        self._logged: dict[str, Any] = {}

    def on_train_begin(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        args.logging_nan_inf_filter = False  # Or it logs earlier losses' mean in a NaN's place.

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        earlier = {"last_logged": self._logged} if self._logged else {}
        report_progress(state.global_step, **earlier)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        # An evaluation and the final summary are logged apart from their step's loss.
        same_step = self._logged if self._logged.get("step") == state.global_step else {}
        self._logged = same_step | given["logs"] | {"step": state.global_step}
        report_progress(**self._logged)


class CheckpointCallback(TrainerCallback):
    """Commits the Trainer's own checkpoints, and adds one at the best interval and on SIGTERM.

    Give `output_dir` to `TrainingArguments`, and `last_checkpoint` to `Trainer.train`.
    """

    def __init__(self, *, keep: int = 2, folder: str | os.PathLike[str] | None = None) -> None:
        if keep < 1:
            raise InputError("keep: must be more than 0")
        self._store, self._keep = Store(folder), keep
        saved = self._store.last()
        self.output_dir = str(self._store.folder)
        self.last_checkpoint = str(saved.path) if saved else None
        self._is_stopping = False
        self._snapshot_at = time.monotonic()

    def on_train_begin(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        if args.output_dir != self.output_dir:
            raise InputError("output_dir: must be the CheckpointCallback's own output_dir")
        # The Trainer would delete the last good checkpoint before the new one is committed.
        self._keep, args.save_total_limit = args.save_total_limit or self._keep, None
        self._pace = Pace(None)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        should_save, self._is_stopping = self._pace.agree()
        control.should_save |= should_save
        self._snapshot_at = time.monotonic()

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._meet()
        best = Path(state.best_model_checkpoint) if state.best_model_checkpoint else None
        if self._pace.is_first_rank:
            self._store.commit(state.global_step, self._keep, spare=best)
            seconds = time.monotonic() - self._snapshot_at
            report_checkpoint(
                f"step-{state.global_step}", age_seconds=seconds, stall_seconds=seconds
            )
            self._pace.note_cost(seconds, seconds)
        else:
            self._store.follow_commit(state.global_step, self._keep, spare=best)
        self._pace.note_snapshot()
        if self._is_stopping:
            self._meet()
            raise SystemExit(STOPPED_EXIT_CODE)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._pace.close()

    def _meet(self) -> None:
        if self._pace.group:
            distributed.barrier(self._pace.group)
