"""Carries a form's answer, such as a new key, across a redirect to the one page that shows it.

It is encrypted under the browser's own secret, which is never stored.
"""

import base64
import hashlib
import json
from datetime import timedelta
from typing import Any

from cryptography.fernet import Fernet
from pydantic_core import to_json
from sqlalchemy import delete, update

from gardu_server.core.ids import hash_secret
from gardu_server.core.platform import Platform, Tx
from gardu_server.identity.models import Flash

# As long as the API replays an answer, so that a form which is sent again shows nothing.
_ROW_LIFETIME = timedelta(hours=24)
_LIFETIME = timedelta(minutes=10)


def keep(tx: Tx, secret: str, name: str, answer: object) -> None:
    """Only the first answer under a name is kept."""
    tx.change(delete(Flash).where(Flash.created_at < tx.now - _ROW_LIFETIME))
    encrypted = _cipher(secret).encrypt(to_json(answer))
    tx.insert_if_absent(Flash, id_hash=_id_hash(secret, name), answer=encrypted, created_at=tx.now)


def take(platform: Platform, secret: str, name: str) -> Any:
    with platform.read() as tx:
        flash = tx.get(Flash, _id_hash(secret, name))
        if flash is None or flash.answer is None or tx.now > flash.created_at + _LIFETIME:
            return None
    with platform.write() as tx:
        unshown = update(Flash).filter_by(id_hash=flash.id_hash).where(Flash.answer.is_not(None))
        is_first = tx.change(unshown.values(answer=None))
    return json.loads(_cipher(secret).decrypt(flash.answer)) if is_first else None


def _id_hash(secret: str, name: str) -> str:
    return hash_secret(f"flash id {secret} {name}")


def _cipher(secret: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(f"flash key {secret}".encode()).digest()))
