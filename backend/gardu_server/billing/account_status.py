"""An organisation's balance and how long it lasts, its terms, its suspension and its debt."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field
from sqlalchemy import select

from gardu import models as answers
from gardu.messages import Message
from gardu.spec.fields import Count, Input, Percent, Rupiah
from gardu_server.billing import ledger, wallets
from gardu_server.billing.chart import Kind
from gardu_server.billing.metering import meters, rules
from gardu_server.billing.metering.models import Meter
from gardu_server.billing.models import Wallet
from gardu_server.core import bus
from gardu_server.core.ids import new_id
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.translation import translate
from gardu_server.identity import audit
from gardu_server.identity.permissions import Caller, org_for_admin
from gardu_server.notifications.events import Event

_LAST_WARNING_SECONDS = 3600
# Only an open meter that has started is ever due.
_RUNNING = select(Meter).where(Meter.due_at.is_not(None))


def wallet_view(tx: Tx, org_id: str) -> answers.Wallet:
    running = tx.scalars(_RUNNING.filter_by(org_id=org_id, closed_at=None)).all()
    return _view(tx, wallets.funds(tx, org_id), running)


def warn_of_low_balances(platform: Platform) -> None:
    with platform.read() as tx:
        running = defaultdict(list)
        for meter in tx.scalars(_RUNNING):
            running[meter.org_id].append(meter)
        due = [
            org_id
            for org_id, funds in wallets.funds_by_org(tx, running).items()
            if _warning_due(tx, org_id, _view(tx, funds, running[org_id]))
        ]
    for org_id in due:
        with suppress_and_log("low balance", org_id=org_id), platform.write() as tx:
            stored, current = ledger.locked_wallet(tx, org_id), wallet_view(tx, org_id)
            if below_seconds := _warning_due(tx, org_id, current):
                stored.warned_at, stored.warned_below_seconds = tx.now, below_seconds
                facts = current.model_dump(include={"lasts_seconds", "spending_idr_per_hour"})
                wallets.announce(tx, org_id, Event.WALLET_LOW, **facts)


class TermsIn(Input):
    discount_percent: Percent = 0
    credit_limit_idr: Annotated[Rupiah, Field(le=10**13)] = 0
    payment_days: Annotated[Count, Field(le=365)] = 30


def terms_of(tx: Tx, org_id: str) -> answers.BillingTerms:
    if (wallet := tx.get(Wallet, org_id)) is None:
        return answers.BillingTerms.model_validate(TermsIn())
    return answers.BillingTerms(
        discount_percent=wallet.discount_basis_points / 100,
        credit_limit_idr=wallet.credit_limit_idr,
        payment_days=wallet.payment_days,
    )


def set_terms(tx: Tx, caller: Caller, org_id: str, terms: TermsIn) -> answers.BillingTerms:
    wallet = ledger.locked_wallet(tx, org_for_admin(tx, caller, org_id))
    before = terms_of(tx, org_id)
    wallet.discount_basis_points = round(terms.discount_percent * 100)
    wallet.credit_limit_idr, wallet.payment_days = terms.credit_limit_idr, terms.payment_days
    if (after := terms_of(tx, org_id)) != before:
        change = {"before": before.model_dump(), "after": after.model_dump()}
        audit.record(tx, caller.actor, "terms.set", org_id, org_id, **change)
        wallets.trim_holds(tx, org_id)
        meters.recheck_limits(tx, org_id)
        tx.wake(bus.SCHEDULER, bus.ENDPOINTS)
    return after


def set_suspension(tx: Tx, caller: Caller, org_id: str, note: Message | None) -> answers.Wallet:
    """With no note, lift it. One for a debt stays until that is paid or forgiven."""
    wallet = ledger.locked_wallet(tx, org_for_admin(tx, caller, org_id))
    if note != wallet.suspension_note:
        was_suspended = bool(wallets.funds(tx, org_id).suspension)
        wallet.suspension_note = note
        action = "org.resumed" if note is None else "org.suspended"
        audit.record(tx, caller.actor, action, org_id, org_id, note=note and str(note))
        wallets.announce_suspension(tx, org_id, was_suspended=was_suspended)
        meters.recheck_limits(tx, org_id)
    return wallet_view(tx, org_id)


def forgive_debt(tx: Tx, caller: Caller, org_id: str, note: str) -> answers.Wallet:
    if debt_idr := ledger.locked_wallet(tx, org_for_admin(tx, caller, org_id)).debt_idr:
        entry = ledger.post(tx, org_id, Kind.FORGIVEN, debt_idr, new_id("forgiven"), note=note)
        audit.record(
            tx, caller.actor, "debt.forgiven", org_id, entry.id, amount_idr=debt_idr, note=note
        )
        wallets.announce_suspension(tx, org_id, was_suspended=True)
    return wallet_view(tx, org_id)


def _warning_due(tx: Tx, org_id: str, current: answers.Wallet) -> int | None:
    """The threshold to warn of, if any: once a day, unless it is lower or money has come."""
    first_seconds, lasts_seconds = tx.settings.low_balance_seconds, current.lasts_seconds
    if lasts_seconds is None or lasts_seconds >= first_seconds or current.suspension:
        return None
    last_seconds = min(first_seconds, _LAST_WARNING_SECONDS)
    below_seconds = last_seconds if lasts_seconds < last_seconds else first_seconds
    stored = tx.get_one(Wallet, org_id)
    is_recent = stored.warned_at and (tx.now - stored.warned_at).days < 1
    if is_recent and below_seconds >= (stored.warned_below_seconds or 0):
        return None
    return below_seconds


def _view(tx: Tx, funds: wallets.Funds, running: Sequence[Meter]) -> answers.Wallet:
    runs = [
        (meter.terms, max(meter.seconds, int((tx.now - meter.started_at).total_seconds())))
        for meter in running
        if meter.started_at
    ]
    # The seconds since each meter's last step are used, but not charged yet.
    used_idr = sum(terms.cost_idr(seconds) for terms, seconds in runs)
    uncharged_idr = used_idr - sum(meter.cost_idr for meter in running)
    why = funds.suspension
    figures = {
        "available_idr": funds.available_idr,
        "suspension": why and {"code": why.code, "message": translate(why.message)},
        "spending_idr_per_hour": sum(terms.idr_per_hour for terms, _ in runs),
        "lasts_seconds": rules.lasts_seconds(funds.spendable_idr - uncharged_idr, runs),
    }
    return answers.Wallet.model_validate(funds._asdict() | figures)
