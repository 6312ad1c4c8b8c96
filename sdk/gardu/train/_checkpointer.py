"""Asynchronous checkpoints through `torch.distributed.checkpoint`."""

import io
import os
import pickle
import random
import re
import time
import warnings
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy
import torch
from torch import distributed, nn
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import async_save

from gardu.errors import InputError
from gardu.train._progress import report_checkpoint
from gardu.train._store import Store
from gardu.train._timing import STOPPED_EXIT_CODE, Pace, gloo_group


class Checkpointer:
    """Saves and resumes a model, its optimizer, the random generators and any `extras`.

    Make one on every rank, after the process group. An extra is a dict, or has `state_dict` and
    `load_state_dict`. With neither `every_steps` nor `every_seconds`, the interval follows from
    the measured cost of a save and the fleet's rate of faults.

    A pipeline stage gives its own part of the model, under the names that the whole model has.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        extras: Mapping[str, Any] | None = None,
        keep: int = 2,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        limits = {"keep": keep, "every_steps": every_steps, "every_seconds": every_seconds}
        for name, value in limits.items():
            if value is not None and value <= 0:
                raise InputError(f"{name}: must be more than 0")
        self._extras = dict(extras or {})
        for name, extra in self._extras.items():
            if not isinstance(extra, dict) and not hasattr(extra, "load_state_dict"):
                raise InputError(f"extras.{name}: must be a dict, or have load_state_dict")
        self._model, self._optimizer = model, optimizer
        self._keep, self._every_steps = keep, every_steps
        self._store = Store(folder)
        self._pace = Pace(every_seconds or (float("inf") if every_steps else None))
        self._group = gloo_group()
        self._rank = distributed.get_rank() if self._group else 0
        self._ranks = distributed.get_world_size() if self._group else 1
        # One stager for all saves, so that its buffers are allocated once.
        self._stager = DefaultStager(StagingOptions(False, False, False, False))
        self._committer = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self._saved_step: int | None = None
        warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._pace.close()
        if error_type is None:  # After a failure, a peer may never finish its part of the save.
            self.wait()

    @property
    def interval_seconds(self) -> float:
        """The time between saves, as rank 0 sees it."""
        return self._pace.interval_seconds

    def resume(self) -> int:
        """Load the last complete checkpoint, from any world size. Return its step, or 0."""
        saved = self._store.last(_is_whole)
        if not saved:
            return 0
        step, path = saved.step, saved.path
        names = FileSystemReader(path).read_metadata().state_dict_metadata
        is_same_size = sum(name.startswith("rank-") for name in names) == self._ranks
        own = f"rank-{self._rank if is_same_size else 0}"
        state: dict[str, Any] = {"model": get_model_state_dict(self._model), own: b""}
        _require_same_model(state["model"], names)
        load(state, checkpoint_id=path, process_group=self._group)
        if self._optimizer:
            self._resume_optimizer(self._optimizer, path, names)
        set_model_state_dict(self._model, state["model"])
        self._restore_own(state[own], with_generators=is_same_size)
        self._saved_step = step if self._store.owns(saved) else None
        return step

    def _resume_optimizer(
        self, optimizer: torch.optim.Optimizer, path: Path, names: Mapping[str, Any]
    ) -> None:
        own: dict[str, Any] = get_optimizer_state_dict(self._model, optimizer)
        state = {"optimizer": _by_parameter(own)}
        planner = DefaultLoadPlanner(allow_partial_load=True)
        load(state, checkpoint_id=path, planner=planner, process_group=self._group)
        for group in own["param_groups"]:
            if group["params"]:
                group.update(pickle.loads(state["optimizer"]["settings"][group["params"][0]]))
        set_optimizer_state_dict(self._model, optimizer, own)
        # A parameter that had no gradient yet had no state, and must not keep torch's placeholder.
        prefixes = {name[: dot.start()] for name in names for dot in re.finditer(r"\.", name)}
        for saved, group in zip(own["param_groups"], optimizer.param_groups, strict=True):
            for name, parameter in zip(saved["params"], group["params"], strict=True):
                if f"optimizer.state.{name}" not in prefixes:
                    optimizer.state.pop(parameter, None)

    def step(self, step: int) -> None:
        """Call on every rank after each optimizer step. It saves when that is due.

        After SIGTERM, all ranks save at the same step and raise `SystemExit`.
        """
        verdict = self._pace.agree()
        if verdict.save or (self._every_steps and step % self._every_steps == 0):
            self.save(step)
        if verdict.stop:
            self.wait()
            if self._pace.group:
                distributed.barrier(self._pace.group)  # No rank may end before rank 0 commits.
            raise SystemExit(STOPPED_EXIT_CODE)

    def save(self, step: int) -> None:
        """Copy the state to host memory, then write it while training goes on."""
        if step == self._saved_step:
            return
        called_at = time.monotonic()
        self.wait()
        snapshot_at = time.monotonic()
        state: dict[str, Any] = {
            "model": get_model_state_dict(self._model),
            f"rank-{self._rank}": self._own(),
        }
        if self._optimizer:
            is_unused = not self._optimizer.state
            state["optimizer"] = _by_parameter(
                get_optimizer_state_dict(self._model, self._optimizer)
            )
            if is_unused:  # Undo the empty step that torch has just taken to make some state.
                self._optimizer.state.clear()
                state["optimizer"]["state"] = {}
        writing: Any = async_save(
            state,
            checkpoint_id=self._store.path_for(step),
            process_group=self._group,
            async_stager=self._stager,
        )
        self._saved_step = step
        self._pace.note_snapshot()
        stall_seconds = time.monotonic() - called_at
        self._pending = self._committer.submit(
            self._commit, writing, step, snapshot_at, stall_seconds
        )

    def wait(self) -> None:
        """Wait for the save that is under way, and raise its error if it failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _commit(
        self, writing: Future[Any], step: int, snapshot_at: float, stall_seconds: float
    ) -> None:
        writing.result()  # On rank 0 this returns only when every rank has written its part.
        if self._rank == 0:
            self._store.commit(step, self._keep)
            age_seconds = time.monotonic() - snapshot_at
            report_checkpoint(f"step-{step}", age_seconds=age_seconds, stall_seconds=stall_seconds)
            self._pace.note_cost(stall_seconds, age_seconds)
        else:
            self._store.follow_commit(step, self._keep)

    def _own(self) -> bytes:
        """What may differ between ranks, which the checkpoint would otherwise store only once."""
        own = {
            "extras": {
                name: extra if isinstance(extra, dict) else extra.state_dict()
                for name, extra in self._extras.items()
            },
            "python": random.getstate(),
            "numpy": numpy.random.get_state(),
            "torch": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state() if torch.cuda.is_available() else None,
        }
        buffer = io.BytesIO()
        torch.save(own, buffer)
        return buffer.getvalue()

    def _restore_own(self, data: bytes, *, with_generators: bool) -> None:
        own = torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
        for name, extra in self._extras.items():
            if name not in own["extras"]:
                raise InputError(f"extras.{name}: is not in the checkpoint")
            if isinstance(extra, dict):
                extra.clear()
                extra.update(own["extras"][name])
            else:
                extra.load_state_dict(own["extras"][name])
        if with_generators:
            random.setstate(own["python"])
            numpy.random.set_state(own["numpy"])
            torch.set_rng_state(own["torch"])
            if own["cuda"] is not None and torch.cuda.is_available():
                torch.cuda.set_rng_state(own["cuda"])


def _by_parameter(optimizer_state: Mapping[str, Any]) -> dict[str, Any]:
    """Pipeline stages have different parameter groups, which would collide if saved by number."""
    settings: dict[str, bytes] = {}
    for group in optimizer_state["param_groups"]:
        values = {key: group[key] for key in group.keys() - {"params", "param_names"}}
        settings |= dict.fromkeys(group["params"], pickle.dumps(values))
    return {"state": optimizer_state["state"], "settings": settings}


def _is_whole(path: Path) -> bool:
    """A node that was lost may not have uploaded its part of a checkpoint that rank 0 marked."""
    try:
        parts = FileSystemReader(path).read_metadata().storage_data.values()
    except FileNotFoundError:
        return False
    return all((path / name).exists() for name in {part.relative_path for part in parts})


def _require_same_model(model_state: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    for name, value in model_state.items():
        if isinstance(value, torch.Tensor):
            size = getattr(saved.get(f"model.{name}"), "size", None)
            if size != value.shape:
                found = "is not there" if size is None else f"is {list(size)} there"
                raise InputError(
                    f"the checkpoint is of another model: {name} {found}, "
                    f"and is {list(value.shape)} here"
                )
