"""Inviting a member or an admin. The link goes only to their address, which proves it theirs."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from gardu.models import Invitation, Language, Role
from gardu.spec.fields import Email, Input, Name, fold_case
from gardu_server.core import smtp
from gardu_server.core.platform import Tx
from gardu_server.identity import accounts, audit, users
from gardu_server.identity.login import links, throttle
from gardu_server.identity.login.links import Grant, Purpose
from gardu_server.identity.permissions import Caller, Permission, org_for_admin


class _InvitationIn(Input):
    email: Email
    language: Annotated[Language, BeforeValidator(fold_case)] = "id"


class MemberInvitationIn(_InvitationIn):
    name: Name | None = None
    role: Annotated[Role, BeforeValidator(fold_case)] = "member"


class AdminInvitationIn(_InvitationIn):
    org_id: Name | None = Field(None, description="As its owner. Left out, as a platform admin.")


def invite_member(tx: Tx, caller: Caller, wanted: MemberInvitationIn) -> Invitation:
    return _invite(tx, caller, caller.require(Permission.MANAGE), wanted, wanted.name, wanted.role)


def invite_owner_or_admin(tx: Tx, caller: Caller, wanted: AdminInvitationIn) -> Invitation:
    caller.require_admin()
    org_id = wanted.org_id and org_for_admin(tx, caller, wanted.org_id)
    return _invite(tx, caller, org_id, wanted, None, "owner")


def _invite(
    tx: Tx, caller: Caller, org_id: str | None, wanted: _InvitationIn, name: str | None, role: str
) -> Invitation:
    """With no organisation, for a platform admin."""
    email = wanted.email
    links.public_url(tx.settings)
    smtp.require_deliverable(email)
    grant = Grant(Purpose.ADMIN_INVITATION, email)
    if org_id:
        member = accounts.member_to_invite(tx, caller, org_id, email, name, role)
        grant = Grant(Purpose.INVITATION, email, None, member.id, org_id)
    throttle.count_in(tx, throttle.MAIL_FROM, caller.org_id or "admin")
    throttle.count_in(tx, throttle.MAIL_TO, f"{org_id} {email}")
    audit.record(tx, caller.actor, "invitation.sent", org_id, grant.member_id or "admin")
    links.queue_email(tx, grant, wanted.language)
    return Invitation(email=email, expires_at=tx.now + links.LIFETIMES[Purpose(grant.purpose)])


def accept(tx: Tx, person: users.Person, grant: Grant) -> str | None:
    """Returns the organisation that was joined."""
    if grant.member_id:
        return users.join(tx, person, grant.member_id)
    users.set_admin(tx, person.id, person.id, is_admin=True)
    return None


def of_admins(tx: Tx, caller: Caller) -> list[Invitation]:
    """Those that can still be accepted."""
    caller.require_admin()
    return list(map(Invitation.model_validate, links.list_pending(tx, Purpose.ADMIN_INVITATION)))


def withdraw_admins(tx: Tx, caller: Caller, email: str | None) -> None:
    caller.require_admin()
    if links.withdraw(tx, purpose=Purpose.ADMIN_INVITATION, email=email):
        audit.record(tx, caller.actor, "invitation.withdrawn", None, "admin")
