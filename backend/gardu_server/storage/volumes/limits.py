"""How much may be stored."""

from gardu.units import format_bytes
from gardu_server.billing.quotas import service as quotas
from gardu_server.core.errors import QuotaExceeded, TooLarge
from gardu_server.core.platform import Tx
from gardu_server.storage.volumes import billing
from gardu_server.storage.volumes.models import Space

_OVERSHOOT_BYTES = 20 * 2**30


def limit_bytes(tx: Tx, space: Space, is_jobs: bool) -> int | None:
    """What a job has been paid to make is not thrown away for being a little over the quota."""
    if not space.is_billed:
        return tx.settings.max_checkpoint_bytes
    quota_gb = quotas.limits_of(tx, space.org_id).max_storage_gb
    if quota_gb is None:
        return None
    return round(quota_gb * billing.GB) + is_jobs * min(
        _OVERSHOOT_BYTES, tx.settings.max_output_bytes
    )


def used_bytes(tx: Tx, space: Space) -> int:
    return billing.usage(tx, space.org_id).stored_bytes if space.is_billed else space.stored_bytes


def require(tx: Tx, space: Space, total_bytes: int, is_jobs: bool = False) -> None:
    most_bytes = limit_bytes(tx, space, is_jobs)
    if most_bytes is not None and total_bytes > most_bytes:
        if not space.is_billed:
            raise TooLarge(f"The checkpoints pass the limit of {format_bytes(most_bytes)}.")
        raise QuotaExceeded(
            f"That makes {total_bytes / billing.GB:.4g} GB stored, and the quota max_storage_gb is "
            f"{quotas.limits_of(tx, space.org_id).max_storage_gb:g}. Delete files or snapshots, or "
            "ask an admin for more."
        )
    if space.is_billed and not is_jobs:
        billing.require_funds(tx, space.org_id, total_bytes)
