"""Copies the stores' objects into a backup and out of it. There, each is named by its checksum."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from gardu.errors import GarduError
from gardu_server.core.errors import Unavailable
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.settings import Settings
from gardu_server.jobs import logs
from gardu_server.storage import blobs, code, outputs, stores
from gardu_server.storage.volumes import chunks

FOLDER = "files"


def save(settings: Settings, copy: Platform, folder: Path) -> set[str]:
    """Return the names of all that the copy of the database needs."""
    own = settings.model_copy(update={"store": str(folder / FOLDER)})
    names = set()
    with copy.write() as tx:
        for sha256, blob in _referenced_blobs(tx):
            try:
                if not _path_in(folder, sha256).exists():
                    kept = blobs.Blob(None, f"{sha256[:2]}/{sha256}", blob.size_bytes)
                    _put(own, kept, blob.read(settings), sha256, blob.key)
                names.add(sha256)
            except Unavailable:
                if not chunks.drop_if_unused(tx, sha256):
                    raise GarduError(
                        f"{blob.key} cannot be copied. Check the store and the free space; if it "
                        "was deleted since the backup began, run this again"
                    ) from None
    return names


def restore(settings: Settings, source: Tx, folder: Path) -> None:
    for sha256, blob in _referenced_blobs(source):
        path = _path_in(folder, sha256)
        with path.open("rb") as file:
            pieces = iter(partial(file.read, stores.PIECE_BYTES), b"")
            _put(settings, blob, pieces, sha256, str(path))


def files_in(folder: Path) -> Iterator[Path]:
    return (folder / FOLDER / "blobs").glob("*/*")


def prune(folder: Path, names: set[str]) -> None:
    """So that what was deleted or erased leaves the backup too."""
    for file in files_in(folder):
        if file.name not in names:
            file.unlink()


def _referenced_blobs(tx: Tx) -> Iterator[tuple[str, blobs.Blob]]:
    for owner in (code, outputs, logs, chunks):
        yield from owner.every_blob(tx)


def _path_in(folder: Path, sha256: str) -> Path:
    return folder / FOLDER / "blobs" / sha256[:2] / sha256


def _put(
    settings: Settings, blob: blobs.Blob, pieces: Iterable[bytes], sha256: str, origin: str
) -> None:
    with blobs.drafting(settings, blob.store) as upload:
        for piece in pieces:
            upload.write(piece)
        if upload.sha256 != sha256:
            raise GarduError(f"{origin} is damaged: its checksum differs")
        stores.named(settings, blob.store).put(blob.key, upload.draft)
