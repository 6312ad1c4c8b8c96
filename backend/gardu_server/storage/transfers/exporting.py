"""Writes a volume's files to S3. Each object carries a stamp, by which a repeat skips it."""

import base64
import hashlib
import math
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

from gardu.files.chunks import CHUNK_BYTES
from gardu.files.spool import Spool
from gardu.files.tree import content_id
from gardu.models import Entry
from gardu_server.storage.transfers import batches, errors
from gardu_server.storage.transfers.addresses import S3Prefix
from gardu_server.storage.transfers.errors import Failed
from gardu_server.storage.transfers.run import Run
from gardu_server.storage.transfers.s3_client import S3Client
from gardu_server.storage.transfers.stored_source import Chosen, StoredSource, has_regular_chunks

_STAMP = "gardu-content"
_MAX_PARTS = 10_000  # S3's limit for one object.


class _Upload(NamedTuple):
    key: str
    stamp: str
    id: str


class Exporter:
    def __init__(self, run: Run, client: S3Client, address: S3Prefix) -> None:
        self._run, self._client, self._address = run, client, address
        saved = run.transfer.multipart_upload
        self._upload = _Upload(**saved) if saved else None

    def carry_out(self) -> None:
        source = StoredSource(self._run)
        with closing(Spool[Chosen]()) as listed:
            source.list_into(listed, self._address.key)
            for batch in batches.of_files(self._files(listed), lambda c: c.entry.size_bytes):
                if batches.is_large(batch[0].entry.size_bytes):
                    self._export_large(source, batch[0])
                else:
                    self._run.each(partial(self._export_small, source), batch)

    def abort_upload(self) -> None:
        """The parts of an unfinished object are unseen, and billed by the bucket's provider."""
        if upload := self._upload:
            self._upload = None
            with suppress(Failed):  # The guide advises a lifecycle rule for what is left.
                self._call("abort_multipart_upload", upload.key, UploadId=upload.id)

    def _files(self, listed: Spool[Chosen]) -> Iterator[Chosen]:
        self._run.progress.skipped_links = 0
        for chosen in listed:
            if chosen.entry.kind == "link":
                self._run.progress.skipped_links += 1
                self._run.advance(files=1)
            elif chosen.entry.kind == "file":
                yield chosen

    def _export_small(self, source: StoredSource, chosen: Chosen) -> None:
        entry, key = chosen
        if not self._is_there(chosen):
            data = b"".join(source.read(entry.chunks))
            self._call("put_object", key, **_body(data), Metadata={_STAMP: content_id(entry)})
        self._run.advance(1, entry.size_bytes)

    def _export_large(self, source: StoredSource, chosen: Chosen) -> None:
        done_bytes = self._run.progress.done_bytes + chosen.entry.size_bytes
        if not self._run.retrying(partial(self._is_there, chosen)):
            upload, etags = self._run.retrying(partial(self._resumed_or_new, chosen))
            send = partial(self._send_parts, source, chosen.entry, upload, etags, done_bytes)
            self._run.retrying(send, lambda: len(etags))
            self._run.retrying(partial(self._complete, chosen, upload, etags))
            self._remember(None)
        self._run.progress.done_bytes = done_bytes
        self._run.advance(files=1)

    def _is_there(self, chosen: Chosen) -> bool:
        try:
            found = self._call("head_object", chosen.target)
        except Failed as error:
            if error.code in ("not_found", "access_denied"):  # A key may be for writing only.
                return False
            raise
        metadata = {name.lower(): value for name, value in found.get("Metadata", {}).items()}
        is_same = metadata.get(_STAMP) == content_id(chosen.entry)
        return is_same and found.get("ContentLength") == chosen.entry.size_bytes

    def _resumed_or_new(self, chosen: Chosen) -> tuple[_Upload, list[str]]:
        """With the ETags of the first parts, as far as the bucket has them."""
        key, stamp = chosen.target, content_id(chosen.entry)
        if self._upload and (self._upload.key, self._upload.stamp) == (key, stamp):
            try:
                return self._upload, self._etags_so_far(self._upload)
            except Failed as error:
                if error.code not in ("not_found", "access_denied"):
                    raise
        self.abort_upload()
        made = self._call("create_multipart_upload", key, Metadata={_STAMP: stamp})
        upload = _Upload(key, stamp, self._required(made, "UploadId"))
        self._remember(upload)
        return upload, []

    def _etags_so_far(self, upload: _Upload) -> list[str]:
        etags: list[str] = []
        while len(etags) < _MAX_PARTS:
            page = self._call(
                "list_parts", upload.key, UploadId=upload.id, PartNumberMarker=len(etags)
            )
            count = len(etags)
            for part in page.get("Parts", ()):
                if part.get("PartNumber") == len(etags) + 1:
                    etags.append(self._required(part, "ETag"))
            if len(etags) == count or not page.get("IsTruncated"):
                break
        return etags

    def _send_parts(
        self, source: StoredSource, entry: Entry, upload: _Upload, etags: list[str], end_bytes: int
    ) -> None:
        """`end_bytes` is the transfer's progress once this file is done."""
        chunks_per_part = math.ceil(entry.size_bytes / (CHUNK_BYTES * _MAX_PARTS))
        part_bytes = chunks_per_part * CHUNK_BYTES
        first = len(etags) if has_regular_chunks(entry) else 0
        pieces = source.read(entry.chunks[first * chunks_per_part :])
        for number, data in enumerate(batches.cut(pieces, part_bytes), first + 1):
            if number > len(etags):
                place = {"UploadId": upload.id, "PartNumber": number}
                sent = self._call("upload_part", upload.key, **place, **_body(data))
                etags.append(self._required(sent, "ETag"))
            left_bytes = max(0, entry.size_bytes - number * part_bytes)
            self._run.progress.done_bytes = end_bytes - left_bytes

    def _complete(self, chosen: Chosen, upload: _Upload, etags: list[str]) -> None:
        parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, 1)]
        whole = {"UploadId": upload.id, "MultipartUpload": {"Parts": parts}}
        try:
            self._call("complete_multipart_upload", upload.key, **whole)
        except Failed as error:
            # An earlier try may have worked, and only its answer been lost.
            if error.code != "not_found" or not self._is_there(chosen):
                raise

    def _remember(self, upload: _Upload | None) -> None:
        self._upload = upload
        with self._run.write() as (_, row):
            row.multipart_upload = upload._asdict() if upload else None

    def _call(self, operation: str, key: str, **parameters: object) -> dict[str, Any]:
        return self._client.call(operation, Bucket=self._address.bucket, Key=key, **parameters)

    def _required(self, answer: dict[str, Any], field: str) -> str:
        if not answer.get(field):
            raise errors.not_understood(self._client.host)
        return str(answer[field])


def _body(data: bytes) -> dict[str, object]:
    """With the checksum by which the bucket refuses a damaged one."""
    md5 = hashlib.md5(data, usedforsecurity=False).digest()
    return {"Body": data, "ContentMD5": base64.b64encode(md5).decode()}
