"""How long the money lasts for what is running, and the warning when that is not long."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import select

from gardu.models import Reason, Wallet
from gardu_server.billing import movements, wallets
from gardu_server.billing.metering import rules
from gardu_server.billing.metering.models import Meter
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.translation import translate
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
        due = []
        for org_id, funds in wallets.funds_by_org(tx, running).items():
            below_seconds = _threshold_seconds(tx, _view(tx, funds, running[org_id]))
            if below_seconds and wallets.needs_warning(tx, org_id, below_seconds):
                due.append(org_id)
    for org_id in due:
        with suppress_and_log("low balance", org_id=org_id), platform.write() as tx:
            current = wallet(tx, org_id)
            below_seconds = _threshold_seconds(tx, current)
            if below_seconds and wallets.claim_warning(tx, org_id, below_seconds):
                facts = current.model_dump(include={"lasts_seconds", "spending_idr_per_hour"})
                movements.announce(tx, org_id, Event.WALLET_LOW, **facts)


def _threshold_seconds(tx: Tx, current: Wallet) -> int | None:
    """The lower of the two warning thresholds that it has fallen below, if either."""
    if current.lasts_seconds is None or current.suspension:
        return None
    first_seconds = tx.settings.low_balance_seconds
    thresholds = first_seconds, min(first_seconds, _LAST_WARNING_SECONDS)
    return min((seconds for seconds in thresholds if current.lasts_seconds < seconds), default=None)


def _view(tx: Tx, funds: wallets.Funds, running: Sequence[Meter]) -> Wallet:
    runs = [
        (meter.terms, max(meter.seconds, int((tx.now - meter.started_at).total_seconds())))
        for meter in running
        if meter.started_at
    ]
    # The seconds since each meter's last step are used, but not charged yet.
    used_idr = sum(terms.cost_idr(seconds) for terms, seconds in runs)
    uncharged_idr = used_idr - sum(meter.cost_idr for meter in running)
    why = funds.suspension
    return Wallet(
        **{name: value for name, value in funds._asdict().items() if name in Wallet.model_fields},
        available_idr=funds.available_idr,
        suspension=why and Reason(code=why.code, message=translate(why.message)),
        spending_idr_per_hour=sum(terms.idr_per_hour for terms, _ in runs),
        lasts_seconds=rules.lasts_seconds(funds.spendable_idr - uncharged_idr, runs),
    )
