"""Reads from the journal what a restored or copied database has missed."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel

from gardu_server.core.errors import Unavailable
from gardu_server.core.recovery import journal
from gardu_server.core.recovery.journal import Entry
from gardu_server.core.settings import Settings
from gardu_server.ops import journal_store
from gardu_server.ops.journal_store import COPY_PREFIX, PULSE, REPLACED


class Branch(BaseModel):
    """Where a timeline's journal is. A copy writes its own into its original's folder."""

    name: str
    store_folder: str | None
    started_ns: int
    pulse: int


@dataclass
class History:
    missed: dict[str, Entry] = field(default_factory=dict)
    is_complete: bool = True
    # For each timeline that was found, the settings that lead to its store.
    stores: dict[str, Settings] = field(default_factory=dict)


def store_folder(settings: Settings) -> str | None:
    address = settings.store or str(settings.data_dir)
    return None if address.startswith("s3://") else str(Path(address).resolve())


def pulse_of(settings: Settings, timeline: str) -> int:
    if journal_store.written_ns(settings, timeline, PULSE) is None:
        return 0
    return int(journal_store.read(settings, timeline, PULSE))


def since(settings: Settings, branches: list[Branch], known_ids: set[str]) -> History:
    """Follow these timelines, and the copies that have been made of them since."""
    history = History(is_complete=bool(branches))
    for branch in branches:
        _follow(history, settings, branch, known_ids)
    if not history.is_complete:
        # An incomplete journal still has some of the revocations.
        for timeline, names in journal_store.contents(settings).items():
            _collect(history, settings, timeline, names, known_ids)
    return history


def _follow(history: History, settings: Settings, branch: Branch, known_ids: set[str]) -> None:
    if branch.name in history.stores:
        return
    store = original_store(settings, branch)
    if store is None:
        history.is_complete = False
        return
    history.stores[branch.name] = store
    names = journal_store.contents(store)[branch.name]
    _collect(history, store, branch.name, names, known_ids)
    successor = journal_store.read(store, branch.name, REPLACED) if REPLACED in names else None
    for name in names:
        if name.startswith(COPY_PREFIX):
            copy = Branch.model_validate_json(journal_store.read(store, branch.name, name))
            # A copy that the original has outlived was a rehearsal, unless it took over.
            if copy.pulse >= branch.pulse or copy.name == successor:
                _follow(history, settings, copy, known_ids)


def original_store(settings: Settings, branch: Branch) -> Settings | None:
    """The very store that the timeline wrote to. A copy of it may lack the last entries."""
    if journal_store.written_ns(settings, branch.name, journal_store.START) == branch.started_ns:
        return settings
    if branch.store_folder:
        earlier = settings.model_copy(update={"store": branch.store_folder})
        with suppress(Unavailable):  # It may be another user's.
            if (
                journal_store.written_ns(earlier, branch.name, journal_store.START)
                == branch.started_ns
            ):
                return earlier
    return None


def _collect(
    history: History, store: Settings, timeline: str, names: list[str], known_ids: set[str]
) -> None:
    for name in names:
        if name.startswith(journal.ENTRY_PREFIX) and name not in known_ids:
            try:
                entry = Entry.model_validate_json(journal_store.read(store, timeline, name))
            except ValueError:
                history.is_complete = False
            else:
                history.missed[entry.id] = entry
