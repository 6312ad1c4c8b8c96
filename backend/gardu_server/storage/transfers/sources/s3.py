"""The objects below a prefix in S3, or one object."""

import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from gardu_server.storage.transfers import errors
from gardu_server.storage.transfers.addresses import S3Prefix
from gardu_server.storage.transfers.errors import Failed, SourceChanged
from gardu_server.storage.transfers.run import Run
from gardu_server.storage.transfers.s3_client import S3Client
from gardu_server.storage.transfers.sources import ranges
from gardu_server.storage.transfers.sources.base import Checksum, Content, RemoteFile, stamp_of


class S3Source:
    def __init__(self, run: Run, client: S3Client, address: S3Prefix) -> None:
        self._run, self._client, self._address = run, client, address

    def files(self) -> Iterator[RemoteFile]:
        key = self._address.key
        if not key or key.endswith("/"):
            yield from self._below(key)
            return
        below, denial = self._below(f"{key}/"), None
        try:
            first = next(below, None)
        except Failed as error:
            if error.code != "access_denied":
                raise
            first, denial = None, error  # A key that may not list may still read one object.
        if first:
            yield first
            yield from below
            return
        try:
            found = self._call("head_object", Key=key)
        except Failed as error:
            raise denial or error from None
        name = key.rpartition("/")[2]
        file = self._remote_file(name, key, found.get("ContentLength"), found)
        yield file._replace(is_whole_source=True)

    @contextmanager
    def open(self, file: RemoteFile, start: int) -> Iterator[Content]:
        # botocore checks the checksum that an object was stored with, if it reads all of it.
        which = {"Range": f"bytes={start}-"} if start else {"ChecksumMode": "ENABLED"}
        try:
            found = self._client.call(
                "get_object", Bucket=self._address.bucket, Key=file.key, **which
            )
        except Failed as error:
            raise SourceChanged(file.name) if error.code == "not_found" else error from None
        with closing(found["Body"]) as body:
            if _etag_of(found) != file.version:
                raise SourceChanged(file.name)
            pieces = self._client.pieces_of(body, file.name)
            pieces = ranges.skip_to(start, found.get("ContentRange"), pieces, file)
            yield Content(pieces, _md5_of(found))

    def _below(self, prefix: str) -> Iterator[RemoteFile]:
        position: dict[str, str] = {}
        while True:
            page = self._call("list_objects_v2", Prefix=prefix, **position)
            for found in page.get("Contents", ()):
                key = found.get("Key") or ""
                if not key.startswith(prefix):
                    raise errors.not_understood(self._client.host)
                if key != prefix:
                    yield self._remote_file(key.removeprefix(prefix), key, found.get("Size"), found)
            if not page.get("IsTruncated"):
                return
            if not page.get("NextContinuationToken"):
                raise errors.not_understood(self._client.host)
            position = {"ContinuationToken": page["NextContinuationToken"]}

    def _call(self, operation: str, **parameters: object) -> dict[str, Any]:
        call = partial(self._client.call, operation, Bucket=self._address.bucket, **parameters)
        return self._run.retrying(call)

    def _remote_file(
        self, name: str, key: str, size_bytes: int | None, found: Mapping[str, Any]
    ) -> RemoteFile:
        if size_bytes is None or size_bytes < 0:
            raise errors.not_understood(self._client.host)
        etag, modified = _etag_of(found), found.get("LastModified")
        stamp = stamp_of(self._run.options.endpoint, self._address.bucket, key, etag, size_bytes)
        is_timed = modified and 1970 <= modified.year < 2200
        modified_ns = int(modified.timestamp()) * 10**9 if modified and is_timed else None
        return RemoteFile(name, key, size_bytes, stamp if etag else None, etag, modified_ns)


def _etag_of(found: Mapping[str, Any]) -> str:
    return str(found.get("ETag") or "").strip('"')


def _md5_of(found: Mapping[str, Any]) -> Checksum | None:
    """An ETag is the MD5 of an object that was put in one piece, unless a key encrypts it."""
    is_keyed = found.get("SSECustomerAlgorithm") or "kms" in found.get("ServerSideEncryption", "")
    is_express = found.get("StorageClass") == "EXPRESS_ONEZONE"
    if is_keyed or is_express or not re.fullmatch("[0-9a-f]{32}", _etag_of(found)):
        return None
    return Checksum("md5", _etag_of(found))
