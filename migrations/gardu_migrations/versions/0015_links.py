"""Whether somebody has asked to get into a node of an attempt."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.add_column(
        "seats", sa.Column("needs_links", sa.Boolean(), nullable=False, server_default=sa.false())
    )
