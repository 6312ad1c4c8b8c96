"""A job's named metrics."""

import sqlalchemy as sa
from alembic import op

revision = "0017"
down_revision = "0016"


def upgrade() -> None:
    for name in ("metric_curves", "metric_summaries"):
        op.add_column("seats", sa.Column(name, sa.JSON(none_as_null=True), nullable=True))
