"""Organisations, their members and their projects."""

from collections.abc import Collection
from datetime import timedelta
from zoneinfo import ZoneInfo

from sqlalchemy import Select, bindparam, func, select

from gardu import models as answers
from gardu.messages import Message
from gardu_server.core import bus
from gardu_server.core.errors import Conflict, Invalid
from gardu_server.core.ids import new_id
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.identity import audit, keys
from gardu_server.identity.models import NOT_INVITED, Member, Org, Project
from gardu_server.identity.permissions import Caller, Permission, lock_org, org_for_admin, scoped

_PROJECT_NAME = (
    select(Project.name)
    .filter_by(org_id=bindparam("org_id"))
    .where((Project.name == bindparam("typed")) | (Project.id == bindparam("typed")))
)


def identify(tx: Tx, caller: Caller) -> answers.Identity:
    org = tx.get(Org, caller.org_id) if caller.org_id else None
    return answers.Identity.model_validate(
        {**vars(caller), "key_id": caller.actor, "org_name": org and org.name}
    )


def create_org(tx: Tx, caller: Caller, name: str, owner_email: str | None = None) -> answers.NewOrg:
    caller.require_admin()
    owner = add_org(tx, caller, name, "Owner", owner_email)
    key = keys.issue(tx, caller, "first key", owner)
    org = answers.Org.model_validate(tx.get_one(Org, owner.org_id))
    return answers.NewOrg(**dict(org), api_key=key.api_key)


def add_org(tx: Tx, caller: Caller, name: str, owner_name: str, email: str | None) -> Member:
    """Returns its first owner."""
    org = Org(id=new_id("org"), name=name, created_at=tx.now)
    tx.add(org)
    tx.flush()
    tx.add(Project(id=new_id("prj"), org_id=org.id, name="default", created_at=tx.now))
    audit.record(tx, caller.actor, "org.created", org.id, org.id, name=name)
    return _add_member(tx, caller, org.id, owner_name, "owner", email)


def list_orgs(tx: Tx, caller: Caller, paging: PageRequest, search: str = "") -> Rows[Org]:
    caller.require_admin()
    matches = Org.name.icontains(search, autoescape=True) | (Org.id == search)
    return paginate(tx, select(Org).where(matches) if search else select(Org), Org.id, paging)


def org_names(tx: Tx, org_ids: Collection[str | None]) -> dict[str, str]:
    return dict(tx.execute(select(Org.id, Org.name).where(Org.id.in_(org_ids))).all())


def create_owner_key(tx: Tx, caller: Caller, org_id: str, name: str) -> answers.NewApiKey:
    return keys.issue(tx, caller, name, first_owner(tx, caller, org_id))


def first_owner(tx: Tx, caller: Caller, org_id: str) -> Member:
    """For an admin. An organisation whose owners are all only invited is given one."""
    _lock_if_open(tx, org_for_admin(tx, caller, org_id))
    owner = tx.scalar(_owners(org_id).limit(1))
    return owner or _add_member(tx, caller, org_id, "Owner", "owner", None)


def close_org(tx: Tx, org_id: str) -> None:
    """The first step of an erasure: every member is removed, and none can be added."""
    lock_org(tx, org_id)
    org = tx.get_one(Org, org_id, with_for_update=True)  # This waits for `pin_org` too.
    org.erased_at = org.erased_at or tx.now
    for member in tx.scalars(_members(org_id)).all():
        member.removed_at = tx.now
    tx.wake(bus.GATEWAYS)


def count_erased(tx: Tx) -> int:
    """Cached, since every node is told it every few seconds."""
    query = select(func.count(Org.erased_at))
    return int(tx.platform.cached("erasures", timedelta(seconds=5), lambda: tx.scalar(query) or 0))


def erased_among(tx: Tx, org_ids: Collection[str]) -> set[str]:
    return set(tx.scalars(select(Org.id).where(Org.id.in_(org_ids), Org.erased_at.is_not(None))))


def _lock_if_open(tx: Tx, org_id: str) -> None:
    lock_org(tx, org_id)
    if tx.scalar(select(Org.erased_at).filter_by(id=org_id)):
        raise Conflict(Message("identity.org_erased"))


def list_members(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[Member]:
    return paginate(tx, _members(caller.require(Permission.SEE_ACCOUNT)), Member.id, paging)


def add_member(tx: Tx, caller: Caller, name: str, role: str, email: str | None) -> Member:
    org_id = caller.require(Permission.MANAGE)
    _lock_if_open(tx, org_id)
    if email and tx.scalar(_members(org_id).filter_by(email=email)):
        raise Conflict(Message("identity.member_exists", email=email))
    return _add_member(tx, caller, org_id, name, role, email)


def member_to_invite(
    tx: Tx, caller: Caller, org_id: str, email: str, name: str | None, role: str
) -> Member:
    """The member with this address, or a new one. The route checks the permission."""
    _lock_if_open(tx, org_id)
    member = tx.scalar(_members(org_id).filter_by(email=email))
    if member and member.user_id:
        raise Conflict(Message("identity.member_exists", email=email))
    if member and member.role != role:
        raise Conflict(Message("identity.member_has_role", email=email, role=member.role))
    if member is None:
        member = _add_member(tx, caller, org_id, name or email.partition("@")[0], role, email)
        member.invited_at = tx.now
    return member


def set_role(tx: Tx, caller: Caller, member_id: str, role: str) -> Member:
    member = _member_to_change(tx, caller, member_id, stays_owner=role == "owner")
    if member.role != role:
        change = {"before": member.role, "after": role}
        audit.record(tx, caller.actor, "member.role_changed", member.org_id, member.id, **change)
        member.role = role
        tx.wake(bus.GATEWAYS)
    return member


def remove_member(tx: Tx, caller: Caller, member_id: str) -> Member:
    member = _member_to_change(tx, caller, member_id, stays_owner=False)
    member.removed_at = tx.now
    audit.record(tx, caller.actor, "member.removed", member.org_id, member.id, role=member.role)
    keys.revoke_all_of(tx, caller, member)
    return member


def is_removed(tx: Tx, member_id: str) -> bool:
    return tx.get_one(Member, member_id).removed_at is not None


def role_of(tx: Tx, member_id: str) -> str | None:
    """None once they have been removed."""
    return tx.scalar(select(Member.role).filter_by(id=member_id, removed_at=None))


def time_zone(tx: Tx, org_id: str) -> ZoneInfo:
    name = tx.get_one(Org, org_id).time_zone
    return ZoneInfo(name) if name else tx.settings.time_zone


def set_time_zone(tx: Tx, caller: Caller, zone: ZoneInfo) -> None:
    org = tx.get_one(Org, caller.require(Permission.MANAGE))
    change = {"before": time_zone(tx, org.id).key, "after": zone.key}
    audit.record(tx, caller.actor, "org.time_zone_set", org.id, org.id, **change)
    org.time_zone = zone.key


def list_projects(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[Project]:
    return paginate(tx, scoped(Project, caller.require(Permission.SEE_ACCOUNT)), Project.id, paging)


def create_project(tx: Tx, caller: Caller, name: str) -> Project:
    org_id = caller.require(Permission.MANAGE)
    project_id = new_id("prj")
    if not tx.insert_if_absent(Project, id=project_id, org_id=org_id, name=name, created_at=tx.now):
        raise Conflict(Message("identity.project_exists", name=name))
    return tx.get_one(Project, project_id)


def project_name(tx: Tx, org_id: str, name_or_id: str) -> str:
    name: str | None = tx.rows(_PROJECT_NAME, {"org_id": org_id, "typed": name_or_id}).scalar()
    if name is None:
        raise Invalid("project", Message("identity.unknown_project", project=name_or_id))
    return name


def org_name(tx: Tx, org_id: str) -> str:
    return tx.get_one(Org, org_id).name


def project_names(tx: Tx, org_id: str) -> list[str]:
    return [project.name for project in tx.scalars(scoped(Project, org_id).order_by(Project.id))]


def require_member(tx: Tx, org_id: str, member_id: str) -> None:
    if tx.scalar(_members(org_id).filter_by(id=member_id)) is None:
        raise Invalid("member_id", Message("identity.unknown_member", member_id=member_id))


def member_names(tx: Tx, org_id: str) -> dict[str, str]:
    """By id, with those that were removed."""
    return {member.id: member.name for member in tx.scalars(scoped(Member, org_id))}


def emails_of(tx: Tx, org_id: str, roles: Collection[str], member_id: str | None) -> list[str]:
    """Of the members with one of the roles, and of the member named."""
    query = _members(org_id).where(NOT_INVITED, Member.role.in_(roles) | (Member.id == member_id))
    return [member.email for member in tx.scalars(query.order_by(Member.id)) if member.email]


def _members(org_id: str) -> Select[Member]:
    return scoped(Member, org_id).filter_by(removed_at=None)


def _owners(org_id: str) -> Select[Member]:
    return _members(org_id).filter_by(role="owner").where(NOT_INVITED).order_by(Member.id)


def _add_member(
    tx: Tx, caller: Caller, org_id: str, name: str, role: str, email: str | None
) -> Member:
    member = Member(
        id=new_id("mem"), org_id=org_id, name=name, role=role, email=email, created_at=tx.now
    )
    tx.add(member)
    tx.flush()
    audit.record(tx, caller.actor, "member.added", org_id, member.id, role=role)
    return member


def _member_to_change(tx: Tx, caller: Caller, member_id: str, *, stays_owner: bool) -> Member:
    member = keys.lock_member(tx, caller.require(Permission.MANAGE), member_id)
    if member.role == "owner" and not stays_owner:
        others = tx.scalars(_owners(member.org_id).where(Member.id != member.id)).all()
        if not any(other.user_id or keys.has_full_key(tx, other) for other in others):
            raise Conflict(Message("identity.last_owner"))
    return member
