"""A volume that is one member's."""

import sqlalchemy as sa
from alembic import op

revision = "0021"
down_revision = "0020"


def upgrade() -> None:
    op.add_column("volumes", sa.Column("private_member_id", sa.Text(), nullable=True))
