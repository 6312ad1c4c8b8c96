"""How much code, outputs and checkpoints an organisation stores, and how much of each is free.

Whoever changes a row holds `billing.lock`, and has first counted the time up to now.
"""

from collections.abc import Mapping
from typing import get_args

from sqlalchemy import func, select

from gardu.models import AllowanceKind
from gardu_server.core.platform import Tx
from gardu_server.core.settings import Settings
from gardu_server.identity.permissions import scoped
from gardu_server.storage.models import Allowance, Chunk, Code, Space, Volume

GB = 10**9
KINDS: tuple[AllowanceKind, ...] = get_args(AllowanceKind)
Allowances = Mapping[AllowanceKind, Allowance]


def default_bytes(settings: Settings, kind: AllowanceKind) -> int:
    by_kind_gb = {
        "code": settings.free_code_gb,
        "outputs": settings.free_outputs_gb,
        "checkpoints": settings.free_checkpoints_gb,
    }
    return round(by_kind_gb[kind] * GB)


def granted_bytes(settings: Settings, allowance: Allowance) -> int:
    """What an admin or the settings give now. The meter takes up a new setting at midnight."""
    if allowance.override_bytes is not None:
        return allowance.override_bytes
    return default_bytes(settings, allowance.kind)


def of_org(tx: Tx, org_id: str) -> Allowances:
    """One of each kind. Those that have never been used are not in the session."""
    found = {allowance.kind: allowance for allowance in tx.scalars(scoped(Allowance, org_id))}
    return {kind: found.get(kind) or _unused(tx, org_id, kind) for kind in KINDS}


def _unused(tx: Tx, org_id: str, kind: AllowanceKind) -> Allowance:
    return Allowance(
        org_id=org_id,
        kind=kind,
        stored_bytes=0,
        free_bytes=default_bytes(tx.settings, kind),
        byte_seconds="0",
        is_announced=False,
    )


def count_stored(tx: Tx, org_id: str) -> dict[AllowanceKind, int]:
    """From the files' own rows, which is slow."""
    code = select(func.sum(Code.size_bytes)).filter_by(org_id=org_id)
    outputs = select(func.sum(Volume.size_bytes)).filter_by(org_id=org_id)
    outputs = outputs.where(Volume.outputs_job_id.is_not(None))
    checkpoints = select(func.sum(Chunk.size_bytes)).join(Space).where(Chunk.uses > 0)
    checkpoints = checkpoints.filter_by(org_id=org_id, is_billed=False, holds_outputs=False)
    return {
        "code": int(tx.scalar(code) or 0),
        "outputs": int(tx.scalar(outputs) or 0),
        "checkpoints": int(tx.scalar(checkpoints) or 0),
    }
