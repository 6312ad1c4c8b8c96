"""Argon2id. Hashing is slow on purpose, so it never happens inside a transaction."""

import threading
import unicodedata
from functools import cache

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError

from gardu.messages import Message
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx
from gardu_server.identity.models import Credential

SHORTEST, LONGEST = 12, 256
_HASHER = PasswordHasher()
_HASH_SLOTS = threading.Semaphore(2)  # Each hash takes 64 MiB.


def hashed(password: str, email: str | None) -> str:
    if not SHORTEST <= len(password) <= LONGEST:
        raise Invalid(
            "password", Message("identity.password_length", shortest=SHORTEST, longest=LONGEST)
        )
    if len(set(password)) < 5 or password.lower() == email:
        raise Invalid("password", Message("identity.password_too_easy"))
    with _HASH_SLOTS:
        return _HASHER.hash(_as_bytes(password))


def matches(stored: str | None, password: str) -> bool:
    """It takes as long with no hash, so that the time does not say who has an account."""
    try:
        with _HASH_SLOTS:
            return (
                _HASHER.verify(stored or _dummy_hash(), _as_bytes(password)) and stored is not None
            )
    except VerificationError:
        return False


def hash_of(tx: Tx, user_id: str) -> str | None:
    credential = tx.get(Credential, user_id)
    return credential.password_hash if credential else None


def uses_only_sso(tx: Tx, user_id: str) -> bool:
    credential = tx.get(Credential, user_id)
    return bool(credential and credential.oidc_identity and not credential.password_hash)


def credential_to_change(tx: Tx, user_id: str) -> Credential:
    tx.insert_if_absent(Credential, user_id=user_id, last_totp_step=0, recovery_hashes=[])
    return tx.get_one(Credential, user_id, with_for_update=True, populate_existing=True)


def _as_bytes(password: str) -> bytes:
    # Keyboards compose accented characters differently.
    return unicodedata.normalize("NFKC", password).encode()


@cache
def _dummy_hash() -> str:
    return _HASHER.hash("")
