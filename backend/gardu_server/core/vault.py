"""Encrypts what the database must not give away: customers' secrets and providers' credentials."""

import hashlib
import json
import os
import secrets
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from gardu.files.private import write_private
from gardu.messages import Message
from gardu_server.core.errors import Unavailable
from gardu_server.core.settings import Settings

KEY_FILE = "encryption.key"
_FORMAT = b"\x01"
_NONCE_BYTES = 12


class Locked(Unavailable):
    def __init__(self) -> None:
        super().__init__(Message("core.encryption_key_missing", file=KEY_FILE))


def seal(settings: Settings, owner: str, values: Mapping[str, str]) -> bytes:
    """`owner` is authenticated too, so a value that is copied to another row does not open."""
    key, *_ = _keys(settings) or _new_key(settings)
    nonce = os.urandom(_NONCE_BYTES)
    return _FORMAT + nonce + key.encrypt(nonce, json.dumps(values).encode(), owner.encode())


def unseal(settings: Settings, owner: str, sealed: bytes) -> dict[str, str]:
    nonce, data = sealed[1 : 1 + _NONCE_BYTES], sealed[1 + _NONCE_BYTES :]
    for key in _keys(settings):
        with suppress(InvalidTag):
            return dict(json.loads(key.decrypt(nonce, data, owner.encode())))
    raise Locked


def add_own_key(settings: Settings) -> None:
    """To the key file, where it comes first and so encrypts from now on."""
    _write_key_file(settings, [secrets.token_hex(32), *_read_key_file(settings.data_dir)])


def drop_old_own_keys(settings: Settings) -> None:
    """The one before the newest stays, for a value that was being stored as the key changed."""
    _write_key_file(settings, _read_key_file(settings.data_dir)[:2])


def adopt_keys(settings: Settings, folder: Path) -> None:
    """Add the keys that a backup's folder has."""
    theirs = _read_key_file(folder)
    if theirs:
        _write_key_file(settings, [*dict.fromkeys(_read_key_file(settings.data_dir) + theirs)])


def _read_key_file(folder: Path) -> list[str]:
    with suppress(FileNotFoundError):
        return [line.strip() for line in (folder / KEY_FILE).read_text().splitlines() if line]
    return []


def _write_key_file(settings: Settings, texts: list[str]) -> None:
    write_private(settings.data_dir / KEY_FILE, "".join(f"{text}\n" for text in texts))


def _keys(settings: Settings) -> list[AESGCM]:
    """The first encrypts, and any may decrypt."""
    texts = (settings.encryption_key or "").split(",") + _read_key_file(settings.data_dir)
    return [AESGCM(hashlib.sha256(t.strip().encode()).digest()) for t in texts if t.strip()]


def _new_key(settings: Settings) -> list[AESGCM]:
    folder: Path = settings.data_dir
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    with tempfile.NamedTemporaryFile("w", dir=folder) as draft, suppress(FileExistsError):
        draft.write(secrets.token_hex(32) + "\n")
        draft.flush()
        os.fsync(draft.fileno())
        os.link(draft.name, folder / KEY_FILE)  # Of two processes, only one's key is ever used.
    return _keys(settings)
