"""What an organisation may spend, and what running attempts hold of it."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import bindparam, func, select

from gardu.messages import Message, sentences, verbatim
from gardu_server.billing import ledger
from gardu_server.billing.models import Hold, Wallet
from gardu_server.core.errors import Suspended
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import scoped

_FUNDS = select(
    Wallet.org_id,
    Wallet.balance_idr,
    Wallet.held_idr,
    Wallet.promo_idr,
    Wallet.credit_limit_idr,
    Wallet.unbilled_idr + Wallet.invoiced_idr,
    Wallet.debt_idr,
    Wallet.suspension_note,
).where(Wallet.org_id.in_(bindparam("org_ids", expanding=True)))


class Suspension(NamedTuple):
    code: str
    message: Message


class Funds(NamedTuple):
    balance_idr: int = 0
    held_idr: int = 0
    promo_idr: int = 0
    credit_limit_idr: int = 0
    credit_used_idr: int = 0
    debt_idr: int = 0
    suspension_note: str | None = None

    @property
    def spendable_idr(self) -> int:
        return self.balance_idr + max(0, self.credit_limit_idr - self.credit_used_idr)

    @property
    def available_idr(self) -> int:
        return self.spendable_idr - self.held_idr

    @property
    def suspension(self) -> Suspension | None:
        if self.suspension_note is not None:
            note = verbatim(self.suspension_note) if self.suspension_note else None
            return Suspension("by_admin", sentences(Message("billing.suspended_by_admin"), note))
        if self.debt_idr:
            return Suspension("debt", Message("billing.suspended_for_debt", debt_idr=self.debt_idr))
        return None


def funds_by_org(tx: Tx, org_ids: Collection[str]) -> dict[str, Funds]:
    rows = tx.execute(_FUNDS, {"org_ids": list(org_ids)}) if org_ids else ()
    return dict.fromkeys(org_ids, Funds()) | {row[0]: Funds._make(row[1:]) for row in rows}


def funds(tx: Tx, org_id: str) -> Funds:
    wallet = ledger.wallet_if_locked(tx, org_id)
    if wallet is None:
        return funds_by_org(tx, [org_id])[org_id]
    # No query, which would flush the session once for each job of a batch.
    return Funds(
        balance_idr=wallet.balance_idr,
        held_idr=wallet.held_idr,
        promo_idr=wallet.promo_idr,
        credit_limit_idr=wallet.credit_limit_idr,
        credit_used_idr=wallet.unbilled_idr + wallet.invoiced_idr,
        debt_idr=wallet.debt_idr,
        suspension_note=wallet.suspension_note,
    )


def totals_idr(tx: Tx) -> tuple[int, int]:
    """Every wallet's balance together, and what is held of it."""
    balance_idr = tx.scalar(select(func.sum(Wallet.balance_idr)))
    return int(balance_idr or 0), int(tx.scalar(select(func.sum(Hold.amount_idr))) or 0)


def available_for_new_idr(tx: Tx, org_id: str) -> int:
    """For a new purchase, which a suspended organisation may not make."""
    found = funds(tx, org_id)
    if found.suspension:
        raise Suspended(found.suspension.message)
    return found.available_idr


def set_hold(tx: Tx, hold: Hold, amount_idr: int) -> None:
    wallet = ledger.locked_wallet(tx, hold.org_id)
    more_idr = amount_idr - hold.amount_idr
    if amount_idr and more_idr > funds(tx, hold.org_id).available_idr:
        raise ledger.LedgerError(f"the hold for {hold.attempt_id} is more than the wallet has")
    hold.amount_idr = amount_idr
    wallet.held_idr += more_idr


def trim_holds(tx: Tx, org_id: str) -> None:
    """After money or credit was taken away, each hold gives up its share."""
    wallet, found = ledger.locked_wallet(tx, org_id), funds(tx, org_id)
    if found.available_idr < 0:
        holds = tx.scalars(scoped(Hold, org_id)).all()
        for hold in holds:
            hold.amount_idr = hold.amount_idr * found.spendable_idr // found.held_idr
        wallet.held_idr = sum(hold.amount_idr for hold in holds)
