from typing import Annotated

from pydantic import BeforeValidator

from gardu import models as answers
from gardu.spec.fields import Email, Input, Name, Slug, fold_case
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity import accounts, keys
from gardu_server.identity.audit import service as audit
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, admin_router, customer_router

router = customer_router("accounts")
admin = admin_router()


class OrgIn(Input):
    name: Name
    owner_email: Email | None = None


class RoleIn(Input):
    role: Annotated[answers.Role, BeforeValidator(fold_case)]


class MemberIn(RoleIn):
    name: Name
    email: Email | None = None


class ProjectIn(Input):
    name: Slug


class KeyNameIn(Input):
    name: Name


@router.get("/me")
def get_identity(platform: CurrentPlatform, caller: CurrentCaller) -> answers.Identity:
    with platform.read() as tx:
        return accounts.identify(tx, caller)


@router.get("/projects")
def list_projects(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> answers.Page[answers.Project]:
    with platform.read() as tx:
        return page(accounts.list_projects(tx, caller, paging), answers.Project)


@router.post("/projects", status_code=201)
def create_project(
    body: ProjectIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> answers.Project:
    return idempotency.run(
        answers.Project, body, lambda tx: accounts.create_project(tx, caller, body.name)
    )


@router.get("/members")
def list_members(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> answers.Page[answers.Member]:
    with platform.read() as tx:
        return page(accounts.list_members(tx, caller, paging), answers.Member)


@router.post("/members", status_code=201)
def add_member(
    body: MemberIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> answers.Member:
    return idempotency.run(
        answers.Member,
        body,
        lambda tx: accounts.add_member(tx, caller, body.name, body.role, body.email),
    )


@router.put("/members/{member_id}/role")
def set_role(
    member_id: str, body: RoleIn, platform: CurrentPlatform, caller: CurrentCaller
) -> answers.Member:
    with platform.write() as tx:
        return answers.Member.model_validate(accounts.set_role(tx, caller, member_id, body.role))


@router.delete("/members/{member_id}")
def remove_member(
    member_id: str, platform: CurrentPlatform, caller: CurrentCaller
) -> answers.Member:
    """Remove a member and revoke their keys. Their jobs go on."""
    with platform.write() as tx:
        return answers.Member.model_validate(accounts.remove_member(tx, caller, member_id))


@router.get("/keys")
def list_keys(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> answers.Page[answers.ApiKey]:
    """The caller's own keys; for an owner, everyone's."""
    with platform.read() as tx:
        return page(keys.list_own(tx, caller, paging), answers.ApiKey)


@router.delete("/keys/{key_id}")
def revoke_key(key_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> answers.ApiKey:
    with platform.write() as tx:
        return answers.ApiKey.model_validate(keys.revoke(tx, caller, key_id))


@admin.post("/orgs", status_code=201)
def create_org(body: OrgIn, caller: CurrentCaller, idempotency: IdempotencyKey) -> answers.NewOrg:
    return idempotency.run(
        answers.NewOrg,
        body,
        lambda tx: accounts.create_org(tx, caller, body.name, body.owner_email),
    )


@admin.get("/orgs")
def list_orgs(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> answers.Page[answers.Org]:
    with platform.read() as tx:
        return page(accounts.list_orgs(tx, caller, paging), answers.Org)


@admin.post("/orgs/{org_id}/keys", status_code=201)
def create_owner_key(
    org_id: str, body: KeyNameIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> answers.NewApiKey:
    """A new key for the organisation's first owner, for when theirs are lost."""
    return idempotency.run(
        answers.NewApiKey, body, lambda tx: accounts.create_owner_key(tx, caller, org_id, body.name)
    )


@admin.get("/keys")
def list_admin_keys(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> answers.Page[answers.ApiKey]:
    with platform.read() as tx:
        return page(keys.list_admins(tx, caller, paging), answers.ApiKey)


@admin.post("/keys", status_code=201)
def create_admin_key(
    body: KeyNameIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> answers.NewApiKey:
    return idempotency.run(
        answers.NewApiKey, body, lambda tx: keys.create_admin(tx, caller, body.name)
    )


@admin.delete("/keys/{key_id}")
def revoke_any_key(key_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> answers.ApiKey:
    with platform.write() as tx:
        return answers.ApiKey.model_validate(keys.revoke_any(tx, caller, key_id))


@router.get("/audit-log")
def list_audit_log(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> answers.Page[answers.AuditEntry]:
    with platform.read() as tx:
        return page(audit.list_own(tx, caller, paging), answers.AuditEntry)


@admin.get("/audit-log")
def list_whole_audit_log(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging, org_id: str | None = None
) -> answers.Page[answers.AuditEntry]:
    with platform.read() as tx:
        return page(audit.list_all(tx, caller, org_id, paging), answers.AuditEntry)
