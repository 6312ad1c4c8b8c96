"""Values that an organisation stores once and names in its jobs."""

from collections.abc import Collection

from sqlalchemy import func, select

from gardu.messages import Message
from gardu_server.core import vault
from gardu_server.core.errors import Invalid
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.identity import audit
from gardu_server.identity.models import Secret
from gardu_server.identity.permissions import Caller, Permission, get_scoped, lock_org, scoped

_MAX_SECRETS = 500


def put(tx: Tx, caller: Caller, name: str, value: str) -> Secret:
    org_id = lock_org(tx, caller.require(Permission.RUN_JOBS))
    others = select(func.count()).where(Secret.org_id == org_id, Secret.name != name)
    if (tx.scalar(others) or 0) >= _MAX_SECRETS:
        raise Invalid("name", Message("identity.too_many_secrets", limit=_MAX_SECRETS))
    sealed = vault.seal(tx.settings, org_id, {name: value})
    audit.record(tx, caller.actor, "secret.set", org_id, name)
    return tx.merge(Secret(org_id=org_id, name=name, sealed=sealed, updated_at=tx.now))


def delete(tx: Tx, caller: Caller, name: str) -> Secret:
    org_id = lock_org(tx, caller.require(Permission.RUN_JOBS))
    secret = get_scoped(tx, Secret, org_id, Message("identity.noun_secret"), name=name)
    tx.delete(secret)
    audit.record(tx, caller.actor, "secret.deleted", org_id, name)
    return secret


def list_own(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[Secret]:
    return paginate(tx, scoped(Secret, caller.require(Permission.SEE_JOBS)), Secret.name, paging)


def missing(tx: Tx, org_id: str, names: Collection[str]) -> list[str]:
    if not names:
        return []
    known = select(Secret.name).where(Secret.org_id == org_id, Secret.name.in_(names))
    return sorted(set(names) - set(tx.scalars(known)))


def sealed_copies(tx: Tx, org_id: str, names: Collection[str]) -> dict[str, str]:
    """As they are now and still encrypted, so that all of an attempt's nodes get the same."""
    found = tx.scalars(scoped(Secret, org_id).where(Secret.name.in_(names)))
    return {secret.name: secret.sealed.hex() for secret in found}


def reveal(tx: Tx, org_id: str, copies: dict[str, str]) -> dict[str, str]:
    return {
        name: vault.unseal(tx.settings, org_id, bytes.fromhex(sealed))[name]
        for name, sealed in copies.items()
    }
