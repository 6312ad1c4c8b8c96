"""Emails that hold a link.

The link's row is the queue. Each try gives it a new token and its whole lifetime, so no token is
stored, a late email still works, and a link that is withdrawn is not sent.
"""

import threading
from datetime import timedelta
from email.message import EmailMessage

import structlog
from sqlalchemy import select, update

from gardu.models import Language
from gardu_server.core import smtp
from gardu_server.core.errors import Unavailable
from gardu_server.core.ids import hash_secret, new_id
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.recovery import timelines
from gardu_server.core.settings import Settings
from gardu_server.identity import accounts
from gardu_server.identity.login import links
from gardu_server.identity.login.links import Grant, Purpose
from gardu_server.identity.login.models import Link

log = structlog.get_logger()

MOST_TRIES = 600  # About two days.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 5, 300
_CLAIM = timedelta(minutes=3)  # Longer than a try, so that only a crashed one is taken over.
_BATCH = 20
_INVITATION = (
    "Undangan ke {place}\nAnda diundang bergabung dengan {place}. Tautan ini berlaku tujuh hari:",
    "An invitation to {place}\nYou are invited to join {place}. This link works for seven days:",
)
_LETTERS: dict[str, tuple[str, str]] = {
    Purpose.INVITATION: _INVITATION,
    Purpose.ADMIN_INVITATION: _INVITATION,
    Purpose.RESET: (
        "Atur ulang kata sandi\nPilih kata sandi baru. Tautan ini berlaku satu jam:",
        "Reset your password\nChoose a new password. This link works for an hour:",
    ),
    Purpose.SIGN_UP: (
        "Selesaikan pendaftaran\nBuat akun Anda di {place}. Tautan ini berlaku satu jam:",
        "Finish signing up\nMake your account at {place}. This link works for an hour:",
    ),
}
_UNASKED = "Jika Anda tidak menantikannya, abaikan saja.", "If you did not expect it, ignore it."


def public_url(settings: Settings) -> str:
    """Never the request's own host, which whoever sends it can choose."""
    if settings.public_url is None:
        raise Unavailable("Links cannot be made until the operator sets GARDU_PUBLIC_URL.")
    return settings.public_url


def address_of(settings: Settings, token: str) -> str:
    return f"{public_url(settings)}/link/{token}"


def queue(tx: Tx, grant: Grant, language: Language) -> None:
    """The first try follows the commit. `send_due` makes any others."""
    link, _ = links.add(tx, grant)
    link.language = language
    link.next_try_at = tx.now + timedelta(seconds=_FIRST_PAUSE_SECONDS)
    # In the background, so that the answer's time does not say who has an account.
    thread = threading.Thread(target=_send, args=(tx.platform, link.token_hash), name="letter")
    tx.after_commit.append(thread.start)


def send_due(platform: Platform) -> float | None:
    if not timelines.is_in_charge(platform):
        return None  # The original sends them, and a copy's links would not work there.
    with platform.read() as tx:
        query = select(Link.token_hash).where(Link.next_try_at <= tx.now)
        due = tx.scalars(query.order_by(Link.next_try_at).limit(_BATCH)).all()
    sent = [_send(platform, token_hash) for token_hash in due]
    return 0 if sum(sent) == _BATCH else None


def _send(platform: Platform, token_hash: str) -> bool:
    with suppress_and_log("letter"):
        with platform.write() as tx:
            # A try changes the hash, so of two processes only one finds the row.
            link = tx.get(Link, token_hash, with_for_update=True)
            if link is None:
                return False
            if link.member_id and accounts.is_removed(tx, link.member_id):
                tx.delete(link)
                return False
            token = links.renew(tx, link)
            link.tries, link.next_try_at = link.tries + 1, tx.now + _CLAIM
            message = _compose(tx, link, token)
        pause = _hand_over(platform.settings, link, message)
        with platform.write() as tx:
            tried = update(Link).filter_by(token_hash=hash_secret(token))
            tx.change(tried.values(next_try_at=None if pause is None else tx.now + pause))
        return pause is None
    return False


def _hand_over(settings: Settings, link: Link, message: EmailMessage) -> timedelta | None:
    """Returns the pause before the next try, if there is to be one."""
    try:
        smtp.send(settings, message)
    except OSError as error:
        is_last = link.tries >= MOST_TRIES
        log.warning(
            "an email was not sent", purpose=link.purpose, is_last_try=is_last, error=str(error)
        )
        seconds = min(_FIRST_PAUSE_SECONDS * 2 ** (link.tries - 1), _LONGEST_PAUSE_SECONDS)
        return None if is_last else timedelta(seconds=seconds)
    return None


def _compose(tx: Tx, link: Link, token: str) -> EmailMessage:
    language: Language = "en" if link.language == "en" else "id"
    place = accounts.org_name(tx, link.org_id) if link.org_id else tx.settings.seller_name
    subject, _, body = _LETTERS[link.purpose][language == "en"].partition("\n")
    address, unasked = address_of(tx.settings, token), _UNASKED[language == "en"]
    text = f"{body.format(place=place)}\n\n{address}\n\n{unasked}\n"
    readers = [str(link.email)]
    return smtp.new_message(tx, new_id("mail"), readers, subject.format(place=place), text)
