"""How much may be stored."""

from gardu.messages import Message
from gardu_server.billing.quotas import service as quotas
from gardu_server.core.errors import QuotaExceeded, TooLarge
from gardu_server.core.platform import Tx
from gardu_server.storage.volumes import billing
from gardu_server.storage.volumes.models import Space

_OVERSHOOT_BYTES = 20 * 2**30


def limit_bytes(tx: Tx, space: Space, is_jobs: bool) -> int | None:
    """A job may go a little over the quota, so that results that were paid for are not lost."""
    if not space.is_billed:
        return tx.settings.max_checkpoint_bytes
    quota_gb = quotas.limits_of(tx, space.org_id).max_storage_gb
    if quota_gb is None:
        return None
    overshoot_bytes = min(_OVERSHOOT_BYTES, tx.settings.max_output_bytes) if is_jobs else 0
    return round(quota_gb * billing.GB) + overshoot_bytes


def used_bytes(tx: Tx, space: Space) -> int:
    return billing.usage(tx, space.org_id).stored_bytes if space.is_billed else space.stored_bytes


def require(tx: Tx, space: Space, total_bytes: int, is_jobs: bool = False) -> None:
    max_bytes = limit_bytes(tx, space, is_jobs)
    if max_bytes is not None and total_bytes > max_bytes:
        if not space.is_billed:
            raise TooLarge(Message("storage.checkpoints_too_large", limit=max_bytes))
        quota_gb = quotas.limits_of(tx, space.org_id).max_storage_gb
        raise QuotaExceeded(
            Message("storage.over_quota", stored_gb=total_bytes / billing.GB, quota_gb=quota_gb)
        )
    if space.is_billed and not is_jobs:
        billing.require_funds(tx, space.org_id, total_bytes)
