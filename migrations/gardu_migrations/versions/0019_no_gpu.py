"""Jobs with no GPU: their price, their quota, and the nodes that they use."""

import sqlalchemy as sa
from alembic import op

revision = "0019"
down_revision = "0018"


def upgrade() -> None:
    op.create_table(
        "cpu_prices",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("price_idr_per_cpu_hour", sa.BigInteger(), nullable=False),
        sa.Column("price_idr_per_gib_hour", sa.BigInteger(), nullable=False),
        sa.Column("is_withdrawn", sa.Boolean(), nullable=False),
    )
    op.create_table(
        "cpu_claims",
        sa.Column("attempt_id", sa.Text(), sa.ForeignKey("attempts.id"), primary_key=True),
        sa.Column("node_id", sa.Text(), sa.ForeignKey("nodes.id"), primary_key=True),
    )
    op.add_column("quotas", sa.Column("max_cpus", sa.BigInteger(), nullable=True))
    for name in ("spare_millicpus", "spare_memory_mib"):
        op.add_column("nodes", sa.Column(name, sa.BigInteger(), nullable=True))
    for table, name in (
        ("jobs", "cpu_idr_per_hour"),
        ("jobs", "list_cpu_idr_per_hour"),
        ("meters", "cpu_idr_per_hour"),
        ("meters", "list_cpu_idr_per_hour"),
        ("meters", "millicpus"),
    ):
        op.add_column(table, sa.Column(name, sa.BigInteger(), nullable=False, server_default="0"))
