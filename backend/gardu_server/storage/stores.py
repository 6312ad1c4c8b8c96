"""Where bytes are kept: a folder, which may be a shared mount, or an S3-compatible bucket."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Protocol
from urllib.parse import parse_qs, unquote, urlsplit

import structlog

from gardu.messages import Message
from gardu_server.core.birth_times import birth_ns
from gardu_server.core.errors import Unavailable
from gardu_server.core.settings import Settings

log = structlog.get_logger()

PIECE_BYTES = 2**20
UNAVAILABLE = Message("storage.unavailable")


class Store(Protocol):
    drafts: Path  # Where a file is written before it is put.

    def put(self, key: str, draft: Path) -> None:
        """It appears whole or not at all. The draft may be gone afterwards."""

    def read(self, key: str, start: int = 0, size_bytes: int | None = None) -> Iterator[bytes]:
        """It raises at once, and not on the first piece, if the object cannot be had."""

    def delete(self, key: str) -> None: ...

    def delete_under(self, folder: str) -> None: ...

    def keys_under(self, folder: str) -> list[str]: ...

    def written_ns(self, key: str) -> int | None:
        """When this store got the object, which a copy of the store does not keep; or None."""


def name_for(settings: Settings, region: str | None) -> str | None:
    """The region, if it has a store of its own. None is the server's."""
    return region if region in settings.region_stores else None


def named(settings: Settings, name: str | None) -> Store:
    return _open(address_of(settings, name))


def address_of(settings: Settings, name: str | None) -> str:
    if name and name not in settings.region_stores:
        raise Unavailable(Message("storage.store_not_attached", region=name))
    return settings.region_stores[name] if name else settings.store or str(settings.data_dir)


@lru_cache(maxsize=64)
def _open(address: str) -> Store:
    return Bucket(address) if address.startswith("s3://") else Folder(Path(address) / "blobs")


@contextmanager
def as_unavailable(*errors: type[Exception]) -> Iterator[None]:
    caught: tuple[type[Exception], ...] = OSError, *errors
    try:
        yield
    except caught as error:
        log.warning("a store has failed", error=repr(error))
        raise Unavailable(UNAVAILABLE) from None


def _pieces(source: IO[bytes], *errors: type[Exception]) -> Iterator[bytes]:
    with closing(source), as_unavailable(*errors):
        yield from iter(partial(source.read, PIECE_BYTES), b"")


class Folder:
    def __init__(self, root: Path) -> None:
        self._root, self.drafts = root, root / "drafts"

    def put(self, key: str, draft: Path) -> None:
        target = self._root / key
        with as_unavailable():
            _fsync(draft)
            target.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            draft.replace(target)
            _fsync(target.parent)

    def read(self, key: str, start: int = 0, size_bytes: int | None = None) -> Iterator[bytes]:
        with as_unavailable():
            file = (self._root / key).open("rb")
            file.seek(start)
            if size_bytes is not None:
                with file:
                    return iter([file.read(size_bytes)])
        return _pieces(file)

    def delete(self, key: str) -> None:
        with as_unavailable():
            (self._root / key).unlink(missing_ok=True)

    def delete_under(self, folder: str) -> None:
        with as_unavailable(), suppress(FileNotFoundError):
            shutil.rmtree(self._root / folder)

    def keys_under(self, folder: str) -> list[str]:
        with as_unavailable():
            files = (path for path in (self._root / folder).rglob("*") if path.is_file())
            return [str(file.relative_to(self._root)) for file in files]

    def written_ns(self, key: str) -> int | None:
        with as_unavailable(), suppress(FileNotFoundError):
            return birth_ns(self._root / key)
        return None


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Bucket:
    """`s3://KEY:SECRET@bucket/prefix?endpoint=URL&region=NAME`. All but the bucket is optional."""

    def __init__(self, address: str) -> None:
        import boto3  # Slow to import, and most installations have no bucket.
        from boto3.s3.transfer import TransferConfig
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError

        parts = urlsplit(address)
        options = {name: values[-1] for name, values in parse_qs(parts.query).items()}
        self.drafts = Path(tempfile.gettempdir(), f"gardu-drafts-{os.geteuid()}")
        self._bucket, self._prefix = parts.hostname, f"{parts.path.strip('/')}/".lstrip("/")
        self._errors = BotoCoreError, ClientError, boto3.exceptions.Boto3Error
        self._transfer = TransferConfig(multipart_threshold=64 * 2**20, use_threads=False)
        self._client = boto3.session.Session().client(
            "s3",
            endpoint_url=options.get("endpoint"),
            region_name=options.get("region"),
            aws_access_key_id=parts.username and unquote(parts.username),
            aws_secret_access_key=parts.password and unquote(parts.password),
            config=Config(
                connect_timeout=5,
                retries={"mode": "standard", "max_attempts": 2},
                max_pool_connections=40,
                s3={"addressing_style": "path" if "endpoint" in options else "auto"},
                # Many S3-compatible servers refuse the trailing checksums that are the default.
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            ),
        )

    def put(self, key: str, draft: Path) -> None:
        with as_unavailable(*self._errors):
            place = self._bucket, self._prefix + key
            self._client.upload_file(str(draft), *place, Config=self._transfer)

    def read(self, key: str, start: int = 0, size_bytes: int | None = None) -> Iterator[bytes]:
        last = "" if size_bytes is None else start + size_bytes - 1
        span = {"Range": f"bytes={start}-{last}"} if start or size_bytes else {}
        with as_unavailable(*self._errors):
            found = self._client.get_object(Bucket=self._bucket, Key=self._prefix + key, **span)
        return _pieces(found["Body"], *self._errors)

    def delete(self, key: str) -> None:
        with as_unavailable(*self._errors):
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + key)

    def delete_under(self, folder: str) -> None:
        for key in self.keys_under(folder):
            self.delete(key)

    def keys_under(self, folder: str) -> list[str]:
        with as_unavailable(*self._errors):
            listing = self._client.get_paginator("list_objects_v2")
            pages = listing.paginate(Bucket=self._bucket, Prefix=f"{self._prefix}{folder}/")
            keys = [found["Key"] for page in pages for found in page.get("Contents", ())]
        return [key.removeprefix(self._prefix) for key in keys]

    def written_ns(self, key: str) -> int | None:
        with as_unavailable(*self._errors):
            try:
                found = self._client.head_object(Bucket=self._bucket, Key=self._prefix + key)
            except self._client.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] != 404:
                    raise
                return None
        return int(found["LastModified"].timestamp()) * 10**9
