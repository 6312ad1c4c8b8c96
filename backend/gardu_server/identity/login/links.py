"""Links that work once and expire."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from enum import StrEnum, auto
from typing import NamedTuple

from sqlalchemy import delete, select

from gardu.messages import Message
from gardu_server.core.errors import Conflict
from gardu_server.core.ids import hash_secret, new_secret
from gardu_server.core.platform import Tx
from gardu_server.core.recovery import journal
from gardu_server.identity.models import Link


class Purpose(StrEnum):
    INVITATION = auto()
    ADMIN_INVITATION = auto()
    RESET = auto()
    SIGN_UP = auto()
    SIGN_IN = auto()  # Printed for whoever can open the database.
    SECOND_FACTOR = auto()


INVITATIONS = Purpose.INVITATION, Purpose.ADMIN_INVITATION
LIFETIMES = {
    **dict.fromkeys(Purpose, timedelta(hours=1)),
    **dict.fromkeys(INVITATIONS, timedelta(days=7)),
    Purpose.SECOND_FACTOR: timedelta(minutes=10),
}


class Expired(Conflict):
    def __init__(self) -> None:
        super().__init__(Message("identity.link_expired"))


class Grant(NamedTuple):
    """What a link lets its holder do."""

    purpose: str
    email: str | None = None
    user_id: str | None = None
    member_id: str | None = None
    org_id: str | None = None


def issue(
    tx: Tx, grant: Grant, *, language: str | None = None, next_try_at: datetime | None = None
) -> str:
    """Returns the token. The link replaces any earlier one for the same grant."""
    withdraw(tx, **grant._asdict())
    link = Link(**grant._asdict(), language=language, next_try_at=next_try_at)
    token = renew(tx, link)
    tx.add(link)
    return token


def renew(tx: Tx, link: Link) -> str:
    """Returns a token that replaces the last, and starts the lifetime again."""
    token = new_secret("link")
    link.token_hash, link.expires_at = hash_secret(token), tx.now + LIFETIMES[Purpose(link.purpose)]
    return token


def find(tx: Tx, token: str) -> Grant:
    link = tx.get(Link, hash_secret(token))
    if link is None or link.expires_at <= tx.now:
        raise Expired
    return _grant(link)


def redeem(tx: Tx, token: str) -> Grant:
    grant = find(tx, token)
    if not withdraw(tx, token_hash=hash_secret(token)):
        raise Expired
    return grant


def list_pending(tx: Tx, purpose: Purpose) -> Sequence[Link]:
    query = select(Link).where(Link.purpose == purpose, Link.expires_at > tx.now)
    return tx.scalars(query.order_by(Link.email)).all()


def redeem_invitations(tx: Tx, email: str, only_token: str | None) -> list[Grant]:
    query = select(Link).where(Link.email == email, Link.purpose.in_(INVITATIONS))
    if only_token is not None:
        query = query.filter_by(token_hash=hash_secret(only_token))
    found = tx.scalars(query.where(Link.expires_at > tx.now).order_by(Link.org_id)).all()
    return [_grant(link) for link in found if withdraw(tx, token_hash=link.token_hash)]


def withdraw(tx: Tx, **which: str | None) -> bool:
    count = tx.change(delete(Link).filter_by(**which))
    if count:
        journal.record(tx, "link.ended")
    return bool(count)


def delete_expired(tx: Tx) -> None:
    tx.change(delete(Link).where(Link.expires_at < tx.now, Link.next_try_at.is_(None)))


def _grant(link: Link) -> Grant:
    return Grant(*(getattr(link, name) for name in Grant._fields))
