"""Leases: one holder at a time, for a leader or for slow work outside a transaction."""

import secrets
from datetime import datetime, timedelta

from sqlalchemy import delete, or_, update
from sqlalchemy.orm import Mapped

from gardu_server.core.platform import Platform, Tx
from gardu_server.core.tables import Key, Table


class LeaseRow(Table):
    __tablename__ = "leases"

    name: Mapped[Key]
    token: Mapped[str]
    expires_at: Mapped[datetime]


def lock(tx: Tx, name: str) -> None:
    """A lock by name, held until the transaction ends."""
    tx.insert_if_absent(LeaseRow, name=name, token="", expires_at=tx.now)
    tx.get_one(LeaseRow, name, with_for_update=True)


class Lease:
    def __init__(self, name: str, seconds: float) -> None:
        self._name = name
        self._token = secrets.token_hex(16)
        self._term = timedelta(seconds=seconds)
        self._renew_at: datetime | None = None

    def take(self, tx: Tx) -> bool:
        """Take or renew the lease, unless someone else holds it."""
        mine = {"token": self._token, "expires_at": tx.now + self._term}
        available = or_(LeaseRow.token == self._token, LeaseRow.expires_at <= tx.now)
        renewal = update(LeaseRow).where(LeaseRow.name == self._name, available).values(mine)
        return tx.change(renewal) == 1 or tx.insert_if_absent(LeaseRow, name=self._name, **mine)

    def release(self, tx: Tx) -> bool:
        """Give it up. False means that another has taken it since: write nothing."""
        self._renew_at = None
        return tx.change(delete(LeaseRow).filter_by(name=self._name, token=self._token)) == 1

    def lead(self, platform: Platform) -> bool:
        """Whether this process leads now. It writes only when a third of the term has passed."""
        now = platform.clock()
        if self._renew_at is None or now >= self._renew_at:
            self._renew_at = None
            with platform.write() as tx:
                held = self.take(tx)
            self._renew_at = now + self._term / 3 if held else None
        return self._renew_at is not None
