"""How the nodes of a gang reach each other's SSH servers."""

import sqlalchemy as sa
from alembic import op

revision = "0018"
down_revision = "0017"


def upgrade() -> None:
    op.add_column("attempts", sa.Column("ssh_key", sa.Text(), nullable=True))
    op.add_column("seats", sa.Column("ssh_port", sa.BigInteger(), nullable=True))
