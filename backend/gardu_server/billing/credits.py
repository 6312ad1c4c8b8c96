"""Promotional credit: given by an admin, never taxed or paid out, and able to expire."""

from datetime import datetime

from sqlalchemy import select

from gardu.messages import Message
from gardu.models import WalletEntry
from gardu_server.billing import ledger, wallets
from gardu_server.billing.chart import Kind
from gardu_server.billing.models import Entry, Grant
from gardu_server.core import months
from gardu_server.core.errors import Conflict
from gardu_server.core.ids import new_id
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Platform, Tx
from gardu_server.identity import audit
from gardu_server.identity.permissions import Caller, Permission, get_scoped, org_for_admin, scoped
from gardu_server.notifications.events import Event


def grant(
    tx: Tx,
    caller: Caller,
    org_id: str,
    amount_idr: int,
    note: str,
    expires_at: datetime | None = None,
) -> WalletEntry:
    wallet = ledger.locked_wallet(tx, org_for_admin(tx, caller, org_id))
    wallets.require_room(tx, org_id, amount_idr)
    expires_at = expires_at and months.future_time(tx, "expires_at", expires_at)
    entry = wallets.receive(
        tx, org_id, Kind.CREDIT, amount_idr, new_id("credit"), paid_idr=0, note=note
    )
    facts: dict[str, object] = {"amount_idr": amount_idr, "note": note}
    if expires_at:
        tx.add(Grant(entry_id=entry.id, org_id=org_id, left_idr=amount_idr, expires_at=expires_at))
        wallet.expiring_idr += amount_idr
        facts["expires_at"] = expires_at.isoformat()
    audit.record(tx, caller.actor, "wallet.credited", org_id, entry.id, **facts)
    wallets.announce(tx, org_id, Event.WALLET_CREDITED, **facts)
    return ledger.view(entry)


def reverse(tx: Tx, caller: Caller, org_id: str, entry_id: str, note: str) -> WalletEntry:
    wallet = ledger.locked_wallet(tx, org_for_admin(tx, caller, org_id))
    mistake = get_scoped(
        tx, Entry, org_id, Message("billing.noun_credit"), id=entry_id, kind=Kind.CREDIT
    )
    cause, amount_idr = f"reversal:{mistake.id}", mistake.amount_idr
    if earlier := ledger.find(tx, cause):
        return ledger.view(earlier)
    expiring = tx.get(Grant, mistake.id)
    left_idr = expiring.left_idr if expiring else wallet.promo_idr - wallet.expiring_idr
    left_idr = min(left_idr, wallets.funds(tx, org_id).available_idr)
    if left_idr < amount_idr:
        raise Conflict(Message("billing.credit_is_spent", left_idr=left_idr, amount_idr=amount_idr))
    if expiring:
        expiring.left_idr, wallet.expiring_idr = 0, wallet.expiring_idr - amount_idr
    entry = ledger.post(
        tx, org_id, Kind.REVERSAL, amount_idr, cause, promo_idr=amount_idr, note=note
    )
    facts = {"amount_idr": amount_idr, "note": note}
    audit.record(tx, caller.actor, "wallet.credit_reversed", org_id, mistake.id, **facts)
    return ledger.view(entry)


def list_expiring(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[Grant]:
    live = scoped(Grant, caller.require(Permission.SEE_ACCOUNT)).where(Grant.left_idr > 0)
    return paginate(tx, live, Grant.entry_id, paging)


def expire_due(platform: Platform) -> None:
    """What running jobs hold stays until they have used it or let it go."""
    with platform.read() as tx:
        query = select(Grant.org_id, Grant.entry_id).where(
            Grant.left_idr > 0, Grant.expires_at <= tx.now
        )
        due = tx.execute(query).all()
        funds = wallets.funds_by_org(tx, {org_id for org_id, _ in due})
    for org_id, entry_id in due:
        if funds[org_id].available_idr:
            with suppress_and_log("credit expiry", org_id=org_id), platform.write() as tx:
                _expire(tx, org_id, entry_id)


def _expire(tx: Tx, org_id: str, entry_id: str) -> None:
    wallet, expired = ledger.locked_wallet(tx, org_id), tx.get_one(Grant, entry_id)
    if amount_idr := min(expired.left_idr, wallets.funds(tx, org_id).available_idr):
        cause = f"expiry:{entry_id}:{expired.left_idr}"
        ledger.post(tx, org_id, Kind.EXPIRY, amount_idr, cause, promo_idr=amount_idr, note=entry_id)
        expired.left_idr -= amount_idr
        wallet.expiring_idr -= amount_idr
        wallets.announce(tx, org_id, Event.WALLET_CREDIT_EXPIRED, amount_idr=amount_idr)
