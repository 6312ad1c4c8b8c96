"""Why a top-up is unpaid, and the order of one that was paid under another's."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("top_ups", sa.Column("reason", sa.Text(), nullable=True))
    op.add_column("top_ups", sa.Column("order_id", sa.Text(), nullable=True))
    op.create_index(op.f("ix_top_ups_order_id"), "top_ups", ["order_id"])
