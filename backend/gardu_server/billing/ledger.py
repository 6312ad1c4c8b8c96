"""The append-only double-entry ledger: `post` writes every entry, and the rest reads them."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, TypedDict, Unpack, cast

from sqlalchemy import Select, bindparam, func, insert, select, tuple_

from gardu.messages import Message, verbatim
from gardu.models import WalletEntry
from gardu_server.billing.chart import ACCOUNTS, WALLET_KINDS, Account, Kind, side, wallet_sign
from gardu_server.billing.models import Entry, Wallet
from gardu_server.core import metrics
from gardu_server.core.ids import new_id
from gardu_server.core.months import this_month
from gardu_server.core.paging import AnyRow, PageRequest, Rows, in_batches, paginate
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.translation import translate
from gardu_server.identity.permissions import Caller, Permission, lock_org, scoped

# An entry is inserted at once and never changes, so neither needs the session flushed.
_CAUSED = select(Entry).filter_by(cause=bindparam("cause")).execution_options(autoflush=False)
_INSERT = insert(Entry).execution_options(autoflush=False)
_WALLET = (
    select(Wallet).filter_by(org_id=bindparam("org_id")).execution_options(populate_existing=True)
)


class LedgerError(Exception):
    """A posting that would corrupt the ledger. It is a bug, so it is never a 4xx."""


class Details(TypedDict, total=False):
    note: Message | str  # A string has no translation: a person's words, or a document's number.
    job_id: str | None
    attempt_id: str | None
    counts_at: datetime | None


def find(tx: Tx, cause: str) -> Entry | None:
    return tx.scalar(_CAUSED, {"cause": cause})


def wallet_if_locked(tx: Tx, org_id: str) -> Wallet | None:
    """If this transaction has locked and read it."""
    return cast(Wallet | None, tx.info.get("wallets", {}).get(org_id))


def locked_wallet(tx: Tx, org_id: str) -> Wallet:
    lock_org(tx, org_id)
    # Kept, or the session would forget it between calls and read it again.
    wallets: dict[str, Wallet] = tx.info.setdefault("wallets", {})
    if org_id not in wallets:
        wallet = tx.scalar(_WALLET, {"org_id": org_id})
        if wallet is None:
            wallet = Wallet(org_id=org_id, open_from=this_month(tx).start)
            tx.add(wallet)
            tx.flush()
        wallets[org_id] = wallet
    return wallets[org_id]


def post(
    tx: Tx,
    org_id: str,
    kind: Kind,
    amount_idr: int,
    cause: str,
    promo_idr: int = 0,
    **details: Unpack[Details],
) -> Entry:
    """Post once for each cause: a repeat returns the original entry and moves nothing."""
    if amount_idr <= 0 or not 0 <= promo_idr <= amount_idr:
        raise LedgerError(f"{cause}: {amount_idr} is not a positive amount that holds {promo_idr}")
    wallet = locked_wallet(tx, org_id)
    if earlier := find(tx, cause):
        if (earlier.org_id, earlier.kind, earlier.amount_idr) != (org_id, kind, amount_idr):
            raise LedgerError(f"{cause} was posted before with other contents")
        return earlier
    wallet.entries += 1
    wallet.balance_idr += wallet_sign(kind) * amount_idr
    wallet.promo_idr += wallet_sign(kind) * promo_idr
    wallet.unbilled_idr += side(kind, Account.UNBILLED) * amount_idr
    wallet.debt_idr += side(kind, Account.DEBTS) * amount_idr
    paid_idr = wallet.balance_idr - wallet.promo_idr
    if min(paid_idr, wallet.promo_idr, wallet.unbilled_idr, wallet.debt_idr) < 0:
        raise LedgerError(f"{cause} would overdraw the wallet")
    debit, credit = ACCOUNTS[kind]
    note = details.get("note", "")
    entry = {
        "id": new_id("ent"),
        "org_id": org_id,
        "number": wallet.entries,
        "cause": cause,
        "kind": kind,
        "debit": debit,
        "credit": credit,
        "amount_idr": amount_idr,
        "promo_idr": promo_idr,
        "balance_after_idr": wallet.balance_idr,
        "job_id": details.get("job_id"),
        "attempt_id": details.get("attempt_id"),
        "note": verbatim(note) if isinstance(note, str) else note,
        "at": tx.now,
        "counts_at": max(details.get("counts_at") or tx.now, wallet.open_from),
    }
    tx.change(_INSERT, entry)
    tx.after_commit.append(lambda: metrics.POSTED_IDR.labels(kind).inc(amount_idr))
    return Entry(**entry)


def post_each(tx: Tx, org_id: str, amounts_idr: dict[Kind, int], subject: str, note: str) -> None:
    """The parts of one event. Those of no amount are left out."""
    for kind, amount_idr in amounts_idr.items():
        if amount_idr:
            post(tx, org_id, kind, amount_idr, cause=f"{kind}:{subject}", note=note)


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
    platform: Platform, org_id: str, start: datetime, end: datetime, kinds: Sequence[str]
) -> Iterator[AnyRow]:
    """The entries' columns, in the order in which they count."""
    order = Entry.counts_at, Entry.number
    entries = select(Entry.__table__).where(Entry.org_id == org_id, Entry.kind.in_(kinds))

    def after(last: AnyRow | None, limit: int) -> Select[*tuple[Any, ...]]:
        since, number = (last.counts_at, last.number) if last else (start, 0)
        query = entries.where(Entry.counts_at >= since, Entry.counts_at < end)
        return query.where(tuple_(*order) > (since, number)).order_by(*order).limit(limit)

    return in_batches(platform, after)


def org_ids(tx: Tx, *, open_before: datetime | None = None) -> Sequence[str]:
    """Those that have a wallet; or only those with a month before this time yet to be closed."""
    query = select(Wallet.org_id).order_by(Wallet.org_id)
    return tx.scalars(query.where(Wallet.open_from < open_before) if open_before else query).all()


def open_from(tx: Tx, org_id: str) -> datetime | None:
    return tx.scalar(select(Wallet.open_from).filter_by(org_id=org_id))
