"""What a route asks for to learn who is calling, and the routers that require a key."""

from collections.abc import Callable
from typing import Annotated, NamedTuple, TypeVar

from fastapi import APIRouter, Depends, Request, Response
from pydantic import BaseModel

from gardu.messages import Message
from gardu_server.core.errors import Unauthenticated
from gardu_server.core.platform import Tx
from gardu_server.http import bearer
from gardu_server.http.routing import new_router
from gardu_server.identity import keys
from gardu_server.identity.idempotency import IdempotentRequest, KeyHeader
from gardu_server.identity.permissions import Caller, Permission

_Answer = TypeVar("_Answer", bound=BaseModel)


# These dependencies take the platform and the key from the request, not from dependencies of their
# own, which FastAPI would walk again at each use.
def _caller(request: Request) -> Caller:
    api_key = bearer.token_of(request.scope)
    if not api_key:
        raise Unauthenticated(Message("identity.key_missing"))
    with request.app.state.platform.read() as tx:
        caller = keys.authenticate(tx, api_key)
    request.scope["caller_ids"] = caller.ids
    return caller


CurrentCaller = Annotated[Caller, Depends(_caller)]


class _Idempotency(NamedTuple):
    caller: Caller
    request: IdempotentRequest

    def run(
        self,
        answer: type[_Answer],
        body: BaseModel,
        work: Callable[[Tx], object],
        needs: Permission = Permission.MANAGE,
    ) -> _Answer:
        """Do the work in a write transaction, or replay the answer that this key had.

        A replay never reaches the service that checks the role, so a customer's route says here
        what it `needs`, if that is less than an owner.
        """
        if self.caller.org_id:
            self.caller.require(needs)
        return self.request.run(answer, body, work)


async def _idempotency(
    request: Request, response: Response, caller: CurrentCaller, key: KeyHeader = None
) -> _Idempotency:
    owner = caller.org_id or "admin"
    return _Idempotency(caller, IdempotentRequest(request, response, owner, key))


IdempotencyKey = Annotated[_Idempotency, Depends(_idempotency)]


async def _admin_only(caller: CurrentCaller) -> None:
    caller.require_admin()


def customer_router(tag: str) -> APIRouter:
    return new_router("/v1", tag, bearer.SCHEME, Depends(_caller))


def admin_router() -> APIRouter:
    return new_router("/v1/admin", "admin", bearer.SCHEME, Depends(_admin_only))
