"""Making an API key. It is here since a key may be limited to an endpoint, which must exist."""

from gardu.models import NewApiKey
from gardu.spec.fields import Name
from gardu_server.core.platform import Tx
from gardu_server.identity import keys
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, customer_router
from gardu_server.identity.permissions import Permission
from gardu_server.serving import service

router = customer_router("accounts")


class KeyIn(keys.Limits):
    name: Name
    member_id: Name | None = None


@router.post("/keys", status_code=201)
def create_key(body: KeyIn, caller: CurrentCaller, idempotency: IdempotencyKey) -> NewApiKey:
    def create(tx: Tx) -> NewApiKey:
        if body.endpoint:
            service.require_callable(tx, caller.require(Permission.SEE_ACCOUNT), body.endpoint)
        return keys.create(tx, caller, body.name, body.member_id, body)

    return idempotency.run(NewApiKey, body, create, Permission.SEE_ACCOUNT)
