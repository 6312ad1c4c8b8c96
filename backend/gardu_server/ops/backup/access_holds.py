"""Puts all access on hold after a restore whose journal is gone, and lifts that hold."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Select, select

from gardu.errors import InputError
from gardu_server.core import bus
from gardu_server.core.platform import Tx
from gardu_server.core.recovery import unconfirmed
from gardu_server.identity import audit
from gardu_server.identity.permissions import SYSTEM
from gardu_server.ops.schema import table


class Held(NamedTuple):
    id: str
    kind: str
    org_id: str | None
    name: str


def hold_all(tx: Tx) -> None:
    for kind, query in _active_access().items():
        for row in tx.execute(query).mappings().all():
            unconfirmed.hold(tx, row["id"], kind, row.get("org_id"))
    tx.wake(bus.GATEWAYS)


def listed(tx: Tx) -> list[Held]:
    """Without what has been revoked or removed meanwhile."""
    found = []
    for kind, query in _active_access().items():
        held = query.where(query.selected_columns.id.in_(unconfirmed.IDS))
        for row in tx.execute(held).mappings():
            found.append(Held(row["id"], kind, row.get("org_id"), row["name"]))
    return sorted(found, key=lambda one: (one.org_id or "", one.kind, one.id))


def confirm(tx: Tx, ids: Collection[str] | None) -> int:
    """Lift the hold from these ids, or from all. An organisation's id means all of it."""
    held = listed(tx)
    if ids is not None:
        if unknown := {*ids} - {one.id for one in held} - {one.org_id for one in held}:
            raise InputError(f"{min(unknown)} is not on hold; 'gardu admin confirm' lists what is")
        held = [one for one in held if one.id in ids or one.org_id in ids]
    for one in held:
        unconfirmed.lift(tx, one.id)
        audit.record(tx, SYSTEM.actor, "access.confirmed", one.org_id, one.id)
    tx.wake(bus.GATEWAYS)
    return len(held)


def _active_access() -> dict[str, Select[*tuple[object, ...]]]:
    keys, members = table("api_keys").c, table("members").c
    users, nodes = table("users").c, table("nodes").c
    return {
        "key": select(keys.id, keys.name, keys.org_id).filter_by(revoked_at=None, user_id=None),
        "member": select(members.id, members.name, members.org_id).where(
            members.removed_at.is_(None), members.user_id.is_not(None)
        ),
        "admin": select(users.id, users.name).where(users.is_admin),
        "node": select(nodes.id, nodes.name).where(nodes.credential_hash.is_not(None)),
    }
