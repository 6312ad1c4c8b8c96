"""Who is calling, what their role allows, and the one place that scopes a query to a tenant."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, TypeVar

from sqlalchemy import Select, bindparam, select

from gardu.messages import Message
from gardu_server.core.errors import Forbidden, NotFound
from gardu_server.core.platform import Tx
from gardu_server.core.tables import Table
from gardu_server.identity.models import Org

ADMIN = "admin"
_ORG = select(Org.id).filter_by(id=bindparam("org_id"))
_LOCK_ORG = _ORG.with_for_update(key_share=True)
_PIN_ORG = _ORG.with_for_update(read=True, key_share=True)
_Owned = TypeVar("_Owned", bound=Table)


class Permission(StrEnum):
    """The catalogue's `permission_*` entries say what each allows."""

    SEE_ACCOUNT = auto()
    SEE_JOBS = auto()
    RUN_JOBS = auto()
    SEE_AUDIT_LOG = auto()
    BOOK = auto()
    PAY = auto()
    MANAGE = auto()


_GRANTS: dict[str, set[Permission]] = {
    "owner": set(Permission),
    "member": {Permission.SEE_ACCOUNT, Permission.SEE_JOBS, Permission.RUN_JOBS},
    "billing": {Permission.SEE_ACCOUNT, Permission.SEE_AUDIT_LOG, Permission.BOOK, Permission.PAY},
    "viewer": {Permission.SEE_ACCOUNT, Permission.SEE_JOBS},
}


@dataclass(frozen=True)
class Caller:
    actor: str  # The key's id, as the audit log names it.
    role: str
    org_id: str | None = None
    member_id: str | None = None

    @property
    def ids(self) -> dict[str, str | None]:
        """For the log."""
        return {"key_id": self.actor, "org_id": self.org_id}

    def may(self, permission: Permission) -> bool:
        return permission in _GRANTS.get(self.role, ())

    def require(self, permission: Permission) -> str:
        """Return the caller's organisation, if their role has the permission in it."""
        if self.org_id and self.may(permission):
            return self.org_id
        action = Message(f"identity.permission_{permission}")
        if self.org_id is None:
            raise Forbidden(Message("identity.admin_key_has_no_org", action=action))
        raise Forbidden(Message("identity.role_may_not", role=self.role, action=action))

    def require_admin(self) -> None:
        if self.role != ADMIN:
            raise Forbidden(Message("identity.admin_only"))


# Whoever can open the database directly, as `gardu up` and `gardu admin bootstrap` do.
SYSTEM = Caller("system", ADMIN)


def scoped(table: type[_Owned], org_id: str) -> Select[_Owned]:
    return select(table).filter_by(org_id=org_id)


def get_scoped(tx: Tx, table: type[_Owned], org_id: str, noun: Message, **key: Any) -> _Owned:
    """Another organisation's object is not found, exactly like one that does not exist."""
    found = tx.scalar(scoped(table, org_id).filter_by(**key))
    if found is None:
        raise NotFound(noun)
    return found


def lock_org(tx: Tx, org_id: str) -> str:
    """Take the lock that guards all of an organisation's jobs, money, quota and members.

    A transaction takes one such lock, before it reads what it will change. So limits are exact
    and nothing deadlocks. SQLite has no row locks and needs none: it has one writer at a time.
    """
    if org_id not in tx.locked_orgs and tx.rows(_LOCK_ORG, {"org_id": org_id}).first() is None:
        raise NotFound(Message("identity.noun_org"))
    tx.locked_orgs.add(org_id)
    return org_id


def pin_org(tx: Tx, org_id: str) -> None:
    """A shared lock, which only an erasure waits for. Enough to add a row that no limit counts."""
    pinned = tx.info.setdefault("pinned_orgs", set())
    if org_id not in pinned:
        tx.rows(_PIN_ORG, {"org_id": org_id}).first()
        pinned.add(org_id)


def lock_out_submits(tx: Tx, org_id: str) -> None:
    """Wait for `pin_org` too. Take it before `lock_org`, which a pinned submit may yet ask for."""
    tx.execute(select(Org.id).filter_by(id=org_id).with_for_update())


def get_locked(tx: Tx, table: type[_Owned], noun: Message, row_id: str) -> _Owned:
    """Any organisation's object, read under its lock. For the platform itself and its admins."""
    columns = table.__table__.c
    org_id = tx.scalar(select(columns.org_id).where(columns.id == row_id))
    if org_id is None:
        raise NotFound(noun)
    lock_org(tx, org_id)
    return tx.get_one(table, row_id)


def org_for_admin(tx: Tx, caller: Caller, org_id: str) -> str:
    caller.require_admin()
    if tx.get(Org, org_id) is None:
        raise NotFound(Message("identity.noun_org"))
    return org_id
