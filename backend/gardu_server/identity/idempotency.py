"""`Idempotency-Key`: a request and its answer are stored in the transaction that does the work."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Annotated, TypeVar

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from fastapi import Header, Request, Response
from pydantic import BaseModel
from sqlalchemy import LargeBinary, bindparam, delete, update
from sqlalchemy.orm import Mapped, mapped_column

from gardu.messages import Message
from gardu_server.core.errors import Conflict, Invalid
from gardu_server.core.platform import Tx
from gardu_server.core.tables import Key, Table
from gardu_server.http import bearer
from gardu_server.identity.permissions import Caller, Permission

KEY_LIFETIME = timedelta(hours=24)
MAX_KEY_LENGTH = 255
_SECRET_FIELDS = {"api_key", "token", "secret"}
_NONCE_BYTES = 12
_Answer = TypeVar("_Answer", bound=BaseModel)

_ABOUT = "A repeat within 24 hours gets the first success's answer."
KeyHeader = Annotated[
    str | None,
    Header(alias="Idempotency-Key", min_length=1, max_length=MAX_KEY_LENGTH, description=_ABOUT),
]


class StoredAnswer(Table):
    __tablename__ = "idempotency_keys"

    owner: Mapped[Key]  # An organisation's id, or "admin".
    key: Mapped[Key]
    request_hash: Mapped[str]
    answer: Mapped[bytes] = mapped_column(LargeBinary)
    created_at: Mapped[datetime] = mapped_column(index=True)


_SAVE = update(StoredAnswer).filter_by(owner=bindparam("of_owner"), key=bindparam("of_key"))


@dataclass(frozen=True)
class IdempotentRequest:
    request: Request
    response: Response
    caller: Caller
    key: str | None

    def run(
        self,
        answer: type[_Answer],
        body: BaseModel,
        work: Callable[[Tx], object],
        needs: Permission = Permission.MANAGE,
    ) -> _Answer:
        """Do the work once for this key. A failure rolls the key back, so only success replays.

        A replay never reaches the service that checks the role, so a customer's route says here
        what it `needs`, if that is less than an owner.
        """
        owner = self.caller.require(needs) if self.caller.org_id else "admin"
        with self.request.app.state.platform.write() as tx:
            if self.key is None:
                return answer.model_validate(work(tx))
            request_hash = _hash_of(self.request.scope["path"], body)
            # The IETF draft quotes the key; most clients do not.
            row_key = {"owner": owner, "key": self.key.strip('"')}
            claim = {"request_hash": request_hash, "answer": b"", "created_at": tx.now}
            # A duplicate in flight blocks this insert until it has committed or failed.
            if not tx.insert_if_absent(StoredAnswer, **row_key, **claim):
                return self._replay(answer, tx.get_one(StoredAnswer, row_key), request_hash)
            result = answer.model_validate(work(tx))
            stored = result.model_dump_json().encode()
            if _SECRET_FIELDS & set(answer.model_fields):
                nonce = os.urandom(_NONCE_BYTES)
                stored = nonce + self._cipher().encrypt(nonce, stored, None)
            tx.change(_SAVE, {"of_owner": owner, "of_key": row_key["key"], "answer": stored})
            return result

    def _replay(self, answer: type[_Answer], stored: StoredAnswer, request_hash: str) -> _Answer:
        if stored.request_hash != request_hash:
            problem = Message("http.idempotency_key_reused")
            raise Invalid("Idempotency-Key", problem, code="idempotency_key_reused")
        data = stored.answer
        if _SECRET_FIELDS & set(answer.model_fields):
            try:
                data = self._cipher().decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], None)
            except InvalidTag:
                raise Conflict(Message("http.replay_needs_same_key")) from None
        self.response.headers["Idempotent-Replayed"] = "true"
        return answer.model_validate_json(data)

    def _cipher(self) -> AESGCM:
        # Keyed by the caller's API key, which is never stored: the database cannot open it.
        api_key = bearer.token_of(self.request.scope)
        return AESGCM(HKDF(SHA256(), 32, None, b"gardu idempotency").derive(api_key.encode()))


def _hash_of(route: str, body: BaseModel) -> str:
    request = [route, body.model_dump(mode="json", exclude_defaults=True)]
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()


def delete_expired(tx: Tx) -> None:
    tx.change(delete(StoredAnswer).where(StoredAnswer.created_at < tx.now - KEY_LIFETIME))
