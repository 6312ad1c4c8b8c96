"""Imports, exports and copies of volumes' files."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def _refers(table: str, column: str, target: str) -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint([column], [target], name=f"fk_{table}_{column}")


def upgrade() -> None:
    op.create_table(
        "volume_transfers",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("target", sa.Text(), nullable=False),
        sa.Column("source_volume_id", sa.Text(), nullable=True),
        sa.Column("target_volume_id", sa.Text(), nullable=True),
        sa.Column("options", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("sealed_url", sa.LargeBinary(), nullable=True),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("reason_code", sa.Text(), nullable=True),
        sa.Column("reason_message", sa.Text(), nullable=True),
        sa.Column("files", sa.BigInteger(), nullable=True),
        sa.Column("size_bytes", sa.BigInteger(), nullable=True),
        sa.Column("done_files", sa.BigInteger(), nullable=False),
        sa.Column("done_bytes", sa.BigInteger(), nullable=False),
        sa.Column("moved_bytes", sa.BigInteger(), nullable=False),
        sa.Column("skipped_links", sa.BigInteger(), nullable=False),
        sa.Column("multipart_upload", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("lease_token", sa.Text(), nullable=True),
        sa.Column("due_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("finished_at", sa.DateTime(timezone=True), nullable=True),
        _refers("volume_transfers", "org_id", "orgs.id"),
        _refers("volume_transfers", "source_volume_id", "volumes.id"),
        _refers("volume_transfers", "target_volume_id", "volumes.id"),
        sa.PrimaryKeyConstraint("id", name="pk_volume_transfers"),
    )
    op.create_index("ix_volume_transfers_org_id_id", "volume_transfers", ["org_id", "id"])
    op.create_index("ix_volume_transfers_due_at", "volume_transfers", ["due_at"])
    op.create_index("ix_volume_transfers_finished_at", "volume_transfers", ["finished_at"])
    op.create_table(
        "fetched_chunks",
        sa.Column("volume_id", sa.Text(), nullable=False),
        sa.Column("stamp", sa.Text(), nullable=False),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        _refers("fetched_chunks", "volume_id", "volumes.id"),
        sa.PrimaryKeyConstraint("volume_id", "stamp", "number", name="pk_fetched_chunks"),
    )
    op.create_index("ix_fetched_chunks_created_at", "fetched_chunks", ["created_at"])
