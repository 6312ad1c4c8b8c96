"""Checkpoint folders with a fenced commit: `attempt-N/checkpoint-STEP/`.

An attempt that was replaced may still be running on a node that was cut off. So each attempt
writes only in its own folder, and a new one first fences the older folders and then records what
they hold. The old attempt marks a checkpoint first and then looks for the fence. Whichever way the
two race, the old one either is in the record or sees the fence and deletes nothing.

Without a shared file system each node has a folder of its own, which the agents upload, and merge
before the next attempt. Rank 0 alone marks a checkpoint, and every node prunes its own part.
"""

import json
import os
import re
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gardu.errors import GarduError, InputError
from gardu.messages import Message

_COMPLETE, _FENCE, _RECORD = ".complete", ".fence", ".record.json"


class AttemptReplaced(GarduError):
    """A newer attempt of this job has started, so this one may save no more."""


class Saved(NamedTuple):
    attempt: int
    step: int
    path: Path


class Store:
    """Every rank may open it at once, and all then see the same latest checkpoint."""

    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        self._root = Path(root or os.environ.get("GARDU_CHECKPOINT_DIR") or "checkpoints")
        attempt = os.environ.get("GARDU_ATTEMPT")
        # Outside Gardu, a run carries on in the newest folder.
        self._attempt = int(attempt) if attempt else max(self._folders(), default=1)
        self.folder = self._root / f"attempt-{self._attempt}"
        self.folder.mkdir(parents=True, exist_ok=True)
        self._unmarked: set[Saved] = set()
        self._passed_over: set[Saved] = set()
        self._require_current()
        for number, folder in self._folders().items():
            if number < self._attempt:
                _seal(folder)

    def path_for(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    def complete(self) -> list[Saved]:
        """This attempt's and earlier ones', oldest first."""
        marked = {saved for saved in _marked_in(self._root) if saved.attempt <= self._attempt}
        return sorted((marked - self._passed_over) | self._unmarked)

    def last(self, is_whole: Callable[[Path], bool] = Path.exists) -> Saved | None:
        """Where to resume: this job's last checkpoint, or else that of the job it goes on from."""
        for saved in reversed(self.complete()):
            if is_whole(saved.path):
                return saved
            self._passed_over.add(saved)  # So that it never takes the place of a good one.
        return inherited(is_whole)

    def owns(self, saved: Saved) -> bool:
        return saved.path.parent.parent == self._root

    def commit(self, step: int, keep: int, spare: Path | None = None) -> None:
        """Mark a written checkpoint as complete, then delete all but the last `keep`."""
        _write_durably(self.path_for(step) / _COMPLETE, "")
        self._passed_over.discard(Saved(self._attempt, step, self.path_for(step)))
        self._prune(step, keep, spare)

    def follow_commit(self, step: int, keep: int, spare: Path | None = None) -> None:
        """For the other ranks. Where a node has a folder of its own, its first rank prunes it."""
        is_local = os.environ.get("GARDU_CHECKPOINT_IS_LOCAL") == "1"
        if is_local and os.environ.get("LOCAL_RANK", "0") == "0":
            self._unmarked.add(Saved(self._attempt, step, self.path_for(step)))
            self._prune(step, keep, spare)
            self._unmarked = {saved for saved in self._unmarked if saved.path.exists()}

    def _prune(self, step: int, keep: int, spare: Path | None) -> None:
        self._require_current()
        older = [saved.path for saved in self.complete() if saved.path != self.path_for(step)]
        kept = {self.path_for(step), spare, *older[max(0, len(older) - keep + 1) :]}
        for number, folder in self._folders().items():
            for path in folder.glob("checkpoint-*") if number <= self._attempt else ():
                # An unmarked folder of this attempt's may be the next save, already under way.
                if path not in kept and (number < self._attempt or path in older):
                    (path / _COMPLETE).unlink(missing_ok=True)
                    shutil.rmtree(path, ignore_errors=True)

    def _require_current(self) -> None:
        if (self.folder / _FENCE).exists() or max(self._folders()) > self._attempt:
            raise AttemptReplaced(f"attempt {self._attempt} has been replaced by a newer one")

    def _folders(self) -> dict[int, Path]:
        return _numbered(self._root, "attempt")


def inherited(is_whole: Callable[[Path], bool] = Path.exists) -> Saved | None:
    """The last checkpoint of the job that this one goes on from. That folder is only read."""
    if not (root := os.environ.get("GARDU_RESUME_DIR")):
        return None
    for saved in sorted(_marked_in(Path(root)), reverse=True):
        if is_whole(saved.path):
            return saved
    raise InputError(Message("recipes.no_complete_checkpoint"))


def _marked_in(root: Path) -> set[Saved]:
    return {
        Saved(number, step, folder / f"checkpoint-{step}")
        for number, folder in _numbered(root, "attempt").items()
        for step in _recorded_steps(folder)
    }


def _numbered(parent: Path, word: str) -> dict[int, Path]:
    matches = (re.fullmatch(rf"{word}-([0-9]+)", path.name) for path in parent.glob(f"{word}-*"))
    return {int(match[1]): parent / match[0] for match in matches if match}


def _marked_steps(folder: Path) -> set[int]:
    return {
        step
        for step, path in _numbered(folder, "checkpoint").items()
        if (path / _COMPLETE).exists()
    }


def _recorded_steps(folder: Path) -> set[int]:
    try:
        return _marked_steps(folder) & set(json.loads((folder / _RECORD).read_text()))
    except FileNotFoundError:
        return _marked_steps(folder)


def _seal(folder: Path) -> None:
    if (folder / _RECORD).exists():
        return
    _write_durably(folder / _FENCE, "")
    draft = folder / f".draft-{secrets.token_hex(8)}"
    _write_durably(draft, json.dumps(sorted(_marked_steps(folder))))
    with suppress(FileExistsError):
        os.link(draft, folder / _RECORD)  # Unlike a rename, the first rank's record stands.
    draft.unlink()


def _write_durably(path: Path, text: str) -> None:
    with path.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
