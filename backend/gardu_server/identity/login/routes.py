from typing import Annotated

from pydantic import BeforeValidator, Field

from gardu.models import Invitation, Language, Role
from gardu.spec.fields import Email, Input, Name, fold_case
from gardu_server.core.platform import Tx
from gardu_server.http.routing import CurrentPlatform
from gardu_server.identity import users
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, admin_router, customer_router
from gardu_server.identity.login import invitations
from gardu_server.identity.permissions import Permission, org_for_admin

router = customer_router("accounts")
admin = admin_router()


class _InvitationIn(Input):
    email: Email
    language: Annotated[Language, BeforeValidator(fold_case)] = "id"


class MemberInvitationIn(_InvitationIn):
    name: Name | None = None
    role: Annotated[Role, BeforeValidator(fold_case)] = "member"


class AdminInvitationIn(_InvitationIn):
    org_id: Name | None = Field(None, description="As its owner. Left out, as a platform admin.")


@router.post("/invitations", status_code=201)
def invite_member(
    body: MemberInvitationIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> Invitation:
    """Add a member, and email them a link to the dashboard. A second one replaces the first."""
    org_id = caller.require(Permission.MANAGE)

    def invite(tx: Tx) -> Invitation:
        return invitations.invite(
            tx, caller, org_id, body.email, body.name, body.role, body.language
        )

    return idempotency.run(Invitation, body, invite)


@admin.post("/invitations", status_code=201)
def invite_owner_or_admin(
    body: AdminInvitationIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> Invitation:
    def invite(tx: Tx) -> Invitation:
        org_id = body.org_id and org_for_admin(tx, caller, body.org_id)
        return invitations.invite(tx, caller, org_id, body.email, None, "owner", body.language)

    return idempotency.run(Invitation, body, invite)


@admin.delete("/admins/{user_id}", status_code=204)
def remove_admin(user_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> None:
    """The person is no platform admin any more. Admin keys that they made stay."""
    with platform.write() as tx:
        users.remove_admin(tx, caller, user_id)
        invitations.withdraw_admins(tx, caller, users.get(tx, user_id).email)
