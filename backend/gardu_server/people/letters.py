"""Emails that hold a link. They are sent at once and never stored, since the link is a secret."""

import threading

import structlog

from gardu.models import Language
from gardu_server.core.errors import Unavailable
from gardu_server.core.ids import new_id
from gardu_server.core.platform import Platform
from gardu_server.core.settings import Settings
from gardu_server.invoicing import words
from gardu_server.notifications import mail
from gardu_server.people.links import Purpose

log = structlog.get_logger()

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


def send(
    platform: Platform, purpose: str, token: str, email: str, place: str, language: Language
) -> None:
    """In the background, so that the answer's time does not say who has an account."""
    subject, _, body = words.pick(language, *_LETTERS[purpose]).partition("\n")
    link, unasked = address_of(platform.settings, token), words.pick(language, *_UNASKED)
    with platform.read() as tx:
        text = f"{body.format(place=place)}\n\n{link}\n\n{unasked}\n"
        message = mail.new_message(tx, new_id("mail"), [email], subject.format(place=place), text)

    def hand_over() -> None:
        try:
            mail.hand_over(platform.settings, message)
        except OSError as error:
            log.warning("an email was not sent", purpose=purpose, error=str(error))

    threading.Thread(target=hand_over, name="letter").start()
