"""Every error leaves as an RFC 9457 problem."""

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

from gardu.models import FieldProblem, Problem
from gardu.spec.fields import explain
from gardu_server.core.errors import Invalid, Refusal, Unavailable
from gardu_server.core.translation import translate

log = structlog.get_logger()

_MEDIA_TYPE = "application/problem+json"
_MOST_FIELDS = 20
PROBLEM_RESPONSES: dict[int | str, dict[str, Any]] = {
    "default": {
        "description": "A problem, with a stable `code` and a `detail` that says what to do.",
        "content": {_MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}},
    }
}


def problem_schemas() -> dict[str, Any]:
    schema = Problem.model_json_schema(ref_template="#/components/schemas/{model}")
    return {**schema.pop("$defs"), "Problem": schema}


def _problem(
    status: int,
    code: str,
    detail: str,
    errors: Sequence[FieldProblem] = (),
    headers: Mapping[str, str] | None = None,
) -> Response:
    title = HTTPStatus(status).phrase
    body = Problem(title=title, status=status, code=code, detail=detail, errors=list(errors))
    return Response(body.model_dump_json(), status, headers, _MEDIA_TYPE)


def of_refusal(error: Refusal) -> Response:
    errors = []
    if isinstance(error, Invalid):
        errors = [FieldProblem(field=error.field, message=translate(error.problem))]
    headers = {"WWW-Authenticate": "Bearer"} if error.status == 401 else {}
    headers |= {"Retry-After": str(error.RETRY_SECONDS)} if error.RETRY_SECONDS else {}
    return _problem(error.status, error.code, translate(error.message), errors, headers)


def of_lost_database(error: Exception) -> Response:
    log.warning("the database is away", error=str(error).partition("\n")[0])
    return of_refusal(Unavailable("The database is not answering. Try again shortly."))


def install(app: FastAPI) -> None:
    @app.exception_handler(Refusal)
    async def refused(_: Request, error: Refusal) -> Response:
        return of_refusal(error)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        errors = [
            FieldProblem(field=".".join(path[1:] or path), message=str(message))
            for path, message in map(explain, error.errors()[:_MOST_FIELDS])
        ]
        detail = "\n".join(f"{found.field}: {found.message}" for found in errors)
        return _problem(422, Invalid.CODE, detail, errors)

    @app.exception_handler(HTTPException)
    async def unrouted(_: Request, error: HTTPException) -> Response:
        code = HTTPStatus(error.status_code).name.lower()
        detail = f"{error.detail}. The routes are listed at /docs."
        return _problem(error.status_code, code, detail, headers=error.headers)

    @app.exception_handler(ClientDisconnect)
    async def interrupted(_: Request, error: ClientDisconnect) -> Response:
        return _problem(400, "interrupted", "The body ended early. Send it again.")

    @app.exception_handler(OperationalError)
    @app.exception_handler(PoolTimeout)
    async def unavailable(_: Request, error: Exception) -> Response:
        return of_lost_database(error)

    @app.exception_handler(Exception)
    async def broken(_: Request, error: Exception) -> Response:
        return _problem(500, "internal", "The server failed. Try again, and tell the operator.")
