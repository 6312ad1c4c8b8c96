"""The append-only double-entry ledger. Every movement of money goes through `post`."""

from datetime import datetime
from typing import cast

from sqlalchemy import bindparam, insert, select

from gardu.messages import Message, verbatim
from gardu_server.billing.chart import ACCOUNTS, Account, Kind, side, wallet_sign
from gardu_server.billing.models import Entry, Wallet
from gardu_server.core import metrics
from gardu_server.core.ids import new_id
from gardu_server.core.months import this_month
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import lock_org

# An entry is inserted at once and never changes, so neither needs the session flushed.
_CAUSED = select(Entry).filter_by(cause=bindparam("cause")).execution_options(autoflush=False)
_INSERT = insert(Entry).execution_options(autoflush=False)
_WALLET = (
    select(Wallet).filter_by(org_id=bindparam("org_id")).execution_options(populate_existing=True)
)


class LedgerError(Exception):
    """A posting that would corrupt the ledger. It is a bug, so it is never a 4xx."""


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
    *,
    cause: str,
    promo_idr: int = 0,
    note: Message | str = "",
    job_id: str | None = None,
    attempt_id: str | None = None,
    counts_at: datetime | None = None,
) -> Entry:
    """Post once for each cause: a repeat returns the original entry and moves nothing.

    A note that is a string has no translation: a person's own words, or a document's number.
    """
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
        "job_id": job_id,
        "attempt_id": attempt_id,
        "note": verbatim(note) if isinstance(note, str) else note,
        "at": tx.now,
        "counts_at": max(counts_at or tx.now, wallet.open_from),
    }
    tx.change(_INSERT, entry)
    tx.after_commit.append(lambda: metrics.POSTED_IDR.labels(kind).inc(amount_idr))
    return Entry(**entry)


def post_each(tx: Tx, org_id: str, amounts_idr: dict[Kind, int], subject: str, note: str) -> None:
    """The parts of one event. Those of no amount are left out."""
    for kind, amount_idr in amounts_idr.items():
        if amount_idr:
            post(tx, org_id, kind, amount_idr, cause=f"{kind}:{subject}", note=note)
