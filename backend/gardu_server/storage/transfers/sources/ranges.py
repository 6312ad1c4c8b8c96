"""Reads the rest of a file from an HTTP server, which may ignore the range that was asked for."""

import re
from collections.abc import Iterator
from http import HTTPStatus

import httpx

from gardu_server.storage.transfers import connections, errors
from gardu_server.storage.transfers.sources.base import RemoteFile


def header_from(start: int) -> dict[str, str]:
    return {"range": f"bytes={start}-"} if start else {}


def require_success(response: httpx.Response, name: str) -> None:
    if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
        raise errors.SourceChanged(name)
    if response.status_code not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
        raise errors.of_status(response.status_code, response.url.host, name)


def pieces_from(response: httpx.Response, file: RemoteFile, start: int) -> Iterator[bytes]:
    given = response.headers.get("content-range") if response.status_code != HTTPStatus.OK else None
    return skip_to(start, given, connections.pieces_of(response), file)


def skip_to(
    start: int, content_range: str | None, pieces: Iterator[bytes], file: RemoteFile
) -> Iterator[bytes]:
    """With no `content_range`, the pieces begin at the start of the file."""
    position = 0
    if content_range is not None:
        found = re.fullmatch(r"bytes (\d{1,18})-\d+/(\d{1,18}|\*)", content_range.strip())
        sizes = ("*", str(file.size_bytes))
        if not found or int(found[1]) > start or (file.size_bytes and found[2] not in sizes):
            raise errors.SourceChanged(file.name)
        position = int(found[1])
    for piece in pieces:
        yield piece[max(0, start - position) :]
        position += len(piece)
