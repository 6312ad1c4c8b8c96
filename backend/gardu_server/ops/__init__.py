"""Metrics, backup, export and erasure. This package alone works on every table."""

PUBLIC_MODULES = (
    "backup.access_holds",
    "backup.backups",
    "backup.recovery",
    "erasure",
    "key_rotation",
    "monitoring",
    "org_export",
    "reconciliation",
    "routes",
    "schema",
)
