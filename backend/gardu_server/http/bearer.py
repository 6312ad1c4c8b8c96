"""The one place that reads `Authorization`: an API key, a node's credential or a join token."""

from typing import Annotated

from fastapi import Depends
from fastapi.openapi.models import HTTPBearer
from fastapi.requests import HTTPConnection
from fastapi.security.base import SecurityBase
from starlette.types import Scope


def token_of(scope: Scope) -> str:
    """Empty if the request or WebSocket has none."""
    header: bytes = dict(scope["headers"]).get(b"authorization", b"")
    scheme, _, token = header.decode("latin-1").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


class _BearerScheme(SecurityBase):
    """FastAPI's own `HTTPBearer` takes no WebSocket."""

    model = HTTPBearer()
    scheme_name = "HTTPBearer"

    async def __call__(self, connection: HTTPConnection) -> str:
        return token_of(connection.scope)


SCHEME = Depends(_BearerScheme())
BearerToken = Annotated[str, SCHEME]
