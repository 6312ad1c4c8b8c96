"""The journal's files in the store: a folder for each timeline, and a small file for each entry."""

from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from gardu.messages import Message
from gardu_server.core.errors import Conflict, Unavailable
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.recovery import journal, timelines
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
