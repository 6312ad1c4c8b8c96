"""The append-only double-entry ledger. Every movement of money goes through `post`."""

from enum import StrEnum

from sqlalchemy import select

from gardu_server.accounts.access import lock_org
from gardu_server.billing.models import Entry, Wallet
from gardu_server.core.ids import new_id
from gardu_server.core.platform import Tx

WALLET = "wallet"  # What the operator owes the entry's organisation.


class Kind(StrEnum):
    CREDIT = "credit"
    REVERSAL = "reversal"
    USAGE = "usage"
    REFUND = "refund"
    WRITE_OFF = "write_off"
    RESERVATION = "reservation"
    RESERVATION_REFUND = "reservation_refund"
    STORAGE = "storage"
    TOKENS = "tokens"


# The account that is debited, and the one that is credited.
ACCOUNTS: dict[str, tuple[str, str]] = {
    Kind.CREDIT: ("granted_credit", WALLET),
    Kind.REVERSAL: (WALLET, "granted_credit"),
    Kind.USAGE: (WALLET, "revenue"),
    Kind.REFUND: ("refunds", WALLET),
    Kind.WRITE_OFF: ("write_offs", WALLET),
    Kind.RESERVATION: (WALLET, "revenue"),
    Kind.RESERVATION_REFUND: ("refunds", WALLET),
    Kind.STORAGE: (WALLET, "revenue"),
    Kind.TOKENS: (WALLET, "revenue"),
}


class LedgerError(Exception):
    """A posting that would break the books. It is a bug, so it is never a 4xx."""


def signed_idr(entry: Entry) -> int:
    """The entry as its wallet sees it."""
    return entry.amount_idr * ((entry.credit == WALLET) - (entry.debit == WALLET))


def find(tx: Tx, cause: str) -> Entry | None:
    return tx.scalar(select(Entry).filter_by(cause=cause))


def post(
    tx: Tx,
    org_id: str,
    kind: Kind,
    amount_idr: int,
    *,
    cause: str,
    note: str = "",
    job_id: str | None = None,
    attempt_id: str | None = None,
) -> Entry:
    """Post once for each cause: a repeat returns the original entry and moves nothing."""
    if amount_idr <= 0:
        raise LedgerError(f"{cause}: {amount_idr} is not a positive amount")
    lock_org(tx, org_id)
    if earlier := find(tx, cause):
        if (earlier.org_id, earlier.kind, earlier.amount_idr) != (org_id, kind, amount_idr):
            raise LedgerError(f"{cause} was posted before with other contents")
        return earlier
    wallet = tx.get(Wallet, org_id) or Wallet(org_id=org_id, balance_idr=0, entries=0)
    debit, credit = ACCOUNTS[kind]
    entry = Entry(
        id=new_id("ent"),
        org_id=org_id,
        number=wallet.entries + 1,
        cause=cause,
        kind=kind,
        debit=debit,
        credit=credit,
        amount_idr=amount_idr,
        job_id=job_id,
        attempt_id=attempt_id,
        note=note,
        at=tx.now,
    )
    entry.balance_after_idr = wallet.balance_idr + signed_idr(entry)
    if entry.balance_after_idr < 0:
        raise LedgerError(f"{cause} would overdraw the wallet")
    wallet.balance_idr, wallet.entries = entry.balance_after_idr, entry.number
    tx.add_all([wallet, entry])
    return entry
