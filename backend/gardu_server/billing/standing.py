"""What an admin decides about one organisation: its terms, its suspension and its debt."""

from typing import Annotated

from pydantic import Field

from gardu.models import BillingTerms
from gardu.spec.fields import Count, Input, Percent, Rupiah
from gardu_server.billing import ledger, movements, wallets
from gardu_server.billing.chart import Kind
from gardu_server.billing.metering import meters
from gardu_server.billing.models import Wallet
from gardu_server.core import bus
from gardu_server.core.ids import new_id
from gardu_server.core.platform import Tx
from gardu_server.identity import audit
from gardu_server.identity.permissions import Caller, org_for_admin


class TermsIn(Input):
    discount_percent: Percent = 0
    credit_limit_idr: Annotated[Rupiah, Field(le=10**13)] = 0
    payment_days: Annotated[Count, Field(le=365)] = 30


def terms_of(tx: Tx, org_id: str) -> BillingTerms:
    if (wallet := tx.get(Wallet, org_id)) is None:
        return BillingTerms.model_validate(TermsIn())
    return BillingTerms(
        discount_percent=wallet.discount_basis_points / 100,
        credit_limit_idr=wallet.credit_limit_idr,
        payment_days=wallet.payment_days,
    )


def set_terms(tx: Tx, caller: Caller, org_id: str, terms: TermsIn) -> BillingTerms:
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


def set_suspension(tx: Tx, caller: Caller, org_id: str, note: str | None) -> None:
    """With no note, lift it. One for a debt stays until that is paid or forgiven."""
    wallet = ledger.locked_wallet(tx, org_for_admin(tx, caller, org_id))
    if note != wallet.suspension_note:
        was_suspended = bool(wallets.funds(tx, org_id).suspension)
        wallet.suspension_note = note
        action = "org.resumed" if note is None else "org.suspended"
        audit.record(tx, caller.actor, action, org_id, org_id, note=note)
        movements.announce_suspension(tx, org_id, was_suspended=was_suspended)
        meters.recheck_limits(tx, org_id)


def forgive_debt(tx: Tx, caller: Caller, org_id: str, note: str) -> None:
    if debt_idr := ledger.locked_wallet(tx, org_for_admin(tx, caller, org_id)).debt_idr:
        entry = ledger.post(
            tx, org_id, Kind.FORGIVEN, debt_idr, cause=new_id("forgiven"), note=note
        )
        audit.record(
            tx, caller.actor, "debt.forgiven", org_id, entry.id, amount_idr=debt_idr, note=note
        )
        movements.announce_suspension(tx, org_id, was_suspended=True)
