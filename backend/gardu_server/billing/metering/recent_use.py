"""How much each organisation has lately used, for fair share."""

from sqlalchemy import select

from gardu_server.billing.metering.models import Meter, RecentUse
from gardu_server.billing.metering.rules import decayed, fresh_weight
from gardu_server.core.platform import Tx

_ALL = select(RecentUse.org_id, RecentUse.gpu_type, RecentUse.tier, RecentUse.gpus, RecentUse.at)


def add(tx: Tx, meter: Meter, gpu_seconds: int) -> None:
    """The caller holds the organisation's lock."""
    if meter.tier == "reserved":  # Those GPUs were nobody else's to have.
        return
    key = {"org_id": meter.org_id, "gpu_type": meter.gpu_type, "tier": meter.tier}
    use = tx.get(RecentUse, key) or RecentUse(**key, gpus=0, at=tx.now)
    use.gpus = decayed(use.gpus, (tx.now - use.at).total_seconds()) + fresh_weight(gpu_seconds)
    use.at = tx.now
    tx.add(use)


def gpus_by_account(tx: Tx) -> dict[tuple[str, str, bool], float]:
    """By organisation, GPU type, and whether the tier is spot."""
    now = tx.now
    return {
        (org_id, gpu_type, tier == "spot"): decayed(gpus, (now - at).total_seconds())
        for org_id, gpu_type, tier, gpus, at in tx.execute(_ALL)
    }
