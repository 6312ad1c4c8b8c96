"""How long each node's part of an attempt has shown no life."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("seats", sa.Column("quiet_ms", sa.BigInteger(), nullable=True))
