"""Which rows are an organisation's, and what its erasure does to each table."""

from typing import Any

from sqlalchemy import ColumnElement, Table, select

from gardu.spec.job import JobSpec
from gardu_server.ops.schema import metadata

ERASED = "erased"
# Accounting records, which tax law requires, and figures with no personal data.
KEPT = {
    *("ledger", "usage_records", "storage_charges", "token_records", "documents", "statements"),
    *("sales", "payments", "top_ups", "wallets", "grants", "holds", "storage_accounts"),
    *("token_accounts", "quotas", "recent_use", "spaces", "replicas", "shared_models", "claims"),
    *("gpu_totals", "gpu_samples", "endpoint_minutes", "dependencies", "pool_leftovers"),
    *("storage_allowances", "delivering", "cpu_claims"),
}
DELETED = {
    *("api_keys", "key_paces", "links", "billing_profiles", "idempotency_keys", "projects"),
    *("budgets", "quota_shares", "quota_requests", "secrets", "webhooks", "deliveries", "mails"),
    *("undelivered", "org_networks"),
    *("unused_blobs", "mirrors", "volume_writers", "packs"),
    *("code", "log_chunks", "log_heads", "job_events", "forecasts"),
    *("volume_transfers", "fetched_chunks"),
    *("schedules", "schedule_runs"),
    *("volume_files", "snapshots", "pins", "chunks", "unconfirmed"),
}
# Accounting records refer to these rows, so they stay, with their text overwritten.
BLANKED: dict[str, dict[str, Any]] = {
    "orgs": {"name": "Erased"},
    "members": {"name": "Erased", "email": None, "user_id": None},
    "jobs": {
        "spec": JobSpec(command=ERASED, gpu_type=ERASED).model_dump(exclude={"sweep"}),
        "service": None,
        "software": None,
        "pinned_packages": None,
        "reason_message": None,
    },
    "attempts": {"reason_message": None},
    "seats": {"progress": None, "curve": [], "metric_curves": None, "metric_summaries": None},
    "meters": {"job_name": ERASED, "project": ERASED, "labels": "{}"},
    "sweeps": {"name": ERASED, "grid": {}},
    "endpoints": {"spec": {}, "blueprint": {}, "fallback": None, "failure": None},
    "volumes": {"name": None, "review_at": None},
    "reservations": {"note": ""},
    "refunds": {"note": ""},
    "audit_log": {"subject": ERASED, "details": {}},
}
# A person may belong to several organisations, so these go only with the last one.
USER_TABLES = "credentials", "users"


def rows_of(table: Table, org_id: str) -> ColumnElement[bool] | None:
    """None for a table that is the platform's own."""
    tables = metadata().tables
    if table.name == "orgs":
        return table.c.id == org_id
    if table.name == "idempotency_keys":
        return table.c.owner == org_id
    if "org_id" in table.c:
        return table.c.org_id == org_id
    if table.name == "users":
        return table.c.id.in_(select(tables["members"].c.user_id).filter_by(org_id=org_id))
    links = [(key.parent, key.column) for column in table.c for key in column.foreign_keys]
    if table.name == "gpu_samples":
        links = [(table.c.job_id, tables["jobs"].c.id)]
    for own, parent in links:
        is_parent_own = rows_of(parent.table, org_id)
        if is_parent_own is not None:
            return own.in_(select(parent).where(is_parent_own))
    return None
