"""The journal: changes that must outlive a backup, kept as small files in the store.

An entry is written to the database with its change, and to the store after the commit, before the
caller has an answer. If the process dies between the two, the next one saves it.
"""

from functools import partial

import structlog
from pydantic import BaseModel, ConfigDict
from sqlalchemy import select, update

from gardu_server.core.errors import Conflict, Unavailable
from gardu_server.core.ids import hash_secret, new_id
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.recovery.models import JournalEntry, Timeline
from gardu_server.core.settings import Settings
from gardu_server.storage import blobs, stores

log = structlog.get_logger()

FOLDER, START, ENTRY_PREFIX = "journal", "start", "entry"
IS_REPLAYING = "is_replaying"  # In `tx.info`: its changes are in the journal already.
# Their caller is told if the store did not take them.
REVOCATIONS = {
    *("key.revoked", "member.removed", "member.role_changed", "admin.removed", "org.erased"),
    *("user.password_set", "node.revoked", "node.removed", "secret.deleted", "webhook.deleted"),
}
# Their answers hold something that would be lost with an error, such as a new secret.
_OTHER_AUDITED = {
    *("secret.set", "webhook.set", "webhook.rotated", "user.totp_on", "user.totp_off"),
    *("org.suspended", "org.resumed"),
}


class Entry(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: str
    action: str
    subject: str
    role: str | None


def note(tx: Tx, action: str, subject: str = "", role: str | None = None) -> None:
    if tx.info.get(IS_REPLAYING):
        return
    entry = Entry(id=new_id(ENTRY_PREFIX), action=action, subject=subject, role=role)
    tx.add(JournalEntry(**dict(entry), is_saved=False))
    tx.after_commit.append(partial(_save_before_answering, tx.platform, entry))


def note_audited(tx: Tx, action: str, org_id: str | None, subject: str, after: object) -> None:
    if action not in REVOCATIONS | _OTHER_AUDITED:
        return
    if action.startswith("secret."):
        subject = f"{org_id}/{hash_secret(subject)}"  # Its name is the customer's word.
    note(tx, action, subject, str(after) if action == "member.role_changed" else None)


def _save_before_answering(platform: Platform, entry: Entry) -> None:
    try:
        _save(platform, [entry])
    except Unavailable:
        log.warning("the journal is behind; it catches up when the store is back", entry=entry.id)
        if entry.action in REVOCATIONS:
            # Not a 503, which a client would try again and then take for a success.
            raise Conflict(
                "This has taken effect, but the storage is away. Until it is back, a restore "
                "from a backup could undo the change. Tell the operator.",
                code="not_in_journal",
            ) from None


def catch_up(platform: Platform) -> None:
    with platform.read() as tx:
        unsaved = tx.scalars(select(JournalEntry).filter_by(is_saved=False)).all()
    if unsaved:
        _save(platform, [Entry.model_validate(row) for row in unsaved])


def _save(platform: Platform, entries: list[Entry]) -> None:
    with platform.read() as tx:
        timeline = tx.get(Timeline, 1)
    if timeline is None:
        return  # No server has run yet. The first one saves them.
    if written_ns(platform.settings, timeline.name, START) is None:
        raise Unavailable("The storage cannot be used just now. Try again shortly.")
    for entry in entries:
        write(platform.settings, timeline.name, entry.id, entry.model_dump_json())
        with platform.write() as tx:
            tx.change(update(JournalEntry).filter_by(id=entry.id).values(is_saved=True))


def write(settings: Settings, timeline: str, name: str, text: str) -> None:
    with blobs.drafting(settings, None) as upload:
        upload.write(text.encode())
        stores.named(settings, None).put(f"{FOLDER}/{timeline}/{name}", upload.draft)


def read(settings: Settings, timeline: str, name: str) -> str:
    return b"".join(stores.named(settings, None).read(f"{FOLDER}/{timeline}/{name}")).decode()


def written_ns(settings: Settings, timeline: str, name: str) -> int | None:
    """None if there is no such file."""
    return stores.named(settings, None).written_ns(f"{FOLDER}/{timeline}/{name}")


def contents(settings: Settings) -> dict[str, list[str]]:
    """The names of the files of each timeline in this store."""
    found: dict[str, list[str]] = {}
    for key in stores.named(settings, None).keys_under(FOLDER):
        timeline, _, name = key.removeprefix(f"{FOLDER}/").partition("/")
        found.setdefault(timeline, []).append(name)
    return found
