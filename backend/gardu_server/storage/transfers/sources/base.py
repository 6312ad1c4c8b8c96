"""What an import needs of a source."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, Protocol


class RemoteFile(NamedTuple):
    name: str  # Below the source, as the source gave it. A folder's ends in a slash.
    key: str  # How the source finds it again.
    size_bytes: int | None
    # It differs whenever the content does. Without one, a file is neither skipped nor resumed.
    stamp: str | None
    version: str | None = None  # For the source's own use, such as an ETag.
    modified_ns: int | None = None
    is_whole_source: bool = False  # The source names this one file, and not a folder.


class Checksum(NamedTuple):
    algorithm: Literal["sha256", "md5", "git"]
    hex: str

    def new_hash(self, size_bytes: int | None) -> "hashlib._Hash":
        if self.algorithm == "git":
            return hashlib.sha1(f"blob {size_bytes}\0".encode(), usedforsecurity=False)
        return hashlib.new(self.algorithm, usedforsecurity=False)

    def matches(self, pieces: Iterable[bytes], size_bytes: int) -> bool:
        digest = self.new_hash(size_bytes)
        for piece in pieces:
            digest.update(piece)
        return digest.hexdigest() == self.hex


class Content(NamedTuple):
    pieces: Iterator[bytes]
    checksum: Checksum | None  # Of the whole file.


class Source(Protocol):
    def files(self) -> Iterator[RemoteFile]: ...

    def open(self, file: RemoteFile, start: int) -> AbstractContextManager[Content]:
        """From byte `start` on. It raises `SourceChanged` if this is no longer what was listed."""


def stamp_of(*facts: object) -> str:
    """A hash, since anyone in the organisation may read a stamp, and a URL may be a secret."""
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
