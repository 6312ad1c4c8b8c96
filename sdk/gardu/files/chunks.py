"""A volume's file as chunks that are named by their SHA-256."""

import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from gardu.errors import InputError
from gardu.messages import Message
from gardu.models import VolumeFile

CHUNK_BYTES = 16 * 2**20
MAX_FILE_BYTES = 200 * 2**30  # Its list of chunks still fits in one request.
DAMAGED = "checksum_mismatch"


def spans(file: VolumeFile) -> Iterator[tuple[str, int, int]]:
    """Each chunk's checksum, offset and size."""
    for number, sha256 in enumerate(file.chunks):
        offset = number * CHUNK_BYTES
        yield sha256, offset, min(CHUNK_BYTES, file.size_bytes - offset)


def check_size(name: str, size_bytes: int) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise InputError(Message("files.file_too_large", name=name, most_bytes=MAX_FILE_BYTES))


def describe(source: Path, path: str, advance: Callable[[int], None]) -> VolumeFile:
    checksums, size_bytes = [], 0
    with source.open("rb") as file:
        status = os.fstat(file.fileno())
        check_size(path, status.st_size)
        while data := file.read(min(CHUNK_BYTES, status.st_size - size_bytes)):
            checksums.append(hashlib.sha256(data).hexdigest())
            size_bytes += len(data)
            advance(len(data))
    is_executable = bool(status.st_mode & 0o100)
    return VolumeFile(
        path=path, size_bytes=size_bytes, chunks=checksums, is_executable=is_executable
    )
