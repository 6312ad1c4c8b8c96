"""Who is calling: the one place that reads `Authorization`."""

from collections.abc import Callable
from typing import Annotated, NamedTuple, TypeVar

from fastapi import APIRouter, Depends, Request, Response
from fastapi.requests import HTTPConnection
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel

from gardu_server.core.errors import Unauthenticated
from gardu_server.core.platform import Tx
from gardu_server.http.idempotency import IdempotentRequest, KeyHeader
from gardu_server.http.routing import CurrentPlatform, new_router
from gardu_server.identity import keys
from gardu_server.identity.permissions import Caller, Permission

_Answer = TypeVar("_Answer", bound=BaseModel)


async def _secret(
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
) -> str:
    if bearer is None:
        raise Unauthenticated("Send your API key in the header 'Authorization: Bearer KEY'.")
    return bearer.credentials


Secret = Annotated[str, Depends(_secret)]


def _caller(connection: HTTPConnection, platform: CurrentPlatform, secret: Secret) -> Caller:
    connection.app.state.rate_limit.count(secret, [connection.scope])
    with platform.read() as tx:
        caller = keys.authenticate(tx, secret)
    connection.scope["caller_ids"] = caller.ids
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
    request: Request,
    response: Response,
    platform: CurrentPlatform,
    caller: CurrentCaller,
    secret: Secret,
    key: KeyHeader = None,
) -> _Idempotency:
    key = key and key.strip('"')  # The IETF draft quotes it; most clients do not.
    owner, route = caller.org_id or "admin", request.url.path
    return _Idempotency(caller, IdempotentRequest(platform, owner, key, route, secret, response))


IdempotencyKey = Annotated[_Idempotency, Depends(_idempotency)]


async def _admin_only(caller: CurrentCaller) -> None:
    caller.require_admin()


def customer_router(tag: str) -> APIRouter:
    return new_router("/v1", tag, Depends(_caller))


def admin_router() -> APIRouter:
    return new_router("/v1/admin", "admin", Depends(_admin_only))
