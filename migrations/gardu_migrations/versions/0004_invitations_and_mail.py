"""Invitations that wait, emails that wait, and answers that are shown once."""

from datetime import timedelta

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_ONE_REQUEST = timedelta(seconds=5)


def upgrade() -> None:
    op.add_column("members", sa.Column("invited_at", sa.DateTime(timezone=True), nullable=True))
    _mark_invited_members()
    op.add_column("links", sa.Column("language", sa.Text(), nullable=True))
    op.add_column("links", sa.Column("tries", sa.BigInteger(), nullable=False, server_default="0"))
    op.add_column("links", sa.Column("next_try_at", sa.DateTime(timezone=True), nullable=True))
    op.create_index("ix_links_next_try_at", "links", ["next_try_at"], unique=False)
    op.create_table(
        "flashes",
        sa.Column("id_hash", sa.Text(), nullable=False),
        sa.Column("answer", sa.LargeBinary(), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("id_hash", name="pk_flashes"),
    )


def _mark_invited_members() -> None:
    """An invitation made a member if it was sent as they were added. One with a key is in use."""
    moment = sa.DateTime(timezone=True)
    members = sa.table(
        "members",
        *map(sa.column, ("id", "user_id", "invited_at")),
        sa.column("created_at", moment),
    )
    log = sa.table("audit_log", sa.column("action"), sa.column("subject"), sa.column("at", moment))
    keys = sa.table("api_keys", sa.column("member_id"), sa.column("revoked_at"))
    has_key = sa.exists().where(keys.c.member_id == members.c.id, keys.c.revoked_at.is_(None))
    invitations = (
        sa.select(members.c.id, members.c.created_at, log.c.at)
        .join_from(members, log, log.c.subject == members.c.id)
        .where(log.c.action == "invitation.sent", members.c.user_id.is_(None), ~has_key)
    )
    connection = op.get_bind()
    for member_id, added_at, sent_at in connection.execute(invitations).all():
        if sent_at - added_at <= _ONE_REQUEST:
            member = members.update().where(members.c.id == member_id)
            connection.execute(member.values(invited_at=members.c.created_at))
