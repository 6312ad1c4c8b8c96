"""Moves files to and from a volume in chunks.

A chunk that the other side has is never sent, which is also how a transfer resumes.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from gardu.client.transport import Transport
from gardu.errors import ApiError, GarduError
from gardu.files.chunks import DAMAGED, spans
from gardu.messages import Message
from gardu.models import Changed, VolumeFile

_STREAMS = 4
_PIECE_BYTES = 2**20
_TIMEOUT_SECONDS = 300
_BATCH_TEXT_BYTES = 500_000
_BATCH_FILE_BYTES = 2**30
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Mover:
    http: Transport
    route: str  # The volume's.
    persist: Callable[[Callable[[], None]], None]  # Repeats a request while the server is away.
    advance: Callable[[int], None] = lambda size_bytes: None

    def upload(self, files: Iterable[tuple[VolumeFile, Path]]) -> None:
        """Each file appears in the volume whole, or not at all."""
        for batch in _batches(files, _weight):
            put = [file.model_dump(exclude={"updated_at"}) for file, _ in batch]
            missing = set(self._change({"put": put}))
            sends = []
            for file, source in batch:
                for span in spans(file):
                    if span[0] in missing:
                        missing.remove(span[0])
                        sends.append(partial(self._send, source, file.path, *span))
                    else:
                        self.advance(span[2])
            _run_in_parallel(sends)
            if sends and self._change({"put": put}):
                raise GarduError(Message("files.upload_lost"))

    def remove(self, paths: Sequence[str]) -> None:
        for batch in _batches(paths, lambda path: 6 * len(path) / _BATCH_TEXT_BYTES):
            self._change({"remove": batch})

    def fill(self, files: Iterable[tuple[VolumeFile, Path, Path | None]]) -> None:
        """Make each file whole in place. The third of each is a copy that may have its chunks."""
        takes = []
        for file, target, spare in files:
            with target.open("ab") as draft:
                has_begun = os.fstat(draft.fileno()).st_blocks > 0
                draft.truncate(file.size_bytes)
            takes += [partial(self._take, target, has_begun, spare, *s) for s in spans(file)]
        _run_in_parallel(takes)

    def _change(self, body: dict[str, object]) -> list[str]:
        answers = []

        def post() -> None:
            route = f"{self.route}/changes"
            answers.append(
                self.http.call(Changed, "POST", route, json=body, timeout=_TIMEOUT_SECONDS)
            )

        self.persist(post)
        return answers[0].missing

    def _send(self, source: Path, path: str, sha256: str, offset: int, size_bytes: int) -> None:
        def put() -> None:
            route = f"{self.route}/chunks/{sha256}"
            pieces = partial(_pieces, source, offset, size_bytes)
            options = {"content": pieces, "headers": {"Content-Length": str(size_bytes)}}
            with self.http.stream("PUT", route, timeout=_TIMEOUT_SECONDS, **options):
                pass

        try:
            self.persist(put)
        except ApiError as error:
            if error.code != DAMAGED:
                raise
            message = Message("files.changed_while_sent", path=path)
            raise ApiError(error.status, DAMAGED, message) from None
        self.advance(size_bytes)

    def _take(
        self,
        target: Path,
        has_begun: bool,
        spare: Path | None,
        sha256: str,
        offset: int,
        size_bytes: int,
    ) -> None:
        def get() -> None:
            route, digest = f"{self.route}/chunks/{sha256}", hashlib.sha256()
            file.seek(offset)
            with self.http.stream("GET", route, timeout=_TIMEOUT_SECONDS) as response:
                for piece in response.iter_bytes():
                    digest.update(piece)
                    file.write(piece[: max(0, offset + size_bytes - file.tell())])
            if digest.hexdigest() != sha256:
                raise ApiError(422, DAMAGED, Message("files.chunk_damaged", sha256=sha256))

        with target.open("r+b") as file:
            if has_begun and _intact(target, sha256, offset, size_bytes):
                pass
            elif spare and (data := _intact(spare, sha256, offset, size_bytes)):
                file.seek(offset)
                file.write(data)
            else:
                self.persist(get)
        self.advance(size_bytes)


def _pieces(source: Path, offset: int, size_bytes: int) -> Iterator[bytes]:
    """A file that has shrunk is filled up, so that it fails its checksum like any other change."""
    with source.open("rb") as file:
        file.seek(offset)
        for left_bytes in range(size_bytes, 0, -_PIECE_BYTES):
            piece_bytes = min(left_bytes, _PIECE_BYTES)
            yield file.read(piece_bytes).ljust(piece_bytes, b"\0")


def _intact(source: Path, sha256: str, offset: int, size_bytes: int) -> bytes | None:
    try:
        with source.open("rb") as file:
            file.seek(offset)
            data = file.read(size_bytes)
    except OSError:
        return None
    return data if hashlib.sha256(data).hexdigest() == sha256 else None


def _weight(item: tuple[VolumeFile, Path]) -> float:
    file = item[0]
    text_bytes = 100 + 6 * len(file.path) + 70 * len(file.chunks)
    return text_bytes / _BATCH_TEXT_BYTES + file.size_bytes / _BATCH_FILE_BYTES


def _batches(items: Iterable[_Item], weight_of: Callable[[_Item], float]) -> Iterator[list[_Item]]:
    """Each weighs at most 1, or is one item."""
    batch: list[_Item] = []
    weight = 0.0
    for item in items:
        if batch and weight + weight_of(item) > 1:
            yield batch
            batch, weight = [], 0
        batch.append(item)
        weight += weight_of(item)
    if batch:
        yield batch


def _run_in_parallel(tasks: Sequence[Callable[[], None]]) -> None:
    pool = ThreadPoolExecutor(_STREAMS)
    try:
        for future in [pool.submit(task) for task in tasks]:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
