"""Answers that are a file's bytes."""

from collections.abc import AsyncIterator, Iterator
from typing import Any
from urllib.parse import quote

from fastapi.responses import Response, StreamingResponse
from pydantic import BaseModel

_TYPE = "application/octet-stream"
BINARY = {"schema": {"type": "string", "format": "binary"}}
BYTES_IN = {"requestBody": {"required": True, "content": {_TYPE: BINARY}}}


def route_options(media_type: str) -> dict[str, Any]:
    """A route's options, for the OpenAPI document."""
    return {
        "response_class": StreamingResponse,
        "responses": {200: {"content": {media_type: BINARY}}},
    }


BYTES_OUT = route_options(_TYPE)


def send(
    pieces: Iterator[bytes] | AsyncIterator[bytes],
    size_bytes: int | None,
    name: str | None,
    media_type: str = _TYPE,
) -> StreamingResponse:
    """With its length if that is known, so that an answer that breaks off cannot pass for it."""
    headers = {"X-Content-Type-Options": "nosniff"}
    if size_bytes is not None:
        headers["Content-Length"] = str(size_bytes)
    if name:
        headers["Content-Disposition"] = f"attachment; filename*=utf-8''{quote(name, safe='')}"
    return StreamingResponse(pieces, headers=headers, media_type=media_type)


def send_model(model: BaseModel) -> Response:
    """For a long answer that is built from the database, and so need not be checked again."""
    return Response(model.model_dump_json(), media_type="application/json")
