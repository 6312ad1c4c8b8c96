"""Whether a wallet is behind with its storage charges."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column(
        "wallets",
        sa.Column("owes_for_storage", sa.Boolean(), nullable=False, server_default=sa.false()),
    )
