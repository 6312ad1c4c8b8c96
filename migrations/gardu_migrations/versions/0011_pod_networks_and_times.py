"""The check of a Kubernetes pool's network, and attempts that are billed by their pods' times."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def _flag(name: str, *, is_set: bool = False) -> sa.Column[bool]:
    default = sa.true() if is_set else sa.false()
    return sa.Column(name, sa.Boolean(), nullable=False, server_default=default)


def upgrade() -> None:
    op.add_column("pools", _flag("is_network_checked"))
    op.add_column("pools", sa.Column("network_problem", sa.Text(), nullable=True))
    op.add_column("pools", sa.Column("network_check_id", sa.Text(), nullable=True))
    op.add_column("allocations", _flag("is_admitted", is_set=True))
    op.add_column("attempts", sa.Column("pods_ms", sa.BigInteger(), nullable=True))
    op.add_column("attempts", sa.Column("pods_seen_at", sa.DateTime(timezone=True), nullable=True))
    op.add_column(
        "attempts", sa.Column("pods_deleted_at", sa.DateTime(timezone=True), nullable=True)
    )
    op.add_column("attempts", _flag("is_disrupted"))
