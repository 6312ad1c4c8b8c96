"""Reads the ledger: entries, and their sums over a stretch of time."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import Row, func, select, tuple_

from gardu.models import WalletEntry
from gardu_server.billing.chart import WALLET_KINDS, Kind, wallet_sign
from gardu_server.billing.models import Entry, Wallet
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.core.translation import translate
from gardu_server.identity.permissions import Caller, Permission, scoped

Line = Row[*tuple[Any, ...]]  # An entry's columns.


class Sum(NamedTuple):
    amount_idr: int = 0
    promo_idr: int = 0


def view(entry: Entry) -> WalletEntry:
    """With amounts that are positive into the wallet."""
    sign = wallet_sign(entry.kind)
    signed = {"amount_idr": sign * entry.amount_idr, "promo_idr": sign * entry.promo_idr}
    return WalletEntry.model_validate(vars(entry) | signed | {"note": translate(entry.note)})


def list_entries(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[WalletEntry]:
    return _page(tx, caller.require(Permission.SEE_ACCOUNT), WALLET_KINDS, paging)


def list_credits(tx: Tx, caller: Caller, org_id: str, paging: PageRequest) -> Rows[WalletEntry]:
    """What admins have given and taken back."""
    caller.require_admin()
    return _page(tx, org_id, (Kind.CREDIT, Kind.REVERSAL), paging)


def _page(tx: Tx, org_id: str, kinds: Sequence[str], paging: PageRequest) -> Rows[WalletEntry]:
    query = scoped(Entry, org_id).where(Entry.kind.in_(kinds))
    rows = paginate(tx, query, Entry.number, paging, newest_first=True)
    return Rows([view(entry) for entry in rows.items], rows.next_cursor)


def sums(
    tx: Tx, org_id: str | None, start: datetime | None, end: datetime | None
) -> dict[str, Sum]:
    """By kind, of the entries that count in [start, end). With no organisation, of all."""
    query = select(Entry.kind, func.sum(Entry.amount_idr), func.sum(Entry.promo_idr))
    query = query.where(Entry.org_id == org_id) if org_id else query
    query = query.where(Entry.counts_at >= start) if start else query
    query = query.where(Entry.counts_at < end) if end else query
    rows = tx.execute(query.group_by(Entry.kind))
    return {kind: Sum(int(amount_idr), int(promo_idr)) for kind, amount_idr, promo_idr in rows}


def wallet_change(by_kind: Mapping[str, Sum], kinds: Sequence[str] = WALLET_KINDS) -> Sum:
    """What the sums of those kinds add to the balance, and to the promotional credit in it."""
    signed = [(wallet_sign(kind), by_kind[kind]) for kind in kinds if kind in by_kind]
    amount_idr = sum(sign * total.amount_idr for sign, total in signed)
    return Sum(amount_idr, sum(sign * total.promo_idr for sign, total in signed))


def lines(
    tx: Tx,
    org_id: str,
    start: datetime,
    end: datetime,
    kinds: Sequence[str],
    after: Line | None,
    limit: int,
) -> Sequence[Line]:
    """One page, in the order in which they count."""
    order = Entry.counts_at, Entry.number
    query = select(Entry.__table__).where(Entry.org_id == org_id, Entry.kind.in_(kinds))
    start = after.counts_at if after else start
    query = query.where(Entry.counts_at >= start, Entry.counts_at < end)
    if after:
        query = query.where(tuple_(*order) > (after.counts_at, after.number))
    return tx.execute(query.order_by(*order).limit(limit)).all()


def org_ids(tx: Tx, *, open_before: datetime | None = None) -> Sequence[str]:
    """Those that have a wallet; or only those with a month before this time yet to be closed."""
    query = select(Wallet.org_id).order_by(Wallet.org_id)
    return tx.scalars(query.where(Wallet.open_from < open_before) if open_before else query).all()


def open_from(tx: Tx, org_id: str) -> datetime | None:
    return tx.scalar(select(Wallet.open_from).filter_by(org_id=org_id))
