"""Undelivered files, the totals of outputs, and the mount that holds a job's checkpoints."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    _add_mounts()
    _add_undelivered_files()
    _add_output_totals()


def _flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false())


def _add_mounts() -> None:
    for table in ("nodes", "jobs", "attempts"):
        op.add_column(table, sa.Column("mount_id", sa.Text()))
    op.add_column("seats", _flag("has_checkpoints"))
    # Which mount these saved on was not recorded, and the empty id stands for any.
    op.execute(
        "UPDATE jobs SET mount_id = '' WHERE id IN (SELECT job_id FROM attempts JOIN seats "
        "ON attempt_id = attempts.id WHERE NOT stores_checkpoints AND snapshot_ms IS NOT NULL)"
    )


def _add_undelivered_files() -> None:
    op.add_column("nodes", sa.Column("keeps_files_until", sa.DateTime(timezone=True)))
    op.add_column("seats", _flag("has_undelivered"))
    op.add_column("seats", sa.Column("delivered_bytes", sa.BigInteger()))
    op.create_table(
        "undelivered",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("org_id", sa.Text(), sa.ForeignKey("orgs.id"), nullable=False),
        sa.Column("job_id", sa.Text(), sa.ForeignKey("jobs.id"), nullable=False, index=True),
        sa.Column("attempt_id", sa.Text(), sa.ForeignKey("attempts.id"), nullable=False),
        sa.Column("attempt", sa.BigInteger(), nullable=False),
        sa.Column("node_rank", sa.BigInteger(), nullable=False),
        sa.Column("agent_id", sa.Text(), nullable=False),
        sa.Column("node", sa.Text(), nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False, index=True),
        sa.Column("extensible_until", sa.DateTime(timezone=True), nullable=False),
        sa.Column("fetch_id", sa.Text()),
        sa.Column("skip_files", sa.BigInteger(), nullable=False),
    )


def _add_output_totals() -> None:
    op.add_column("outputs", _flag("is_from_job_folder"))
    op.add_column("outputs", sa.Column("attempt", sa.BigInteger()))
    op.create_index("ix_outputs_job_id_id", "outputs", ["job_id", "id"])
    op.create_table(
        "output_totals",
        sa.Column("job_id", sa.Text(), sa.ForeignKey("jobs.id"), primary_key=True),
        sa.Column("files", sa.BigInteger(), nullable=False),
        sa.Column("size_bytes", sa.BigInteger(), nullable=False),
    )
    op.execute(
        "INSERT INTO output_totals (job_id, files, size_bytes) "
        "SELECT job_id, count(*), sum(size_bytes) FROM outputs GROUP BY job_id"
    )
