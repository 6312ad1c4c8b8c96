"""Reads an attempt's metrics in rounds of bounded work, and saves them for the next agent."""

import asyncio
import threading
from contextlib import suppress

from pydantic import BaseModel, ValidationError

from gardu.curves import MOST_METRICS
from gardu.protocol.agent import Metrics
from gardu_agent.attempts.metrics import event_files
from gardu_agent.attempts.metrics.event_files import EventFiles
from gardu_agent.attempts.metrics.progress_lines import ProgressLines
from gardu_agent.attempts.metrics.recording import MOST_TAG_CHARACTERS, Recording
from gardu_agent.storage import file_tree
from gardu_agent.storage.workspace import Workspace

_LEFT_OUT = (
    f"Some metrics were left out. A job has up to {MOST_METRICS}, and a name has up to "
    f"{MOST_TAG_CHARACTERS} printable characters."
)
_UNREAD = "The job wrote more metrics than could be read, so their last values are missing."
_FAILED = (
    "The node could not read the job's metrics, so some are missing. The agent's log says why."
)
_PAUSE_SECONDS = 1
_ROUNDS_BETWEEN_SEARCHES = 5
_MOST_LAST_ROUNDS = 64


class _State(BaseModel):
    lines: ProgressLines = ProgressLines()
    files: EventFiles = EventFiles()
    recording: Recording = Recording()

    def save(self, workspace: Workspace) -> None:
        draft = workspace.metrics_file.with_suffix(".draft")
        with suppress(OSError):  # The next agent then reads more again.
            draft.write_text(self.model_dump_json(), "utf-8")
            draft.replace(workspace.metrics_file)


def pass_over_earlier_files(workspace: Workspace, globs: list[str] | None) -> None:
    """Event files that came with the code, or from an earlier attempt, are not this one's."""
    if paths := event_files.find(workspace, globs):
        state = _State()
        state.files.pass_over(workspace, paths)
        state.save(workspace)


class Collector:
    def __init__(self, attempt_id: str, workspace: Workspace, globs: list[str] | None) -> None:
        self._attempt_id, self._workspace, self._globs = attempt_id, workspace, globs
        self._state: _State | None = None
        self._paths: list[str] = []
        self._rounds = 0
        self._has_more = self._has_failed = False
        self._turn = threading.Lock()
        self.latest: Metrics | None = None  # Replaced when it changes, and never changed.

    def remarks(self) -> list[str]:
        """For the job's log, about what is missing."""
        has_left_out = self._state and self._state.recording.has_left_out
        missing = [_FAILED] if self._has_failed else [_UNREAD] * self._has_more
        return [_LEFT_OUT] * bool(has_left_out) + missing

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_PAUSE_SECONDS)
            await asyncio.to_thread(self.read)

    async def finish(self) -> None:
        """Once the command has ended. A thread would cost a bare job a part of its end."""
        if not self._is_bare():
            self._has_failed = True  # Unless the last reading returns.
            await asyncio.to_thread(self.read, is_last=True)
            self._has_failed = False

    def _is_bare(self) -> bool:
        workspace = self._workspace
        return (
            all(map(file_tree.is_empty, (workspace.output, workspace.work)))
            and not file_tree.read_from(workspace.progress_file, 0, 1)
            and not self._turn.locked()
            and not workspace.metrics_file.exists()
        )

    def read(self, *, is_last: bool = False) -> None:
        workspace = self._workspace
        with self._turn:
            state = self._state = self._state or self._saved()
            if is_last or self._rounds % _ROUNDS_BETWEEN_SEARCHES == 0:
                self._paths = event_files.find(workspace, self._globs)
            self._rounds += 1
            before = state.model_dump(exclude={"recording"})
            for _ in range(_MOST_LAST_ROUNDS if is_last else 1):
                has_lines = state.lines.read(workspace.progress_file, state.recording)
                has_events = state.files.read(workspace, self._paths, state.recording)
                self._has_more = has_lines or has_events
                if not self._has_more:
                    break
            has_read = before != state.model_dump(exclude={"recording"})
            if has_read:
                state.save(workspace)
            if state.recording.count and (has_read or self.latest is None):
                latest = Metrics(attempt_id=self._attempt_id, curves=state.recording.by_name())
                if latest != self.latest:
                    self.latest = latest

    def _saved(self) -> _State:
        try:
            return _State.model_validate_json(self._workspace.metrics_file.read_bytes())
        except (OSError, ValidationError):
            return _State()
