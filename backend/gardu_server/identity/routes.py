from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from gardu.messages import Message
from gardu.models import (
    ApiKey,
    AuditEntry,
    Identity,
    Invitation,
    Member,
    NewApiKey,
    NewOrg,
    Org,
    Page,
    Project,
    Role,
    Secret,
)
from gardu.protocol.agent import SHORTEST_MASKED_BYTES
from gardu.spec.fields import Email, Input, Name, Slug, Text, fold_case
from gardu.spec.job import SecretName
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity import accounts, audit, keys, secrets, users
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, admin_router, customer_router
from gardu_server.identity.login import invitations

router = customer_router("accounts")
secrets_router = customer_router("secrets")
admin = admin_router()
ROUTERS = router, secrets_router, admin


class OrgIn(Input):
    name: Name
    owner_email: Email | None = None


class RoleIn(Input):
    role: Annotated[Role, BeforeValidator(fold_case)]


class MemberIn(RoleIn):
    name: Name
    email: Email | None = None


class ProjectIn(Input):
    name: Slug


class KeyNameIn(Input):
    name: Name


def _maskable(value: str) -> str:
    lines = f"{value}\n".encode().splitlines()
    if max(len(line.strip()) for line in lines) < SHORTEST_MASKED_BYTES:
        raise ValueError(Message("identity.secret_too_short", length=SHORTEST_MASKED_BYTES))
    return value


class SecretIn(Input):
    value: Annotated[Text, Field(max_length=16_384, repr=False), AfterValidator(_maskable)]


@router.get("/me")
def get_identity(platform: CurrentPlatform, caller: CurrentCaller) -> Identity:
    with platform.read() as tx:
        return accounts.identify(tx, caller)


@router.get("/projects")
def list_projects(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[Project]:
    with platform.read() as tx:
        return page(accounts.list_projects(tx, caller, paging), Project)


@router.post("/projects", status_code=201)
def create_project(body: ProjectIn, caller: CurrentCaller, idempotency: IdempotencyKey) -> Project:
    return idempotency.run(Project, body, lambda tx: accounts.create_project(tx, caller, body.name))


@router.get("/members")
def list_members(platform: CurrentPlatform, caller: CurrentCaller, paging: Paging) -> Page[Member]:
    with platform.read() as tx:
        return page(accounts.list_members(tx, caller, paging), Member)


@router.post("/members", status_code=201)
def add_member(body: MemberIn, caller: CurrentCaller, idempotency: IdempotencyKey) -> Member:
    return idempotency.run(
        Member,
        body,
        lambda tx: accounts.add_member(tx, caller, body.name, body.role, body.email),
    )


@router.put("/members/{member_id}/role")
def set_role(
    member_id: str, body: RoleIn, platform: CurrentPlatform, caller: CurrentCaller
) -> Member:
    with platform.write() as tx:
        return Member.model_validate(accounts.set_role(tx, caller, member_id, body.role))


@router.delete("/members/{member_id}")
def remove_member(member_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Member:
    """Remove a member and revoke their keys. Their jobs go on."""
    with platform.write() as tx:
        return Member.model_validate(accounts.remove_member(tx, caller, member_id))


@router.get("/keys")
def list_keys(platform: CurrentPlatform, caller: CurrentCaller, paging: Paging) -> Page[ApiKey]:
    """The caller's own keys; for an owner, everyone's."""
    with platform.read() as tx:
        return page(keys.list_own(tx, caller, paging), ApiKey)


@router.delete("/keys/{key_id}")
def revoke_key(key_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> ApiKey:
    with platform.write() as tx:
        return ApiKey.model_validate(keys.revoke(tx, caller, key_id))


@admin.post("/orgs", status_code=201)
def create_org(body: OrgIn, caller: CurrentCaller, idempotency: IdempotencyKey) -> NewOrg:
    return idempotency.run(
        NewOrg,
        body,
        lambda tx: accounts.create_org(tx, caller, body.name, body.owner_email),
    )


@admin.get("/orgs")
def list_orgs(platform: CurrentPlatform, caller: CurrentCaller, paging: Paging) -> Page[Org]:
    with platform.read() as tx:
        return page(accounts.list_orgs(tx, caller, paging), Org)


@admin.post("/orgs/{org_id}/keys", status_code=201)
def create_owner_key(
    org_id: str, body: KeyNameIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> NewApiKey:
    """A new key for the organisation's first owner, for when theirs are lost."""
    return idempotency.run(
        NewApiKey, body, lambda tx: accounts.create_owner_key(tx, caller, org_id, body.name)
    )


@admin.get("/keys")
def list_admin_keys(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[ApiKey]:
    with platform.read() as tx:
        return page(keys.list_admins(tx, caller, paging), ApiKey)


@admin.post("/keys", status_code=201)
def create_admin_key(
    body: KeyNameIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> NewApiKey:
    return idempotency.run(NewApiKey, body, lambda tx: keys.create_admin(tx, caller, body.name))


@admin.delete("/keys/{key_id}")
def revoke_any_key(key_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> ApiKey:
    with platform.write() as tx:
        return ApiKey.model_validate(keys.revoke_any(tx, caller, key_id))


@router.get("/audit-log")
def list_audit_log(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[AuditEntry]:
    with platform.read() as tx:
        return page(audit.list_own(tx, caller, paging), AuditEntry)


@admin.get("/audit-log")
def list_whole_audit_log(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging, org_id: str | None = None
) -> Page[AuditEntry]:
    with platform.read() as tx:
        return page(audit.list_all(tx, caller, org_id, paging), AuditEntry)


@router.post("/invitations", status_code=201)
def invite_member(
    body: invitations.MemberInvitationIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> Invitation:
    """Add a member, and email them a link to the dashboard. A second one replaces the first."""
    return idempotency.run(Invitation, body, lambda tx: invitations.invite_member(tx, caller, body))


@admin.post("/invitations", status_code=201)
def invite_owner_or_admin(
    body: invitations.AdminInvitationIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> Invitation:
    return idempotency.run(
        Invitation, body, lambda tx: invitations.invite_owner_or_admin(tx, caller, body)
    )


@admin.delete("/admins/{user_id}", status_code=204)
def remove_admin(user_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> None:
    """The person is no platform admin any more. Admin keys that they made stay."""
    with platform.write() as tx:
        users.remove_admin(tx, caller, user_id)
        invitations.withdraw_admins(tx, caller, users.get(tx, user_id).email)


@secrets_router.put("/secrets/{secret_name}")
def set_secret(
    secret_name: SecretName, body: SecretIn, platform: CurrentPlatform, caller: CurrentCaller
) -> Secret:
    """Store a value or replace it. No route returns it."""
    with platform.write() as tx:
        return Secret.model_validate(secrets.put(tx, caller, secret_name, body.value))


@secrets_router.get("/secrets")
def list_secrets(platform: CurrentPlatform, caller: CurrentCaller, paging: Paging) -> Page[Secret]:
    with platform.read() as tx:
        return page(secrets.list_own(tx, caller, paging), Secret)


@secrets_router.delete("/secrets/{secret_name}")
def delete_secret(secret_name: Name, platform: CurrentPlatform, caller: CurrentCaller) -> Secret:
    with platform.write() as tx:
        return Secret.model_validate(secrets.delete(tx, caller, secret_name))
