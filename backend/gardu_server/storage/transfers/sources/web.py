"""One file at an HTTPS address."""

import base64
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC
from email.utils import parsedate_to_datetime

import httpx

from gardu_server.storage.transfers.addresses import WebFile
from gardu_server.storage.transfers.connections import Connections
from gardu_server.storage.transfers.errors import SourceChanged
from gardu_server.storage.transfers.run import Run
from gardu_server.storage.transfers.sources import ranges
from gardu_server.storage.transfers.sources.base import Checksum, Content, RemoteFile, stamp_of


class WebSource:
    def __init__(self, run: Run, way_out: Connections, address: WebFile, token: str | None) -> None:
        self._run, self._way_out, self._address, self._token = run, way_out, address, token
        self._checksum = Checksum("sha256", run.options.sha256) if run.options.sha256 else None
        self._unread: httpx.Response | None = None

    def files(self) -> Iterator[RemoteFile]:
        """A signed URL allows no HEAD, and some work only once. So `open` reads this answer."""
        self._unread = response = self._run.retrying(lambda: self._get({}))
        url, length = self._address.url, response.headers.get("content-length", "")
        size_bytes = int(length) if re.fullmatch("[0-9]{1,18}", length) else None
        version = _version_of(response)
        self._checksum = self._checksum or _digest_of(response)
        stamp = stamp_of(str(url), version, size_bytes) if version else None
        modified_seconds = _seconds_of(response, "last-modified")
        yield RemoteFile(
            name=url.path.rpartition("/")[2],
            key="",
            size_bytes=size_bytes,
            stamp=stamp_of(*self._checksum) if self._checksum else stamp,
            version=version,
            modified_ns=modified_seconds and modified_seconds * 10**9,
            is_whole_source=True,
        )

    @contextmanager
    def open(self, file: RemoteFile, start: int) -> Iterator[Content]:
        response, self._unread = self._unread, None
        if response and start:
            response.close()
        if response is None or start:
            condition = {"if-range": file.version} if start and file.version else {}
            response = self._get(ranges.header_from(start) | condition)
        with closing(response):
            validators = response.headers.get("etag"), response.headers.get("last-modified")
            if file.version and file.version not in validators:
                raise SourceChanged(file.name)
            yield Content(ranges.pieces_from(response, file, start), self._checksum)

    def _get(self, headers: dict[str, str]) -> httpx.Response:
        response = self._way_out.get(self._address.url, self._token, headers)
        try:
            ranges.require_success(response, self._address.shown)
        except Exception:
            response.close()
            raise
        return response


def _version_of(response: httpx.Response) -> str | None:
    """A strong validator, as RFC 9110 has it: one that changes whenever a byte does."""
    etag: str = response.headers.get("etag", "")
    if re.fullmatch(r"[ -~]+", etag) and not etag.startswith("W/"):
        return etag
    modified, now = _seconds_of(response, "last-modified"), _seconds_of(response, "date")
    # A file that was changed in this very second could change again and keep its time.
    return response.headers["last-modified"] if modified and now and modified < now else None


def _seconds_of(response: httpx.Response, header: str) -> int | None:
    text = response.headers.get(header, "")
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(text)
        if text.isascii() and 1970 <= moment.year < 2200:
            return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
    return None


def _digest_of(response: httpx.Response) -> Checksum | None:
    """From the header of RFC 9530."""
    found = re.search(r"sha-256=:([A-Za-z0-9+/]{43}=):", response.headers.get("repr-digest", ""))
    return Checksum("sha256", base64.b64decode(found[1]).hex()) if found else None
