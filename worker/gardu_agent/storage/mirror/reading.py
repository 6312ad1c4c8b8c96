"""Turns what stands at a path into a volume's entry."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from gardu.client.mover import Upload
from gardu.files import chunks, tree
from gardu.models import Entry


def path_of(descriptor: int) -> Path:
    """It leads to the same file, whatever the job renames."""
    return Path(f"/proc/self/fd/{descriptor}")


def read_file(
    path: str, descriptor: int, status: os.stat_result, advance: Callable[[int], None]
) -> Upload:
    """As far as it had grown at `status`. A large file's descriptor must stay open to be sent."""
    entry = tree.entry_of(path, status)
    if status.st_size <= chunks.SMALL_BYTES:
        data = os.pread(descriptor, status.st_size, 0)
        advance(len(data))
        checksums = chunks.checksums_of_small(data)
        return Upload(entry._replace(size_bytes=len(data), chunks=checksums), data)
    with path_of(descriptor).open("rb") as file:
        checksums = chunks.checksums_of(file, status.st_size, advance)
    return Upload(entry._replace(size_bytes=status.st_size, chunks=checksums), path_of(descriptor))


def whole_checksum(descriptor: int, size_bytes: int, advance: Callable[[int], None]) -> str:
    digest = hashlib.sha256()
    with path_of(descriptor).open("rb") as file:
        for piece in chunks.pieces(file, 0, size_bytes):
            digest.update(piece)
            advance(0)
    return digest.hexdigest()


def only_appends(upload: Upload, earlier: Entry) -> bool:
    """Whether it begins with all of the earlier content."""
    entry, source = upload
    if earlier.kind != "file" or entry.size_bytes < earlier.size_bytes:
        return False
    if not earlier.chunks:
        return True
    *whole, (sha256, offset, size_bytes) = chunks.spans(earlier.size_bytes, earlier.chunks)
    if isinstance(source, bytes):
        return chunks.checksums_of_small(source[:size_bytes]) == [sha256]
    with source.open("rb") as file:
        has_same_end = chunks.checksum_of_span(file, offset, size_bytes) == sha256
    return has_same_end and entry.chunks[: len(whole)] == earlier.chunks[:-1]
