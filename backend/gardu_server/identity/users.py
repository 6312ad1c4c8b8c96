"""Dashboard users, their memberships, and their browsers' sessions.

A session is an API key that expires, so every rule about keys and roles holds for it. An admin's
has a second key, with no organisation, whose secret follows from the first.
"""

from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import ColumnElement, select, update

from gardu.messages import Message
from gardu_server.core import bus
from gardu_server.core.errors import Conflict, Forbidden, NotFound
from gardu_server.core.ids import hash_secret, new_id, new_secret
from gardu_server.core.platform import Tx
from gardu_server.core.recovery import journal, unconfirmed
from gardu_server.identity import audit
from gardu_server.identity.models import ApiKey, Member, Org, User
from gardu_server.identity.permissions import ADMIN, Caller, lock_org


class Person(NamedTuple):
    id: str
    name: str
    email: str | None
    is_admin: bool


class Membership(NamedTuple):
    member_id: str
    org_id: str
    org_name: str
    role: str


class Session(NamedTuple):
    person: Person
    member: Caller | None
    admin: Caller | None


def get(tx: Tx, user_id: str) -> Person:
    return _person(tx.get_one(User, user_id))


def with_email(tx: Tx, email: str | None) -> Person | None:
    """None finds the one person who has no address: whoever runs `gardu up`."""
    user = tx.scalar(select(User).filter_by(email=email))
    return _person(user) if user else None


def find_or_add(tx: Tx, email: str | None, name: str) -> Person:
    query = select(User).filter_by(email=email)
    if tx.scalar(query) is None:
        user = {"id": new_id("usr"), "email": email, "name": name, "created_at": tx.now}
        tx.insert_if_absent(User, **user, is_admin=False)
    return _person(tx.scalars(query).one())


def rename(tx: Tx, user_id: str, name: str) -> None:
    tx.change(update(Member).filter_by(user_id=user_id, removed_at=None).values(name=name))
    tx.get_one(User, user_id).name = name


def memberships(tx: Tx, user_id: str) -> list[Membership]:
    query = select(Member.id, Org.id, Org.name, Member.role).join_from(Member, Org)
    query = query.where(Member.user_id == user_id, Member.removed_at.is_(None))
    return list(map(Membership._make, tx.execute(query.order_by(Member.id))))


def has_access(tx: Tx, user_id: str) -> bool:
    return bool(memberships(tx, user_id)) or get(tx, user_id).is_admin


def join(tx: Tx, person: Person, member_id: str) -> str | None:
    """Become this member. Returns its organisation, or None if it has been removed."""
    lock_org(tx, tx.scalars(select(Member.org_id).filter_by(id=member_id)).one())
    member = tx.get_one(Member, member_id)
    if member.removed_at or member.user_id not in (None, person.id):
        return None
    if member.user_id is None:
        member.user_id, member.name = person.id, person.name
        audit.record(tx, person.id, "member.joined", member.org_id, member.id)
    return member.org_id


def admins(tx: Tx, caller: Caller) -> list[Person]:
    caller.require_admin()
    return list(map(_person, tx.scalars(select(User).filter_by(is_admin=True).order_by(User.id))))


def set_admin(tx: Tx, actor: str, user_id: str, *, is_admin: bool) -> None:
    user = tx.get(User, user_id, with_for_update=True)
    if user is None:
        raise NotFound(Message("identity.noun_user"))
    if user.is_admin != is_admin:
        user.is_admin = is_admin
        audit.record(tx, actor, "admin.added" if is_admin else "admin.removed", None, user.id)
        _revoke(tx, ApiKey.user_id == user_id, ApiKey.org_id.is_(None))


def remove_admin(tx: Tx, caller: Caller, user_id: str) -> None:
    caller.require_admin()
    if tx.scalar(select(ApiKey.user_id).filter_by(id=caller.actor)) == user_id:
        raise Conflict(Message("identity.cannot_remove_self"))
    set_admin(tx, caller.actor, user_id, is_admin=False)


def open_session(tx: Tx, user_id: str, org_id: str | None = None, since: str | None = None) -> str:
    """Returns its secret. If it replaces the session `since`, it ends when that would have."""
    membership = _lock_membership(tx, user_id, org_id)
    user = tx.get_one(User, user_id, with_for_update=True, populate_existing=True)
    if membership is None and not user.is_admin:
        if tx.settings.sign_up:
            raise Forbidden(Message("identity.no_org_sign_up"))
        raise Forbidden(Message("identity.no_org_ask_owner"))
    unconfirmed.refuse(tx, user_id, membership.member_id if membership else None)
    expires_at = tx.now + timedelta(seconds=tx.settings.session_seconds)
    if since:
        for key in _live(tx, since):
            expires_at = min(expires_at, key.expires_at or tx.now)
        close_session(tx, since)

    def add_key(secret: str, **owner: str) -> None:
        key = ApiKey(id=new_id("ses"), user_id=user_id, name=user.email or user.name, **owner)
        key.prefix, key.secret_hash = "session", hash_secret(secret)
        key.created_at, key.expires_at = tx.now, expires_at
        tx.add(key)

    secret = new_secret("session")
    if membership:
        add_key(secret, org_id=membership.org_id, member_id=membership.member_id)
    if user.is_admin:
        add_key(admin_secret(secret))
    return secret


def _lock_membership(tx: Tx, user_id: str, org_id: str | None) -> Membership | None:
    """The one in this organisation, or else their first."""
    found = memberships(tx, user_id)
    if not found:
        return None
    chosen = next((each for each in found if each.org_id == org_id), found[0])
    lock_org(tx, chosen.org_id)  # So that a removal either comes first, or finds the session.
    return chosen if chosen in memberships(tx, user_id) else None


def admin_secret(secret: str) -> str:
    return f"{secret}_admin"


def session_of(tx: Tx, secret: str) -> Session | None:
    member = admin = user_id = None
    for key in _live(tx, secret):
        user_id = key.user_id
        if key.org_id:
            role = tx.get_one(Member, key.member_id).role
            member = Caller(key.id, role, key.org_id, key.member_id)
        else:
            admin = Caller(key.id, ADMIN)
    return Session(get(tx, user_id), member, admin) if user_id else None


def close_session(tx: Tx, secret: str) -> None:
    _revoke(tx, ApiKey.secret_hash.in_(_hashes(secret)))


def close_sessions(tx: Tx, user_id: str, *, keep: str = "") -> None:
    _revoke(tx, ApiKey.user_id == user_id, ApiKey.secret_hash.not_in(_hashes(keep)))


def actor_names(tx: Tx, actors: Collection[str], org_id: str | None) -> dict[str, str]:
    """Of the keys, sessions and users in the audit log. A customer sees no admin key's name."""
    keys = select(ApiKey.id, ApiKey.name).where(ApiKey.id.in_(actors))
    keys = keys.filter_by(org_id=org_id) if org_id else keys
    return dict(tx.execute(keys.union(select(User.id, User.name).where(User.id.in_(actors)))).all())


def _person(user: User) -> Person:
    return Person(user.id, user.name, user.email, user.is_admin)


def _hashes(secret: str) -> list[str]:
    return [hash_secret(secret), hash_secret(admin_secret(secret))]


def _live(tx: Tx, secret: str) -> Sequence[ApiKey]:
    query = select(ApiKey).where(ApiKey.secret_hash.in_(_hashes(secret)))
    return tx.scalars(query.where(ApiKey.revoked_at.is_(None), ApiKey.expires_at > tx.now)).all()


def _revoke(tx: Tx, *which: ColumnElement[bool]) -> None:
    live = ApiKey.revoked_at.is_(None), ApiKey.user_id.is_not(None)
    if tx.change(update(ApiKey).where(*which, *live).values(revoked_at=tx.now)):
        journal.record(tx, "session.ended")
    tx.wake(bus.GATEWAYS)
