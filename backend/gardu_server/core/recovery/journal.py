"""Records the changes that a restore must not undo, such as the revocation of a key.

An entry commits with its change. `ops.journal_store` then copies it to the store, where it
outlives the database.
"""

from pydantic import BaseModel, ConfigDict
from sqlalchemy import select, update
from sqlalchemy.orm import Mapped, mapped_column

from gardu_server.core.ids import hash_secret, new_id
from gardu_server.core.platform import Tx
from gardu_server.core.tables import Key, Table

ENTRY_PREFIX = "entry"
# Keys of `tx.info`. A replay's changes are in the journal already.
IS_REPLAYING, _RECORDED = "is_replaying", "journal_entries"
# If the store does not take one of these, the caller is told.
REVOCATIONS = {
    *("key.revoked", "member.removed", "member.role_changed", "admin.removed", "org.erased"),
    *("user.password_set", "node.revoked", "node.removed", "secret.deleted", "webhook.deleted"),
    "outbound.turned_off",
}
# The caller is not told of these: an error would lose the answer, which may hold a new secret.
_OTHER_AUDITED = {
    *("secret.set", "webhook.set", "webhook.rotated", "user.totp_on", "user.totp_off"),
    *("org.suspended", "org.resumed", "outbound.turned_on"),
    *("schedule.replaced", "schedule.paused", "schedule.resumed", "schedule.deleted"),
}


class _EntryRow(Table):
    """Only ids, and no personal data, since an erasure leaves the journal alone."""

    __tablename__ = "journal_entries"

    id: Mapped[Key]
    action: Mapped[str]
    subject: Mapped[str]
    role: Mapped[str | None]
    is_saved: Mapped[bool] = mapped_column(index=True)  # In the store.


class Entry(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: str
    action: str
    subject: str
    role: str | None


def record(tx: Tx, action: str, subject: str = "", role: str | None = None) -> None:
    if tx.info.get(IS_REPLAYING):
        return
    entry = Entry(id=new_id(ENTRY_PREFIX), action=action, subject=subject, role=role)
    tx.add(_EntryRow(**dict(entry), is_saved=False))
    tx.info.setdefault(_RECORDED, []).append(entry)


def record_audited(tx: Tx, action: str, org_id: str | None, subject: str, after: object) -> None:
    if action not in REVOCATIONS | _OTHER_AUDITED:
        return
    if action.startswith("secret."):
        subject = f"{org_id}/{hash_secret(subject)}"  # The name is the customer's own text.
    record(tx, action, subject, str(after) if action == "member.role_changed" else None)


def recorded_by(tx: Tx) -> list[Entry]:
    return list(tx.info.get(_RECORDED, ()))


def known_ids(tx: Tx) -> set[str]:
    return set(tx.scalars(select(_EntryRow.id)))


def unsaved(tx: Tx) -> list[Entry]:
    rows = tx.scalars(select(_EntryRow).filter_by(is_saved=False))
    return [Entry.model_validate(row) for row in rows]


def mark_saved(tx: Tx, entry: Entry) -> None:
    tx.change(update(_EntryRow).filter_by(id=entry.id).values(is_saved=True))


def add_from_store(tx: Tx, entry: Entry) -> bool:
    """False if the database has it already."""
    return tx.insert_if_absent(_EntryRow, **dict(entry), is_saved=True)
