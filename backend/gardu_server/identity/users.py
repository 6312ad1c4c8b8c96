"""People, the places that they belong to, and their browsers' sessions.

A session is an API key that expires, so every rule about keys and roles holds for it. An admin's
has a second key, with no organisation, whose secret follows from the first.
"""

from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import ColumnElement, select, update

from gardu_server.core import bus
from gardu_server.core.errors import Conflict, Forbidden, NotFound
from gardu_server.core.ids import hash_secret, new_id, new_secret
from gardu_server.core.platform import Tx
from gardu_server.core.recovery import journal, unconfirmed
from gardu_server.identity.audit import service as audit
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
    if (found := with_email(tx, email)) is None:
        user = {"id": new_id("usr"), "email": email, "name": name, "created_at": tx.now}
        tx.insert_if_absent(User, **user, is_admin=False)
    return found or _person(tx.scalars(select(User).filter_by(email=email)).one())


def rename(tx: Tx, user_id: str, name: str) -> None:
    tx.change(update(Member).filter_by(user_id=user_id, removed_at=None).values(name=name))
    tx.get_one(User, user_id).name = name


def memberships(tx: Tx, user_id: str) -> list[Membership]:
    query = select(Member.id, Org.id, Org.name, Member.role).join_from(Member, Org)
    query = query.where(Member.user_id == user_id, Member.removed_at.is_(None))
    return list(map(Membership._make, tx.execute(query.order_by(Member.id))))


def has_place(tx: Tx, user_id: str) -> bool:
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
    if (user := tx.get(User, user_id, with_for_update=True)) is None:
        raise NotFound("person")
    if user.is_admin != is_admin:
        user.is_admin = is_admin
        audit.record(tx, actor, "admin.added" if is_admin else "admin.removed", None, user.id)
        _revoke(tx, ApiKey.user_id == user_id, ApiKey.org_id.is_(None))


def remove_admin(tx: Tx, caller: Caller, user_id: str) -> None:
    caller.require_admin()
    if tx.scalar(select(ApiKey.user_id).filter_by(id=caller.actor)) == user_id:
        raise Conflict("You cannot remove yourself. Ask another admin.")
    set_admin(tx, caller.actor, user_id, is_admin=False)


def open_session(tx: Tx, user_id: str, org_id: str | None = None, since: str | None = None) -> str:
    """Returns its secret. One that follows another, `since`, ends when that would have."""
    places = memberships(tx, user_id)
    place = next((p for p in places if p.org_id == org_id), places[0] if places else None)
    if place:  # So that a removal either comes first, or finds this session.
        lock_org(tx, place.org_id)
        place = place if place in memberships(tx, user_id) else None
    user = tx.get_one(User, user_id, with_for_update=True, populate_existing=True)
    if place is None and not user.is_admin:
        if tx.settings.sign_up:
            raise Forbidden("You belong to no organisation. Sign up to make your own.")
        raise Forbidden("You belong to no organisation. Ask an owner to invite you.")
    unconfirmed.refuse(tx, user_id, place.member_id if place else None)
    expires_at = tx.now + timedelta(seconds=tx.settings.session_seconds)
    if since:
        expires_at = min([expires_at, *(key.expires_at or tx.now for key in _live(tx, since))])
        close_session(tx, since)
    secret = new_secret("session")
    owners: dict[str, Membership | None] = {secret: place} if place else {}
    for own, member in (owners | ({admin_secret(secret): None} if user.is_admin else {})).items():
        tx.add(
            ApiKey(
                id=new_id("ses"),
                org_id=member.org_id if member else None,
                member_id=member.member_id if member else None,
                user_id=user_id,
                name=user.email or user.name,
                prefix="session",
                secret_hash=hash_secret(own),
                created_at=tx.now,
                expires_at=expires_at,
            )
        )
    return secret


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
    """Of the keys, sessions and people in the audit log. A customer is told no admin's."""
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
        journal.note(tx, "session.ended")
    tx.wake(bus.GATEWAYS)
