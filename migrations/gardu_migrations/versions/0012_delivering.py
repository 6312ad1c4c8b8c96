"""Attempts that give up their GPUs while they deliver their files, and how far they have come."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.create_table(
        "delivering",
        sa.Column("attempt_id", sa.Text(), sa.ForeignKey("attempts.id"), primary_key=True),
        sa.Column("node_id", sa.Text(), sa.ForeignKey("nodes.id"), primary_key=True),
    )
    op.add_column("attempts", sa.Column("freed_at", sa.DateTime(timezone=True), nullable=True))
    op.add_column("seats", sa.Column("delivery", sa.JSON(), nullable=True))
    op.add_column(
        "seats", sa.Column("crowds_disk", sa.Boolean(), nullable=False, server_default=sa.false())
    )
