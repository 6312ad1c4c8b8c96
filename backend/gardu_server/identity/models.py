from datetime import datetime

from sqlalchemy import JSON, ForeignKey, Index, LargeBinary, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from gardu_server.core.tables import Json, Key, Table


class Org(Table):
    __tablename__ = "orgs"

    id: Mapped[Key]
    name: Mapped[str]
    created_at: Mapped[datetime]
    erased_at: Mapped[datetime | None]
    time_zone: Mapped[str | None]  # Of its schedules. None is the operator's.


class Project(Table):
    __tablename__ = "projects"
    __table_args__ = (UniqueConstraint("org_id", "name"),)

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"))
    name: Mapped[str]
    created_at: Mapped[datetime]


class User(Table):
    """A person who signs in to the dashboard. `login/` keeps how they prove it."""

    __tablename__ = "users"

    id: Mapped[Key]
    email: Mapped[str | None] = mapped_column(unique=True)  # Proved by a link or a provider.
    name: Mapped[str]
    is_admin: Mapped[bool] = mapped_column(default=False)
    created_at: Mapped[datetime]


class Member(Table):
    __tablename__ = "members"

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"), index=True)
    name: Mapped[str]
    email: Mapped[str | None]
    role: Mapped[str]
    user_id: Mapped[str | None] = mapped_column(ForeignKey("users.id"), index=True)
    created_at: Mapped[datetime]
    removed_at: Mapped[datetime | None]
    invited_at: Mapped[datetime | None]  # If an invitation made this member.

    @property
    def is_invited(self) -> bool:
        """Until they accept, they are listed and can do nothing."""
        return self.invited_at is not None and self.user_id is None


NOT_INVITED = Member.invited_at.is_(None) | Member.user_id.is_not(None)


class ApiKey(Table):
    """A member's key, or, with no organisation, a platform admin's."""

    __tablename__ = "api_keys"

    id: Mapped[Key]
    org_id: Mapped[str | None] = mapped_column(ForeignKey("orgs.id"), index=True)
    member_id: Mapped[str | None] = mapped_column(ForeignKey("members.id"))
    name: Mapped[str]
    prefix: Mapped[str]
    secret_hash: Mapped[str] = mapped_column(unique=True)
    # With any of these three, it can only call models.
    endpoint: Mapped[str | None]
    requests_per_minute: Mapped[int | None]
    tokens_per_minute: Mapped[int | None]
    created_at: Mapped[datetime]
    revoked_at: Mapped[datetime | None]
    # With these two it is a browser's session, which no list of keys shows.
    user_id: Mapped[str | None] = mapped_column(ForeignKey("users.id"), index=True)
    expires_at: Mapped[datetime | None]


class Secret(Table):
    __tablename__ = "secrets"

    org_id: Mapped[Key] = mapped_column(ForeignKey("orgs.id"))
    name: Mapped[Key]
    sealed: Mapped[bytes] = mapped_column(LargeBinary)
    updated_at: Mapped[datetime]


class AuditEntry(Table):
    """Triggers refuse any UPDATE or DELETE."""

    __tablename__ = "audit_log"
    __table_args__ = (Index(None, "org_id", "id"),)

    id: Mapped[Key]
    at: Mapped[datetime]
    actor: Mapped[str]
    action: Mapped[str]
    org_id: Mapped[str | None]
    subject: Mapped[str]
    details: Mapped[Json]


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
