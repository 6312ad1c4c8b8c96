"""Free allowances for code, outputs and checkpoints, and what deleting them needs."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    _add_allowances()
    _add_unused_blobs()
    _add_mounted_checkpoints()


def _flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean(), nullable=False)


def _add_allowances() -> None:
    op.create_table(
        "storage_allowances",
        sa.Column("org_id", sa.Text(), sa.ForeignKey("orgs.id"), primary_key=True),
        sa.Column("kind", sa.Text(), primary_key=True),
        sa.Column("stored_bytes", sa.BigInteger(), nullable=False),
        sa.Column("free_bytes", sa.BigInteger(), index=True),
        sa.Column("override_bytes", sa.BigInteger()),
        sa.Column("byte_seconds", sa.Text(), nullable=False),
        _flag("is_announced"),
    )
    sums = {
        "code": "SELECT sum(size_bytes) FROM code WHERE org_id = orgs.id",
        "outputs": "SELECT sum(size_bytes) FROM outputs WHERE org_id = orgs.id",
        "checkpoints": "SELECT sum(stored_bytes) FROM spaces "
        "WHERE org_id = orgs.id AND NOT is_billed",
    }
    op.create_index("ix_outputs_org_id_sha256", "outputs", ["org_id", "sha256"])
    for kind, stored_bytes in sums.items():
        # With no `free_bytes`, nothing is billed until the new metering service has seen the row.
        op.execute(
            "INSERT INTO storage_allowances (org_id, kind, stored_bytes, byte_seconds, "
            f"is_announced) SELECT id, '{kind}', coalesce(({stored_bytes}), 0), '0', false "
            "FROM orgs WHERE erased_at IS NULL"
        )
        seconds = sa.Column(f"{kind}_byte_seconds", sa.Text(), nullable=False, server_default="0")
        op.add_column("storage_charges", seconds)


def _add_unused_blobs() -> None:
    op.create_table(
        "unused_blobs",
        sa.Column("org_id", sa.Text(), sa.ForeignKey("orgs.id"), primary_key=True),
        sa.Column("store", sa.Text(), primary_key=True),
        sa.Column("sha256", sa.Text(), primary_key=True),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False, index=True),
        _flag("is_deleting"),
    )


def _add_mounted_checkpoints() -> None:
    op.add_column("attempts", sa.Column("checkpoints_bytes", sa.BigInteger()))
    op.create_table(
        "mounted_checkpoints",
        sa.Column("job_id", sa.Text(), sa.ForeignKey("jobs.id"), primary_key=True),
        sa.Column("org_id", sa.Text(), sa.ForeignKey("orgs.id"), nullable=False, index=True),
        sa.Column("mount_id", sa.Text(), nullable=False),
        sa.Column("measured_bytes", sa.BigInteger(), nullable=False),
        sa.Column("size_bytes", sa.BigInteger(), nullable=False),
        _flag("is_deleted"),
        sa.Column("needs_node", sa.Boolean(), nullable=False, index=True),
    )
    # Any job that ran on a mount may have left files there, so nodes are asked to measure them.
    op.execute(
        "INSERT INTO mounted_checkpoints "
        "(job_id, org_id, mount_id, measured_bytes, size_bytes, is_deleted, needs_node) "
        "SELECT job_id, attempts.org_id, "
        "min(CASE WHEN agent_id = node_id THEN '' ELSE coalesce('pool:' || pool, '') END), "
        "0, 0, false, true FROM attempts JOIN orgs ON orgs.id = attempts.org_id "
        "JOIN seats ON seats.attempt_id = attempts.id JOIN nodes ON nodes.id = node_id "
        "WHERE NOT stores_checkpoints AND started_at IS NOT NULL AND erased_at IS NULL "
        "GROUP BY job_id, attempts.org_id"
    )
