"""Links that work once and expire, and the emails that carry them.

The link's row is the queue. Each try gives it a new token and its whole lifetime, so no token is
stored, a late email still works, and a link that is withdrawn is not sent.
"""

import threading
from collections.abc import Sequence
from datetime import datetime, timedelta
from email.message import EmailMessage
from enum import StrEnum, auto
from functools import partial
from typing import NamedTuple

import structlog
from sqlalchemy import delete, select, update

from gardu.messages import Message
from gardu.models import Language
from gardu_server.core import smtp
from gardu_server.core.errors import Conflict, Unavailable
from gardu_server.core.ids import hash_secret, new_id, new_secret
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.recovery import journal, timelines
from gardu_server.core.settings import Settings
from gardu_server.identity import accounts
from gardu_server.identity.models import Link

log = structlog.get_logger()

LOOP = "sign-in mail"
FIRST_TRY_THREAD = "sign-in mail, first try"
MAX_TRIES = 600  # About two days.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 5, 300
_CLAIM = timedelta(minutes=3)  # Longer than a try, so that only a crashed one is taken over.
_BATCH = 20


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


def public_url(settings: Settings) -> str:
    """Never the request's own host, which whoever sends it can choose."""
    if settings.public_url is None:
        raise Unavailable(Message("identity.no_public_url"))
    return settings.public_url


def url_of(settings: Settings, token: str) -> str:
    return f"{public_url(settings)}/link/{token}"


def queue_email(tx: Tx, grant: Grant, language: Language) -> None:
    """The first try follows the commit. `send_due` makes any others."""
    next_try_at = tx.now + timedelta(seconds=_FIRST_PAUSE_SECONDS)
    token = issue(tx, grant, language=language, next_try_at=next_try_at)
    # In the background, so that the answer's time does not say who has an account.
    first_try = partial(_send, tx.platform, hash_secret(token))
    tx.after_commit.append(threading.Thread(target=first_try, name=FIRST_TRY_THREAD).start)


def send_due(platform: Platform) -> float | None:
    if not timelines.is_in_charge(platform):
        return None  # A restored copy leaves them to the original, where its links would not work.
    with platform.read() as tx:
        query = select(Link.token_hash).where(Link.next_try_at <= tx.now)
        due = tx.scalars(query.order_by(Link.next_try_at).limit(_BATCH)).all()
    sent = [_send(platform, token_hash) for token_hash in due]
    return 0 if sum(sent) == _BATCH else None


def _grant(link: Link) -> Grant:
    return Grant(*(getattr(link, name) for name in Grant._fields))


def _send(platform: Platform, token_hash: str) -> bool:
    with suppress_and_log(LOOP):
        with platform.write() as tx:
            # A try changes the hash, so of two processes only one finds the row.
            link = tx.get(Link, token_hash, with_for_update=True)
            if link is None:
                return False
            if link.member_id and accounts.is_removed(tx, link.member_id):
                tx.delete(link)
                return False
            token = renew(tx, link)
            link.tries, link.next_try_at = link.tries + 1, tx.now + _CLAIM
            message = _compose(tx, link, token)
        pause = _try_sending(platform.settings, link, message)
        with platform.write() as tx:
            tried = update(Link).filter_by(token_hash=hash_secret(token))
            tx.change(tried.values(next_try_at=None if pause is None else tx.now + pause))
        return pause is None
    return False


def _try_sending(settings: Settings, link: Link, message: EmailMessage) -> timedelta | None:
    """Returns the pause before the next try, if there is to be one."""
    try:
        smtp.send(settings, message)
    except OSError as error:
        is_last = link.tries >= MAX_TRIES
        log.warning(
            "an email was not sent", purpose=link.purpose, is_last_try=is_last, error=str(error)
        )
        seconds = min(_FIRST_PAUSE_SECONDS * 2 ** (link.tries - 1), _LONGEST_PAUSE_SECONDS)
        return None if is_last else timedelta(seconds=seconds)
    return None


def _compose(tx: Tx, link: Link, token: str) -> EmailMessage:
    language: Language = "en" if link.language == "en" else "id"
    kind = Purpose.INVITATION if link.purpose in INVITATIONS else link.purpose
    name = accounts.org_name(tx, link.org_id) if link.org_id else tx.settings.seller_name
    subject = Message(f"identity.subject_{kind}", name=name).render(language)
    request = Message(f"identity.email_{kind}", name=name)
    body = Message("identity.link_email", request=request, url=url_of(tx.settings, token))
    return smtp.new_message(tx, new_id("mail"), [str(link.email)], subject, body.render(language))
