"""The journal's files in the store, and what they say a restored or copied database has missed.

There is a folder for each timeline, and a small file for each entry.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import structlog
from pydantic import BaseModel

from gardu.messages import Message
from gardu_server.core.errors import Conflict, Unavailable
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.recovery import journal, timelines
from gardu_server.core.recovery.journal import Entry
from gardu_server.core.settings import Settings
from gardu_server.storage import blobs, stores

log = structlog.get_logger()

_FOLDER = "journal"
# A timeline's files, beside its entries.
START, PULSE, REPLACED, COPY_PREFIX = "start", "pulse", "replaced", "copy-"


class JournalingPlatform(Platform):
    """Saves a transaction's entries after its commit, and before its caller has an answer."""

    @contextmanager
    def write(self) -> Iterator[Tx]:
        with super().write() as tx:
            yield tx
        entries = journal.recorded_by(tx)
        try:
            _save(self, entries)
        except Unavailable:
            log.warning("the journal is behind; it catches up when the store is back")
            if any(entry.action in journal.REVOCATIONS for entry in entries):
                # Not a 503, which a client would try again and then take for a success.
                raise Conflict(Message("ops.not_in_journal"), code="not_in_journal") from None


def catch_up(platform: Platform) -> None:
    """Save the entries that a dead process or an unavailable store has left unsaved."""
    with platform.read() as tx:
        unsaved = journal.unsaved(tx)
    _save(platform, unsaved)


def _save(platform: Platform, entries: list[journal.Entry]) -> None:
    if not entries:
        return
    with platform.read() as tx:
        timeline = timelines.current(tx)
    if timeline is None:
        return  # No server has run yet. The first one saves them.
    if written_ns(platform.settings, timeline.name, START) is None:
        raise Unavailable(stores.UNAVAILABLE)
    for entry in entries:
        write(platform.settings, timeline.name, entry.id, entry.model_dump_json())
        with platform.write() as tx:
            journal.mark_saved(tx, entry)


def write(settings: Settings, timeline: str, name: str, text: str) -> None:
    with blobs.drafting(settings, None) as upload:
        upload.write(text.encode())
        stores.named(settings, None).put(f"{_FOLDER}/{timeline}/{name}", upload.draft)


def read(settings: Settings, timeline: str, name: str) -> str:
    return b"".join(stores.named(settings, None).read(f"{_FOLDER}/{timeline}/{name}")).decode()


def written_ns(settings: Settings, timeline: str, name: str) -> int | None:
    """None if there is no such file."""
    return stores.named(settings, None).written_ns(f"{_FOLDER}/{timeline}/{name}")


def contents(settings: Settings) -> dict[str, list[str]]:
    """The names of the files of each timeline in this store."""
    found: dict[str, list[str]] = {}
    for key in stores.named(settings, None).keys_under(_FOLDER):
        timeline, _, name = key.removeprefix(f"{_FOLDER}/").partition("/")
        found.setdefault(timeline, []).append(name)
    return found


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
    if written_ns(settings, timeline, PULSE) is None:
        return 0
    return int(read(settings, timeline, PULSE))


def history_since(settings: Settings, branches: list[Branch], known_ids: set[str]) -> History:
    """Follow these timelines, and the copies that have been made of them since."""
    history = History(is_complete=bool(branches))
    for branch in branches:
        _follow(history, settings, branch, known_ids)
    if not history.is_complete:
        # An incomplete journal still has some of the revocations.
        for timeline, names in contents(settings).items():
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
    names = contents(store)[branch.name]
    _collect(history, store, branch.name, names, known_ids)
    successor = read(store, branch.name, REPLACED) if REPLACED in names else None
    for name in names:
        if name.startswith(COPY_PREFIX):
            copy = Branch.model_validate_json(read(store, branch.name, name))
            # A copy that the original has outlived was a rehearsal, unless it took over.
            if copy.pulse >= branch.pulse or copy.name == successor:
                _follow(history, settings, copy, known_ids)


def original_store(settings: Settings, branch: Branch) -> Settings | None:
    """The very store that the timeline wrote to. A copy of it may lack the last entries."""

    def has_its_start(store: Settings) -> bool:
        return written_ns(store, branch.name, START) == branch.started_ns

    if has_its_start(settings):
        return settings
    if branch.store_folder:
        earlier = settings.model_copy(update={"store": branch.store_folder})
        with suppress(Unavailable):  # It may be another user's.
            return earlier if has_its_start(earlier) else None
    return None


def _collect(
    history: History, store: Settings, timeline: str, names: list[str], known_ids: set[str]
) -> None:
    for name in names:
        if name.startswith(journal.ENTRY_PREFIX) and name not in known_ids:
            try:
                entry = Entry.model_validate_json(read(store, timeline, name))
            except ValueError:
                history.is_complete = False
            else:
                history.missed[entry.id] = entry
