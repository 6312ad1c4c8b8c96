from datetime import datetime

from sqlalchemy import JSON, ForeignKey, LargeBinary
from sqlalchemy.orm import Mapped, mapped_column

from gardu_server.core.tables import Key, Table


class Credential(Table):
    __tablename__ = "credentials"

    user_id: Mapped[Key] = mapped_column(ForeignKey("users.id"))
    password_hash: Mapped[str | None]
    sealed_totp: Mapped[bytes | None] = mapped_column(LargeBinary)
    last_totp_step: Mapped[int] = mapped_column(default=0)  # So that a code works once.
    recovery_hashes: Mapped[list[str]] = mapped_column(JSON, default=list)
    oidc_identity: Mapped[str | None] = mapped_column(unique=True)  # The issuer and the subject.


class Link(Table):
    """It works once. Its token is never stored."""

    __tablename__ = "links"

    token_hash: Mapped[Key]
    purpose: Mapped[str]
    email: Mapped[str | None] = mapped_column(index=True)
    user_id: Mapped[str | None] = mapped_column(ForeignKey("users.id"))
    member_id: Mapped[str | None] = mapped_column(ForeignKey("members.id"))
    org_id: Mapped[str | None] = mapped_column(ForeignKey("orgs.id"))
    expires_at: Mapped[datetime] = mapped_column(index=True)
    # Of the email that carries it.
    language: Mapped[str | None]
    tries: Mapped[int] = mapped_column(default=0, server_default="0")
    next_try_at: Mapped[datetime | None] = mapped_column(index=True)


class Flash(Table):
    """A form's answer, on its way to the one page that shows it."""

    __tablename__ = "flashes"

    id_hash: Mapped[Key]
    answer: Mapped[bytes | None] = mapped_column(LargeBinary)  # Encrypted. None once it is shown.
    created_at: Mapped[datetime]


class ThrottleCounter(Table):
    __tablename__ = "tries"

    subject_hash: Mapped[Key]
    count: Mapped[int]
    ends_at: Mapped[datetime] = mapped_column(index=True)
