"""Every error leaves as an RFC 9457 problem, in the request's language."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

import structlog
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from gardu.messages import Message, lines
from gardu.models import FieldProblem, Problem
from gardu.spec.fields import explain
from gardu_server.core.errors import Invalid, Refusal, Unavailable
from gardu_server.core.translation import translate

log = structlog.get_logger()

_MEDIA_TYPE = "application/problem+json"
_MAX_FIELDS = 20
_HTTP_ERRORS = {404: Message("http.no_such_route"), 405: Message("http.method_not_allowed")}
PROBLEM_RESPONSES: dict[int | str, dict[str, Any]] = {
    "default": {
        "description": "A problem, with a stable `code` and a `detail` that says what to do.",
        "content": {_MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}},
    }
}


def _problem(
    status: int,
    code: str,
    detail: Message,
    fields: Sequence[Invalid] = (),
    headers: Mapping[str, str] | None = None,
) -> Response:
    errors = [FieldProblem(field=each.field, message=translate(each.problem)) for each in fields]
    title = HTTPStatus(status).phrase
    body = Problem(title=title, status=status, code=code, detail=translate(detail), errors=errors)
    return Response(body.model_dump_json(), status, headers, _MEDIA_TYPE)


def of_refusal(error: Refusal) -> Response:
    headers = {"WWW-Authenticate": "Bearer"} if error.status == 401 else {}
    if error.RETRY_SECONDS:
        headers["Retry-After"] = str(error.RETRY_SECONDS)
    fields = [error] if isinstance(error, Invalid) else []
    return _problem(error.status, error.code, error.message, fields, headers)


async def of_unexpected(_: Request, error: Exception) -> Response:
    return _problem(500, "internal", Message("http.server_failed"))


def install(app: FastAPI) -> None:
    @app.exception_handler(Refusal)
    async def refused(_: Request, error: Refusal) -> Response:
        return of_refusal(error)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        explained = map(explain, error.errors()[:_MAX_FIELDS])
        # A path starts with where the value was, such as "body" or "query".
        fields = [Invalid(".".join(path[1:] or path), problem) for path, problem in explained]
        return _problem(422, Invalid.CODE, lines(*(each.message for each in fields)), fields)

    @app.exception_handler(HTTPException)
    async def unrouted(_: Request, error: HTTPException) -> Response:
        status = HTTPStatus(error.status_code)
        detail = Message("http.see_docs", problem=_HTTP_ERRORS.get(status, error.detail))
        return _problem(status.value, status.name.lower(), detail, headers=error.headers)

    @app.exception_handler(ClientDisconnect)
    async def interrupted(_: Request, error: ClientDisconnect) -> Response:
        return _problem(400, "interrupted", Message("http.body_interrupted"))

    @app.exception_handler(OperationalError)
    @app.exception_handler(PoolTimeout)
    async def unavailable(_: Request, error: Exception) -> Response:
        log.warning("the database is away", error=str(error).partition("\n")[0])
        return of_refusal(Unavailable(Message("http.database_away")))
