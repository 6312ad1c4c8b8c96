"""What a transfer signs in with. It comes from the organisation's secrets and nowhere else."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gardu.messages import Message
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx
from gardu_server.identity import secrets

_AWS_NAMES = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
# Anything else could not go into a header, and the error that said so would quote it.
_FITS_IN_HEADER = re.compile(r"[!-~]+")


@dataclass(frozen=True)
class S3Key:
    key_id: str = field(repr=False)
    secret_key: str = field(repr=False)
    session_token: str | None = field(default=None, repr=False)


def read(tx: Tx, org_id: str, names: Sequence[str]) -> dict[str, str]:
    if unknown := secrets.missing(tx, org_id, names):
        raise Invalid("secrets", Message("transfers.unknown_secret", name=unknown[0]))
    values = secrets.reveal(tx, org_id, secrets.sealed_copies(tx, org_id, names))
    return {name: value.strip() for name, value in values.items()}


def s3_key(values: Mapping[str, str]) -> S3Key | None:
    """None, with no secret, is for a public bucket."""
    if not values:
        return None
    parts: list[str] = []
    if values.keys() == set(_AWS_NAMES[: len(values)]):
        parts = [values[name] for name in _AWS_NAMES if name in values]
    elif len(values) == 1:
        parts = next(iter(values.values())).split(":", 2)
    if len(parts) < 2 or not all(map(_FITS_IN_HEADER.fullmatch, parts)):
        raise Invalid("secrets", Message("transfers.not_an_s3_key"))
    return S3Key(*parts)


def token(values: Mapping[str, str]) -> str | None:
    if len(values) > 1 or not all(map(_FITS_IN_HEADER.fullmatch, values.values())):
        raise Invalid("secrets", Message("transfers.not_a_token"))
    return next(iter(values.values()), None)
