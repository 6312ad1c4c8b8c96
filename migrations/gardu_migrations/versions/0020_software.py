"""The versions that a job has run with."""

import sqlalchemy as sa
from alembic import op

revision = "0020"
down_revision = "0019"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("software", sa.JSON(), nullable=True))
    op.add_column("jobs", sa.Column("pinned_packages", sa.JSON(), nullable=True))
