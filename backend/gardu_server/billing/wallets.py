"""Wallets: what may be spent, what is held, and the order in which money goes out and in."""

from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple, Unpack

from sqlalchemy import bindparam, func, select

from gardu.messages import Message, sentences
from gardu.money import MAX_IDR
from gardu_server.billing import ledger
from gardu_server.billing.chart import Kind
from gardu_server.billing.models import Entry, Grant, Hold, Wallet
from gardu_server.core import bus
from gardu_server.core.errors import Invalid, Suspended
from gardu_server.core.months import month_of
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import scoped
from gardu_server.notifications import events
from gardu_server.notifications.events import Event


class Suspension(NamedTuple):
    code: str
    message: Message


class Funds(NamedTuple):
    """Each field is the wallet's attribute of that name."""

    balance_idr: int = 0
    held_idr: int = 0
    promo_idr: int = 0
    credit_limit_idr: int = 0
    credit_used_idr: int = 0
    debt_idr: int = 0
    suspension_note: Message | None = None
    owes_for_storage: bool = False

    @property
    def spendable_idr(self) -> int:
        return self.balance_idr + max(0, self.credit_limit_idr - self.credit_used_idr)

    @property
    def available_idr(self) -> int:
        return self.spendable_idr - self.held_idr

    @property
    def suspension(self) -> Suspension | None:
        if self.suspension_note is not None:
            note = self.suspension_note if str(self.suspension_note) else None
            return Suspension("by_admin", sentences(Message("billing.suspended_by_admin"), note))
        if self.debt_idr:
            return Suspension("debt", Message("billing.suspended_for_debt", debt_idr=self.debt_idr))
        return None


_FUNDS = select(Wallet.org_id, *(getattr(Wallet, name) for name in Funds._fields)).where(
    Wallet.org_id.in_(bindparam("org_ids", expanding=True))
)


def funds_by_org(tx: Tx, org_ids: Collection[str]) -> dict[str, Funds]:
    rows = tx.rows(_FUNDS, {"org_ids": list(org_ids)}) if org_ids else ()
    return dict.fromkeys(org_ids, Funds()) | {row[0]: Funds._make(row[1:]) for row in rows}


def funds(tx: Tx, org_id: str) -> Funds:
    wallet = ledger.wallet_if_locked(tx, org_id)
    if wallet is None:
        return funds_by_org(tx, [org_id])[org_id]
    # No query, which would flush the session once for each job of a batch.
    return Funds._make(getattr(wallet, name) for name in Funds._fields)


def totals_idr(tx: Tx) -> tuple[int, int]:
    """Every wallet's balance together, and what is held of it."""
    balance_idr = tx.scalar(select(func.sum(Wallet.balance_idr)))
    return int(balance_idr or 0), int(tx.scalar(select(func.sum(Hold.amount_idr))) or 0)


def available_for_new_idr(tx: Tx, org_id: str) -> int:
    return funds_for_new(tx, org_id).available_idr


def funds_for_new(tx: Tx, org_id: str) -> Funds:
    """For a new purchase, which a suspended organisation may not make."""
    found = funds(tx, org_id)
    if found.suspension:
        raise Suspended(found.suspension.message)
    return found


def set_owes_for_storage(tx: Tx, org_id: str, owes: bool) -> None:
    if funds(tx, org_id).owes_for_storage != owes:
        ledger.locked_wallet(tx, org_id).owes_for_storage = owes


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


def charge(
    tx: Tx, org_id: str, kind: Kind, amount_idr: int, cause: str, **details: Unpack[ledger.Details]
) -> int:
    """Spend promotional credit, then paid money, then the credit limit.

    Return the part that was not promotional. The caller sees to it that a cause comes once.
    """
    wallet = ledger.locked_wallet(tx, org_id)
    room_idr = max(0, wallet.credit_limit_idr - wallet.credit_used_idr)
    promo_idr, paid_idr = _promo_and_paid_idr(tx, wallet, details.get("counts_at"))
    if amount_idr > promo_idr + paid_idr + room_idr:
        details["counts_at"] = None  # It needs money that came after its month, so it counts now.
        promo_idr, paid_idr = _promo_and_paid_idr(tx, wallet, None)
    if short_idr := max(0, amount_idr - promo_idr - paid_idr):
        if short_idr > room_idr:
            raise ledger.LedgerError(f"{cause} would overdraw the wallet")
        counts_at = details.get("counts_at")
        ledger.post(tx, org_id, Kind.DRAWN, short_idr, cause=f"drawn:{cause}", counts_at=counts_at)
    promo_idr, entries = min(amount_idr, promo_idr), wallet.entries
    ledger.post(tx, org_id, kind, amount_idr, cause, promo_idr=promo_idr, **details)
    if wallet.entries == entries:
        raise ledger.LedgerError(f"{cause} was charged before")
    _use_grants(tx, wallet, min(promo_idr, wallet.expiring_idr))
    # Paid money that has come since repays the draw, as it would have had it come after it.
    repaid_idr = min(short_idr, wallet.balance_idr - wallet.promo_idr)
    ledger.post_each(tx, org_id, {Kind.REPAID: repaid_idr}, cause, "")
    return amount_idr - promo_idr


def receive(
    tx: Tx,
    org_id: str,
    kind: Kind,
    amount_idr: int,
    cause: str,
    *,
    paid_idr: int,
    **details: Unpack[ledger.Details],
) -> Entry:
    """The part that is paid money first pays off a debt, and then use that is not yet invoiced."""
    wallet = ledger.locked_wallet(tx, org_id)
    promo_idr = amount_idr - paid_idr
    entry = ledger.post(tx, org_id, kind, amount_idr, cause, promo_idr=promo_idr, **details)
    debt_idr = min(paid_idr, wallet.debt_idr)
    owed_idr = {
        Kind.DEBT_PAID: debt_idr,
        Kind.REPAID: min(paid_idr - debt_idr, wallet.unbilled_idr),
    }
    ledger.post_each(tx, org_id, owed_idr, cause, "")
    if debt_idr:
        announce_suspension(tx, org_id, was_suspended=True)
    if kind in (Kind.TOP_UP, Kind.CREDIT):
        wallet.warned_at = None
    tx.wake(bus.SCHEDULER, bus.ENDPOINTS)
    return entry


def take_back(tx: Tx, org_id: str, amount_idr: int, subject: str, note: str) -> None:
    """Undo a top-up, even from money that is held. What has been spent becomes a debt."""
    wallet = ledger.locked_wallet(tx, org_id)
    was_suspended = bool(funds(tx, org_id).suspension)
    taken_idr = min(amount_idr, wallet.balance_idr - wallet.promo_idr)
    parts_idr = {Kind.TOP_UP_REVERSAL: taken_idr, Kind.DEBT: amount_idr - taken_idr}
    ledger.post_each(tx, org_id, parts_idr, subject, note)
    announce(tx, org_id, Event.WALLET_REVERSED, amount_idr=amount_idr, debt_idr=wallet.debt_idr)
    announce_suspension(tx, org_id, was_suspended=was_suspended)
    trim_holds(tx, org_id)


def require_room(tx: Tx, org_id: str, amount_idr: int) -> None:
    if funds(tx, org_id).balance_idr + amount_idr > MAX_IDR:
        raise Invalid("amount_idr", Message("billing.wallet_too_large", limit_idr=MAX_IDR))


def announce(tx: Tx, org_id: str, event: Event, **data: object) -> None:
    """Emit an event, with the wallet's balance."""
    balance_idr = ledger.locked_wallet(tx, org_id).balance_idr
    events.emit(tx, org_id, event, data | {"balance_idr": balance_idr})


def announce_suspension(tx: Tx, org_id: str, *, was_suspended: bool) -> None:
    """If one has begun or ended."""
    found = funds(tx, org_id)
    if found.suspension and not was_suspended:
        facts = {"reason": found.suspension._asdict(), "debt_idr": found.debt_idr}
        announce(tx, org_id, Event.WALLET_SUSPENDED, **facts)
    elif was_suspended and not found.suspension:
        announce(tx, org_id, Event.WALLET_RESUMED)
    tx.wake(bus.SCHEDULER, bus.ENDPOINTS, bus.GATEWAYS)


def _promo_and_paid_idr(tx: Tx, wallet: Wallet, counts_at: datetime | None) -> tuple[int, int]:
    """What a charge may use. A month cannot spend the next one's money, or it closes below zero."""
    promo_idr, paid_idr = wallet.promo_idr, wallet.balance_idr - wallet.promo_idr
    if counts_at is None:
        return promo_idr, paid_idr
    month_end = month_of(max(counts_at, wallet.open_from), tx.settings.time_zone).end
    if month_end <= tx.now:
        since = ledger.wallet_change(ledger.sums(tx, wallet.org_id, month_end, None))
        promo_idr -= max(0, since.promo_idr)
        paid_idr -= max(0, since.amount_idr - since.promo_idr)
    return max(0, promo_idr), max(0, paid_idr)


def _use_grants(tx: Tx, wallet: Wallet, amount_idr: int) -> None:
    """The credit that expires soonest goes first."""
    if not amount_idr:
        return
    wallet.expiring_idr -= amount_idr
    live = scoped(Grant, wallet.org_id).where(Grant.left_idr > 0)
    for grant in tx.scalars(live.order_by(Grant.expires_at, Grant.entry_id)).all():
        used_idr = min(amount_idr, grant.left_idr)
        grant.left_idr -= used_idr
        amount_idr -= used_idr
