"""What protections, processors and memory a node has, and what a job asks for."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def _flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false())


def upgrade() -> None:
    op.add_column("nodes", sa.Column("allocatable_millicpus", sa.BigInteger(), nullable=True))
    op.add_column("nodes", sa.Column("allocatable_memory_mib", sa.BigInteger(), nullable=True))
    op.add_column("nodes", sa.Column("missing_protections", sa.JSON(), nullable=True))
    op.add_column("nodes", _flag("is_protected"))
    op.add_column("nodes", _flag("has_gang_network"))
    op.add_column("pools", _flag("is_for_first_org"))
    op.add_column("pools", sa.Column("first_org_id", sa.Text(), nullable=True))
    op.add_column("jobs", sa.Column("millicpus", sa.BigInteger(), nullable=True))
    op.add_column("jobs", sa.Column("memory_mib", sa.BigInteger(), nullable=True))
