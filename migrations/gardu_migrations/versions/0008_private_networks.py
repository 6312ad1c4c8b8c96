"""Gangs' private networks, and what jobs may reach outside them."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def _flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false())


def upgrade() -> None:
    op.create_table(
        "org_networks",
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("outbound_enabled", sa.Boolean(), nullable=False),
        sa.Column("mail_allowed", sa.Boolean(), nullable=False),
        sa.Column("max_mbit_per_s", sa.BigInteger(), nullable=True),
        sa.Column("max_gb_per_job", sa.Double(), nullable=True),
        sa.Column("rdma_pkey", sa.BigInteger(), nullable=True),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_org_networks_org_id"),
        sa.PrimaryKeyConstraint("org_id", name="pk_org_networks"),
        sa.UniqueConstraint("rdma_pkey", name="uq_org_networks_rdma_pkey"),
    )
    op.add_column("pools", sa.Column("allowed_destinations", sa.JSON(), nullable=True))
    op.add_column("nodes", _flag("has_network"))
    op.add_column("jobs", sa.Column("max_mbit_per_s", sa.BigInteger(), nullable=True))
    op.add_column("attempts", sa.Column("network_key", sa.Text(), nullable=True))
    op.add_column("attempts", _flag("has_private_network"))
    op.add_column("seats", sa.Column("address", sa.Text(), nullable=True))
    op.add_column("seats", _flag("has_joined_gang"))
    op.add_column("seats", sa.Column("outbound_bytes", sa.BigInteger(), nullable=True))
