"""Metrics, backup, export and erasure. This package alone works on every table."""

PUBLIC_MODULES = (
    "backup.access_holds",
    "backup.backups",
    "backup.recovery",
    "org_data",
    "key_rotation",
    "monitoring",
    "reconciliation",
    "routes",
    "schema",
)
