"""How long the money lasts for what is running, and the warning when that is not long."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import select

from gardu.models import Wallet
from gardu_server.billing import movements, wallets
from gardu_server.billing.metering import rules
from gardu_server.billing.metering.models import Meter
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.notifications.events import Event

_LAST_WARNING_SECONDS = 3600
# Only an open meter that has started is ever due.
_RUNNING = select(Meter).where(Meter.due_at.is_not(None))


def wallet(tx: Tx, org_id: str) -> Wallet:
    running = tx.scalars(_RUNNING.filter_by(org_id=org_id, closed_at=None)).all()
    return _view(tx, wallets.funds(tx, org_id), running)


def warn_due(platform: Platform) -> None:
    with platform.read() as tx:
        running = defaultdict(list)
        for meter in tx.scalars(_RUNNING):
            running[meter.org_id].append(meter)
        due = [
            org_id
            for org_id, funds in (wallets.funds_by_org(tx, running) if running else {}).items()
            if (below_seconds := _mark_seconds(tx, _view(tx, funds, running[org_id])))
            and wallets.needs_warning(tx, org_id, below_seconds)
        ]
    for org_id in due:
        with suppress_and_log("low balance", org_id=org_id), platform.write() as tx:
            now = wallet(tx, org_id)
            if (mark_seconds := _mark_seconds(tx, now)) and wallets.claim_warning(
                tx, org_id, mark_seconds
            ):
                facts = now.model_dump(include={"lasts_seconds", "spending_idr_per_hour"})
                movements.announce(tx, org_id, Event.WALLET_LOW, **facts)


def _mark_seconds(tx: Tx, now: Wallet) -> int | None:
    """The lower of the two marks that it has fallen below, if either."""
    if now.lasts_seconds is None or now.suspension:
        return None
    first_seconds = tx.settings.low_balance_seconds
    marks = first_seconds, min(first_seconds, _LAST_WARNING_SECONDS)
    return min((mark for mark in marks if now.lasts_seconds < mark), default=None)


def _view(tx: Tx, funds: wallets.Funds, running: Sequence[Meter]) -> Wallet:
    runs = [
        (meter.terms, max(meter.seconds, int((tx.now - meter.started_at).total_seconds())))
        for meter in running
        if meter.started_at
    ]
    # The seconds since each meter's last step are used, but not charged yet.
    uncharged_idr = sum(t.cost_idr(seconds) for t, seconds in runs) - sum(
        m.cost_idr for m in running
    )
    return Wallet(
        **{name: getattr(funds, name) for name in Wallet.model_fields if hasattr(funds, name)},
        spending_idr_per_hour=sum(terms.idr_per_hour for terms, _ in runs),
        lasts_seconds=rules.lasts_seconds(funds.spendable_idr - uncharged_idr, runs),
    )
