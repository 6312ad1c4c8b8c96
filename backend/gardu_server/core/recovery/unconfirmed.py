"""Access that is on hold after a restore, because the journal of revocations is incomplete."""

from sqlalchemy import delete, select
from sqlalchemy.orm import Mapped

from gardu.messages import Message
from gardu_server.core.errors import Unauthenticated
from gardu_server.core.platform import Tx
from gardu_server.core.tables import Key, Table


class _Unconfirmed(Table):
    """A key, member, admin or node that a restore brought back, and that may have been revoked."""

    __tablename__ = "unconfirmed"

    id: Mapped[Key]
    kind: Mapped[str]
    org_id: Mapped[str | None]


IDS = select(_Unconfirmed.id)


class OnHold(Unauthenticated):
    def __init__(self) -> None:
        super().__init__(Message("ops.on_hold"), code="on_hold")


def hold(tx: Tx, id_: str, kind: str, org_id: str | None) -> None:
    tx.insert_if_absent(_Unconfirmed, id=id_, kind=kind, org_id=org_id)


def is_held(tx: Tx, *ids: str | None) -> bool:
    return tx.scalar(IDS.where(_Unconfirmed.id.in_(ids)).limit(1)) is not None


def lift(tx: Tx, *ids: str | None) -> None:
    tx.change(delete(_Unconfirmed).where(_Unconfirmed.id.in_(ids)))


def refuse(tx: Tx, *ids: str | None) -> None:
    if is_held(tx, *ids):
        raise OnHold
