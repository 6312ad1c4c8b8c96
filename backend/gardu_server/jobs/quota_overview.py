"""An organisation's limits beside its use of them."""

from dataclasses import asdict

from gardu.models import Quota, QuotaShare
from gardu_server.billing import quotas
from gardu_server.billing.metering import meters, usage
from gardu_server.billing.quotas import limits_of
from gardu_server.core.platform import Tx
from gardu_server.jobs.scheduling import queue
from gardu_server.storage.volumes import billing


def overview(tx: Tx, org_id: str) -> Quota:
    limits = quotas.shares_of(tx, org_id)
    in_use = meters.gpus_by_share(tx, org_id) if limits else {}
    return Quota(
        shares=[
            QuotaShare(kind=kind, name=name, max_gpus=most, gpus_in_use=in_use.get((kind, name), 0))
            for (kind, name), most in limits.items()
        ],
        **asdict(limits_of(tx, org_id)),
        gpus_in_use=meters.gpus_in_use(tx, org_id),
        queued_jobs=queue.length(tx, org_id),
        gpu_hours_this_month=usage.gpu_seconds_this_month(tx, org_id) / 3600,
        storage_gb=billing.usage(tx, org_id).stored_bytes / billing.GB,
    )
