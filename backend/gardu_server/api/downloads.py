"""Answers that are a file's bytes."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from fastapi.responses import StreamingResponse

from gardu_server.core.platform import Platform
from gardu_server.storage.blobs import Blob

_TYPE = "application/octet-stream"
BINARY = {"schema": {"type": "string", "format": "binary"}}
BYTES_IN = {"requestBody": {"required": True, "content": {_TYPE: BINARY}}}
BYTES_OUT: dict[str, Any] = {
    "response_class": StreamingResponse,
    "responses": {200: {"content": {_TYPE: BINARY}}},
}


def download(platform: Platform, blob: Blob, name: str | None = None) -> StreamingResponse:
    return send(blob.read(platform.settings), blob.size_bytes, name)


def send(pieces: Iterator[bytes], size_bytes: int, name: str | None) -> StreamingResponse:
    """With its length, so that an answer that breaks off cannot pass for the file."""
    headers = {"Content-Length": str(size_bytes), "X-Content-Type-Options": "nosniff"}
    if name:
        headers["Content-Disposition"] = f"attachment; filename*=utf-8''{quote(name, safe='')}"
    return StreamingResponse(pieces, headers=headers, media_type=_TYPE)
