"""Turns away what a restore brought back, where the journal cannot vouch for it."""

from sqlalchemy import delete, select

from gardu_server.core.errors import Unauthenticated
from gardu_server.core.platform import Tx
from gardu_server.core.recovery.models import Unconfirmed

IDS = select(Unconfirmed.id)


class OnHold(Unauthenticated):
    def __init__(self) -> None:
        super().__init__(
            "This access is on hold, because the platform was restored from a backup. "
            "The operator can lift the hold with 'gardu admin confirm'.",
            code="on_hold",
        )


def is_held(tx: Tx, *ids: str | None) -> bool:
    return tx.scalar(IDS.where(Unconfirmed.id.in_(ids)).limit(1)) is not None


def lift(tx: Tx, *ids: str | None) -> None:
    tx.change(delete(Unconfirmed).where(Unconfirmed.id.in_(ids)))


def refuse(tx: Tx, *ids: str | None) -> None:
    if is_held(tx, *ids):
        raise OnHold
