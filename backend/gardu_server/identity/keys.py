"""API keys: stored hashed, shown once, revocable."""

from collections.abc import Collection
from typing import Annotated, Any, NamedTuple

from pydantic import Field
from sqlalchemy import bindparam, select

from gardu import models as answers
from gardu.messages import Message
from gardu.spec.fields import Count, Input, Slug
from gardu_server.core import bus
from gardu_server.core.errors import Conflict, Forbidden, NotFound, Unauthenticated
from gardu_server.core.ids import hash_secret, new_id, new_secret
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.core.recovery import unconfirmed
from gardu_server.identity import audit
from gardu_server.identity.models import ApiKey, Member
from gardu_server.identity.permissions import (
    ADMIN,
    SYSTEM,
    Caller,
    Permission,
    get_scoped,
    lock_org,
    scoped,
)

_LIVE_ADMIN_KEYS = select(ApiKey).filter_by(org_id=None, revoked_at=None, user_id=None)
_HOLDERS = (
    select(ApiKey.__table__, Member.role)
    .outerjoin(Member, ApiKey.member_id == Member.id)
    .where(ApiKey.revoked_at.is_(None), ApiKey.id.not_in(unconfirmed.IDS))
    .where(ApiKey.expires_at.is_(None) | (ApiKey.expires_at > bindparam("now")))
)
_HOLDER = _HOLDERS.where(ApiKey.secret_hash == bindparam("secret_hash"))


class Limits(Input):
    """A key with any of these can only call models."""

    endpoint: Slug | None = Field(None, description="The only endpoint or shared model.")
    requests_per_minute: Annotated[Count, Field(ge=1)] | None = None
    tokens_per_minute: Annotated[Count, Field(ge=1)] | None = None


class Holder(NamedTuple):
    """Whoever has a key, with the key's limits."""

    caller: Caller
    endpoint: str | None
    per_minute: dict[str, int]  # By "requests" or "tokens".

    @property
    def org_id(self) -> str:
        return self.caller.org_id or ""

    def may_call(self, model: str) -> bool:
        return self.endpoint in (None, model.partition(":")[0])


def authenticate(tx: Tx, secret: str) -> Caller:
    secret_hash = hash_secret(secret)
    row = tx.rows(_HOLDER, {"secret_hash": secret_hash, "now": tx.now}).first()
    if row is None:
        key = select(ApiKey.id).filter_by(secret_hash=secret_hash, revoked_at=None)
        unconfirmed.refuse(tx, tx.scalar(key))
        raise Unauthenticated(Message("identity.key_wrong"))
    holder = _holder(row)
    if holder.endpoint or holder.per_minute:  # Or it could make itself a key with no limit.
        raise Forbidden(Message("identity.key_only_for_models"))
    return holder.caller


def holders(tx: Tx, secret_hashes: Collection[str]) -> dict[str, Holder]:
    """Of the live keys among these, by hash."""
    rows = tx.execute(_HOLDERS.where(ApiKey.secret_hash.in_(secret_hashes)), {"now": tx.now})
    return {row.secret_hash: _holder(row) for row in rows}


def _holder(row: Any) -> Holder:
    caller = Caller(row.id, row.role if row.org_id else ADMIN, row.org_id, row.member_id)
    rates = {"requests": row.requests_per_minute, "tokens": row.tokens_per_minute}
    return Holder(caller, row.endpoint, {unit: rate for unit, rate in rates.items() if rate})


def issue(
    tx: Tx, caller: Caller, name: str, member: Member | None, limits: Limits | None = None
) -> answers.NewApiKey:
    secret = new_secret("gardu")
    key = ApiKey(
        id=new_id("key"),
        org_id=member and member.org_id,
        member_id=member and member.id,
        name=name,
        prefix=secret[:12],
        secret_hash=hash_secret(secret),
        created_at=tx.now,
        **limits.model_dump(include={*Limits.model_fields}) if limits else {},
    )
    tx.add(key)
    audit.record(
        tx, caller.actor, "key.created", key.org_id, key.id, name=name, member_id=key.member_id
    )
    return answers.NewApiKey(**dict(answers.ApiKey.model_validate(key)), api_key=secret)


def create(
    tx: Tx, caller: Caller, name: str, member_id: str | None, limits: Limits | None = None
) -> answers.NewApiKey:
    member_id = member_id or caller.member_id
    needs = Permission.SEE_ACCOUNT if member_id == caller.member_id else Permission.MANAGE
    member = lock_member(tx, caller.require(needs), member_id)
    if member.is_invited:
        raise Conflict(Message("identity.invitation_not_accepted"))
    return issue(tx, caller, name, member, limits)


def lock_member(tx: Tx, org_id: str, member_id: str | None) -> Member:
    noun = Message("identity.noun_member")
    return get_scoped(tx, Member, lock_org(tx, org_id), noun, id=member_id, removed_at=None)


def list_own(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[ApiKey]:
    query = scoped(ApiKey, caller.require(Permission.SEE_ACCOUNT)).filter_by(user_id=None)
    if not caller.may(Permission.MANAGE):
        query = query.filter_by(member_id=caller.member_id)
    return paginate(tx, query, ApiKey.id, paging)


def revoke(tx: Tx, caller: Caller, key_id: str) -> ApiKey:
    org_id = lock_org(tx, caller.require(Permission.SEE_ACCOUNT))
    key = get_scoped(tx, ApiKey, org_id, Message("identity.noun_key"), id=key_id)
    if key.member_id != caller.member_id:
        caller.require(Permission.MANAGE)
    return _revoke(tx, caller, key)


def revoke_all_of(tx: Tx, caller: Caller, member: Member) -> None:
    for key in tx.scalars(scoped(ApiKey, member.org_id).filter_by(member_id=member.id)).all():
        _revoke(tx, caller, key)


def has_full_key(tx: Tx, member: Member) -> bool:
    """One that can do more than call models."""
    unlimited = dict.fromkeys(Limits.model_fields)
    query = select(ApiKey.id).filter_by(member_id=member.id, revoked_at=None, **unlimited)
    return tx.scalar(query.limit(1)) is not None


def was_revoked(tx: Tx, key_id: str) -> bool:
    """A browser's session is a key too, but signing out of it revokes nothing that it made."""
    key = tx.get(ApiKey, key_id)
    return key is not None and key.revoked_at is not None and key.user_id is None


def any_issued(tx: Tx) -> bool:
    return tx.scalar(select(ApiKey.id).limit(1)) is not None


def bootstrap(tx: Tx, *, force: bool = False) -> answers.NewApiKey:
    """Make the first platform admin."""
    if not force and tx.scalar(_LIVE_ADMIN_KEYS.limit(1)):
        raise Conflict(Message("identity.admin_exists"))
    return issue(tx, SYSTEM, "bootstrap", None)


def create_admin(tx: Tx, caller: Caller, name: str) -> answers.NewApiKey:
    caller.require_admin()
    return issue(tx, caller, name, None)


def list_admins(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[ApiKey]:
    caller.require_admin()
    return paginate(tx, select(ApiKey).filter_by(org_id=None, user_id=None), ApiKey.id, paging)


def revoke_any(tx: Tx, caller: Caller, key_id: str) -> ApiKey:
    caller.require_admin()
    admin_keys = tx.scalars(_LIVE_ADMIN_KEYS.order_by(ApiKey.id).with_for_update()).all()
    key = tx.get(ApiKey, key_id)
    if key is None:
        raise NotFound(Message("identity.noun_key"))
    if list(admin_keys) == [key]:
        raise Conflict(Message("identity.last_admin_key"))
    return _revoke(tx, caller, key)


def _revoke(tx: Tx, caller: Caller, key: ApiKey) -> ApiKey:
    if key.revoked_at is None:
        key.revoked_at = tx.now
        tx.wake(bus.GATEWAYS)
        if key.user_id is None:
            audit.record(tx, caller.actor, "key.revoked", key.org_id, key.id, name=key.name)
    return key
