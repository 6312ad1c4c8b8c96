"""Groups files and cuts bytes, so that a transfer holds about one chunk in memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from gardu.files.chunks import CHUNK_BYTES

_MAX_FILES = 500
_Item = TypeVar("_Item")


def is_large(size_bytes: int | None) -> bool:
    return size_bytes is None or size_bytes > CHUNK_BYTES


def of_files(
    items: Iterable[_Item], size_of: Callable[[_Item], int | None]
) -> Iterator[list[_Item]]:
    """A large file is alone in its batch."""
    batch: list[_Item] = []
    batch_bytes = 0
    for item in items:
        size_bytes = size_of(item)
        size_bytes = CHUNK_BYTES + 1 if size_bytes is None else size_bytes
        if batch and (batch_bytes + size_bytes > CHUNK_BYTES or len(batch) == _MAX_FILES):
            yield batch
            batch, batch_bytes = [], 0
        batch.append(item)
        batch_bytes += size_bytes
    if batch:
        yield batch


def cut(pieces: Iterable[bytes], size_bytes: int = CHUNK_BYTES) -> Iterator[bytes]:
    """Into parts of exactly this size, and a last one that may be shorter."""
    held = bytearray()
    for piece in pieces:
        held += piece
        while len(held) >= size_bytes:
            yield bytes(memoryview(held)[:size_bytes])
            del held[:size_bytes]
    if held:
        yield bytes(held)
