"""Moves files to and from a volume in chunks: large ones side by side, small ones together.

A chunk that the other side has is never sent, which is also how a transfer resumes.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from gardu.client.transport import Transport
from gardu.errors import ApiError, GarduError
from gardu.files import chunks
from gardu.files.chunks import CHUNK_BYTES, DAMAGED, LENGTH_BYTES, MOST_SMALL_CHUNKS, SMALL_BYTES
from gardu.messages import Message
from gardu.models import Changed, Entry, Manifest

_STREAMS = 4
_TIMEOUT_SECONDS = 300
_BATCH_TEXT_BYTES = 900_000
_BATCH_FILE_BYTES = 2**30
_Item = TypeVar("_Item")
_Page = TypeVar("_Page", bound=Manifest)
_Changed = TypeVar("_Changed", bound=Changed)
Place = str | Path


class Persist(Protocol):
    """Repeats a request while the server is away."""

    def __call__(self, request: Callable[[], _Item], /) -> _Item: ...


class Upload(NamedTuple):
    entry: Entry
    source: Path | bytes = b""  # A small file has been read already.

    def as_json(self) -> dict[str, object]:
        return {name: value for name, value in self.entry._asdict().items() if value is not None}

    @property
    def weight(self) -> float:
        """A batch weighs at most 1."""
        entry = self.entry
        text_bytes = 200 + 6 * (len(entry.path) + len(entry.target or "")) + 70 * len(entry.chunks)
        most_bytes = 2 * CHUNK_BYTES if isinstance(self.source, bytes) else _BATCH_FILE_BYTES
        return text_bytes / _BATCH_TEXT_BYTES + entry.size_bytes / most_bytes


@dataclass(frozen=True)
class Mover:
    http: Transport
    route: str  # The volume's.
    persist: Persist
    advance: Callable[[int], None] = lambda size_bytes: None

    def pages(self, answer: type[_Page], **params: object) -> Iterator[_Page]:
        """All of one version of the volume. The next page is fetched while one is used."""

        def fetch(**more: object) -> bytes:
            options = {"params": params | more, "timeout": _TIMEOUT_SECONDS}
            return self.persist(partial(self.http.read, "GET", f"{self.route}/manifest", **options))

        page, pool = answer.model_validate_json(fetch()), ThreadPoolExecutor(1)
        try:
            while page.next_cursor:
                following = pool.submit(fetch, cursor=page.next_cursor)
                yield page
                page = answer.model_validate_json(following.result())
            yield page
        finally:
            pool.shutdown(wait=False)

    def entries(self, **params: object) -> Iterator[Entry]:
        return (entry for page in self.pages(Manifest, **params) for entry in page.entries)

    def change(self, answer: type[_Changed], **body: Any) -> _Changed:
        route = f"{self.route}/changes"
        post = partial(self.http.call, answer, "POST", route, json=body, timeout=_TIMEOUT_SECONDS)
        return self.persist(post)

    def upload(self, uploads: Iterable[Upload]) -> None:
        """Each file appears whole, or not at all. The next batch is read while one is sent."""
        sending: Future[None] | None = None
        with ThreadPoolExecutor(1) as pool:
            for batch in batches(uploads, lambda upload: upload.weight):
                if sending:
                    sending.result()
                    sending = None
                if all(isinstance(upload.source, bytes) for upload in batch):
                    sending = pool.submit(self._upload_batch, batch)
                else:
                    self._upload_batch(batch)  # Here, so that Ctrl-C need not wait for it.
            if sending:
                sending.result()

    def _upload_batch(self, batch: Sequence[Upload]) -> None:
        put = [upload.as_json() for upload in batch]
        missing = self.change(Changed, put=put).missing
        if changed := self.send(batch, missing):
            raise ApiError(422, DAMAGED, Message("files.changed_while_sent", path=changed[0]))
        if missing and self.change(Changed, put=put).missing:
            raise GarduError(Message("files.upload_lost"))

    def send(self, uploads: Iterable[Upload], missing: Iterable[str]) -> list[str]:
        """Send those chunks. Return the paths of the files that have changed meanwhile."""
        unsent, small, sends = set(missing), [], []
        changed: list[str] = []
        for entry, source in uploads:
            for span in chunks.spans(entry.size_bytes, entry.chunks):
                if span[0] not in unsent:
                    self.advance(span[2])
                elif isinstance(source, bytes):
                    small.append(source)
                else:
                    sends.append(partial(self._send_chunk, source, entry.path, changed, *span))
                unsent.discard(span[0])
        for batch in batches(small, lambda data: _weight_of_small(len(data))):
            sends.append(partial(self._send_small, batch))
        _run_in_parallel(sends)
        return changed

    def _send_small(self, batch: Sequence[bytes]) -> None:
        body = b"".join(len(data).to_bytes(LENGTH_BYTES) + data for data in batch)
        options = {"content": lambda: body, "timeout": _TIMEOUT_SECONDS}
        self.persist(partial(self.http.read, "POST", f"{self.route}/chunks", **options))
        self.advance(sum(map(len, batch)))

    def _send_chunk(
        self, source: Path, path: str, changed: list[str], sha256: str, offset: int, size_bytes: int
    ) -> None:
        if path in changed:
            return
        route, headers = f"{self.route}/chunks/{sha256}", {"Content-Length": str(size_bytes)}
        with source.open("rb", buffering=0) as file:
            content = partial(chunks.pieces, file, offset, size_bytes)
            options = {"content": content, "headers": headers, "timeout": _TIMEOUT_SECONDS}
            try:
                self.persist(partial(self.http.read, "PUT", route, **options))
            except ApiError as error:
                if error.code != DAMAGED:
                    raise
                changed.append(path)
        self.advance(size_bytes)

    def fill(self, files: Iterable[tuple[Entry, Place, Place | None]]) -> None:
        """Make each file whole in place. The third of each is a copy that may have its chunks."""
        takes, small = [], []
        for entry, target, spare in files:
            if entry.size_bytes <= SMALL_BYTES:
                small.append((entry, target))
                continue
            with open(target, "ab") as draft:
                has_begun = os.fstat(draft.fileno()).st_blocks > 0
                draft.truncate(entry.size_bytes)
            for span in chunks.spans(entry.size_bytes, entry.chunks):
                takes.append(partial(self._take_chunk, target, has_begun, spare, *span))
        for batch in batches(small, lambda pair: _weight_of_small(pair[0].size_bytes)):
            takes.append(partial(self._take_small, batch))
        _run_in_parallel(takes)

    def _take_small(self, batch: Sequence[tuple[Entry, Place]]) -> None:
        body = {"chunks": [sha256 for entry, _ in batch for sha256 in entry.chunks]}
        route = f"{self.route}/chunks/download"
        post = partial(self.http.read, "POST", route, json=body, timeout=_TIMEOUT_SECONDS)
        together, offset = self.persist(post) if body["chunks"] else b"", 0
        for entry, target in batch:
            data = together[offset : offset + entry.size_bytes]
            offset += entry.size_bytes
            if chunks.checksums_of_small(data) != entry.chunks:
                raise _damaged(entry.chunks[0])
            with open(target, "wb") as file:
                file.write(data)
        self.advance(offset)

    def _take_chunk(
        self,
        target: Place,
        has_begun: bool,
        spare: Place | None,
        sha256: str,
        offset: int,
        size_bytes: int,
    ) -> None:
        def write(pieces: Iterable[bytes]) -> bool:
            digest, left_bytes = hashlib.sha256(), size_bytes
            file.seek(offset)
            for piece in pieces:
                digest.update(piece)
                left_bytes -= file.write(piece[:left_bytes])
            return digest.hexdigest() == sha256

        def copy(source: Place) -> bool:
            try:
                with open(source, "rb") as opened:
                    is_long_enough = os.fstat(opened.fileno()).st_size >= offset + size_bytes
                    return is_long_enough and write(chunks.pieces(opened, offset, size_bytes))
            except OSError:
                return False

        def get() -> bool:
            route = f"{self.route}/chunks/{sha256}"
            with self.http.stream("GET", route, timeout=_TIMEOUT_SECONDS) as response:
                return write(response.iter_bytes())

        with open(target, "r+b") as file:
            is_there = has_begun and chunks.checksum_of_span(file, offset, size_bytes) == sha256
            if not (is_there or (spare and copy(spare)) or self.persist(get)):
                raise _damaged(sha256)
        self.advance(size_bytes)


def _damaged(sha256: str) -> ApiError:
    return ApiError(422, DAMAGED, Message("files.chunk_damaged", sha256=sha256))


def _weight_of_small(size_bytes: int) -> float:
    return 1 / MOST_SMALL_CHUNKS + (size_bytes + LENGTH_BYTES) / CHUNK_BYTES


def batches(items: Iterable[_Item], weight_of: Callable[[_Item], float]) -> Iterator[list[_Item]]:
    """Each weighs at most 1, or is one item."""
    batch: list[_Item] = []
    total = 0.0
    for item in items:
        weight = weight_of(item)
        if batch and total + weight > 1:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += weight
    if batch:
        yield batch


def _run_in_parallel(tasks: Sequence[Callable[[], None]]) -> None:
    pool = ThreadPoolExecutor(_STREAMS)
    try:
        for future in [pool.submit(task) for task in tasks]:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
