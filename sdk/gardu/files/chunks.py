"""A volume's file as chunks that are named by their SHA-256."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from gardu.errors import InputError
from gardu.messages import Message

CHUNK_BYTES = 16 * 2**20
MAX_FILE_BYTES = 200 * 2**30  # Its list of chunks still fits in one request.
SMALL_BYTES = 2**20  # Chunks up to this size travel, and are stored, many together.
MOST_SMALL_CHUNKS = 2000  # In one request.
LENGTH_BYTES = 4  # Before each chunk of such a request, its length, big-endian.
DAMAGED = "checksum_mismatch"
_PIECE_BYTES = 2**20
_HASHING_THREADS = min(4, os.cpu_count() or 1)


def spans(size_bytes: int, checksums: list[str]) -> Iterator[tuple[str, int, int]]:
    """Each chunk's checksum, offset and size. An output of 0.1.0 is one chunk, of any size."""
    for number, sha256 in enumerate(checksums):
        offset, is_last = number * CHUNK_BYTES, number == len(checksums) - 1
        yield sha256, offset, size_bytes - offset if is_last else CHUNK_BYTES


def check_size(name: str, size_bytes: int) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise InputError(Message("files.file_too_large", name=name, most_bytes=MAX_FILE_BYTES))


def checksums_of_small(data: bytes) -> list[str]:
    return [hashlib.sha256(data).hexdigest()] if data else []


def checksums_of(file: BinaryIO, size_bytes: int, advance: Callable[[int], None]) -> list[str]:
    """Of its first so many bytes, on several cores."""
    turn = threading.Lock()

    def of_chunk(offset: int) -> str:
        digest, end = hashlib.sha256(), min(offset + CHUNK_BYTES, size_bytes)
        for start in range(offset, end, _PIECE_BYTES):
            with turn:
                file.seek(start)
                data = file.read(min(_PIECE_BYTES, end - start))
            digest.update(data)
        advance(end - offset)
        return digest.hexdigest()

    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        return list(pool.map(of_chunk, range(0, size_bytes, CHUNK_BYTES)))


def checksum_of_span(file: BinaryIO, offset: int, size_bytes: int) -> str:
    digest = hashlib.sha256()
    for piece in pieces(file, offset, size_bytes):
        digest.update(piece)
    return digest.hexdigest()


def pieces(file: BinaryIO, offset: int, size_bytes: int) -> Iterator[bytes]:
    """A file that has shrunk is filled up, so that it fails its checksum like any other change."""
    file.seek(offset)
    for left_bytes in range(size_bytes, 0, -_PIECE_BYTES):
        piece_bytes = min(left_bytes, _PIECE_BYTES)
        yield file.read(piece_bytes).ljust(piece_bytes, b"\0")
