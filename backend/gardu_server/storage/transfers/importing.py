"""Brings a source's files into a volume. Each appears only once it is whole and checked."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

from sqlalchemy import delete, select

from gardu.errors import InputError
from gardu.files.chunks import CHUNK_BYTES, MAX_FILE_BYTES
from gardu.files.spool import Spool
from gardu.messages import Message
from gardu.spec.fields import path_in_volume
from gardu_server.core.platform import Tx
from gardu_server.storage.models import Space
from gardu_server.storage.transfers import batches, errors
from gardu_server.storage.transfers.errors import Failed, shown
from gardu_server.storage.transfers.models import FetchedChunk
from gardu_server.storage.transfers.requests import path_below, path_of_single_file
from gardu_server.storage.transfers.run import Run
from gardu_server.storage.transfers.sources.base import RemoteFile, Source
from gardu_server.storage.volumes import chunks, files, versions
from gardu_server.storage.volumes.files import ChangesIn, FileIn


class _Wanted(NamedTuple):
    path: str  # In the volume.
    file: RemoteFile

    @property
    def is_folder(self) -> bool:
        return self.file.name.endswith("/")


class Importer:
    def __init__(self, run: Run, source: Source) -> None:
        self._run, self._source, self._platform = run, source, run.platform
        with self._platform.read() as tx:
            volume = run.target_volume(tx)
            self._volume_id, self._space = volume.id, tx.get_one(Space, volume.space_id)

    def carry_out(self) -> None:
        with closing(Spool[_Wanted]()) as listed:
            self._list_into(listed)
            for batch in batches.of_files(listed, lambda wanted: wanted.file.size_bytes):
                self._run.check()
                differing = self._differing(batch)
                if differing and batches.is_large(differing[0].file.size_bytes):
                    self._import_large(differing[0])
                elif differing:
                    self._import_small(differing)
        self._run.progress.size_bytes = self._run.progress.done_bytes

    def _list_into(self, listed: Spool[_Wanted]) -> None:
        """All of it first, so that a name or a size that cannot be stored moves nothing."""
        entries, count, total_bytes, is_size_known = 0, 0, 0, True
        most = self._platform.settings.max_volume_files
        for file in self._source.files():
            if not self._run.options.wants(file.name):
                continue
            wanted = _Wanted(self._path_of(file), file)
            _check_size(file.name, file.size_bytes or 0)
            listed.append(wanted)
            entries, count = entries + 1, count + (not wanted.is_folder)
            total_bytes += file.size_bytes or 0
            is_size_known = is_size_known and file.size_bytes is not None
            if entries > most:
                raise Failed("too_large", Message("transfers.too_many_files", limit=most))
        if not entries:
            raise errors.nothing_at(self._run.transfer.source)
        self._run.begin(count, total_bytes if is_size_known else None)

    def _path_of(self, file: RemoteFile) -> str:
        """A name that would have to be tidied is refused: it could stand for another file's."""
        target = self._run.options.target_path
        name = file.name.removesuffix("/") if file.size_bytes == 0 else file.name
        path = (path_of_single_file if file.is_whole_source else path_below)(target, name)
        try:
            if path and path_in_volume(path) == path:
                return path
        except InputError:
            pass
        if file.is_whole_source:
            raise Failed("bad_name", Message("transfers.needs_file_name"))
        raise Failed("bad_name", Message("transfers.bad_name", name=shown(file.name)))

    def _differing(self, batch: Sequence[_Wanted]) -> list[_Wanted]:
        """The others count as done."""
        with self._platform.read() as tx:
            paths = [wanted.path for wanted in batch]
            stored = versions.rows_at(tx, self._run.target_volume(tx), paths)
        differing = []
        for wanted in batch:
            old = stored.get(wanted.path)
            if old and wanted.is_folder and old.kind == "folder":
                continue
            if old and old.stamp and old.stamp == wanted.file.stamp:
                self._run.advance(1, old.size_bytes)
            else:
                differing.append(wanted)
        return differing

    def _import_small(self, batch: Sequence[_Wanted]) -> None:
        contents = self._run.each(self._read_whole, batch)
        checksums = iter(self._store([data for data in contents if data]))
        put = [
            _file_in(wanted, len(data), [next(checksums)] if data else [])
            for wanted, data in zip(batch, contents, strict=True)
        ]
        with self._run.write() as (tx, _):
            self._put(tx, put)
            self._run.advance(sum(not w.is_folder for w in batch), sum(map(len, contents)))

    def _read_whole(self, wanted: _Wanted) -> bytes:
        if wanted.is_folder:
            return b""
        with self._source.open(wanted.file, 0) as content:
            data = b"".join(self._counted(wanted.file, 0, content.pieces))
        if content.checksum and not content.checksum.matches([data], len(data)):
            raise errors.damaged(wanted.file.name)
        return data

    def _import_large(self, wanted: _Wanted) -> None:
        file = wanted.file
        stored = self._fetched_earlier(file)
        fetch = partial(self._fetch_the_rest, file, stored, self._run.progress.done_bytes)
        try:
            checksums, size_bytes = self._run.retrying(fetch, lambda: len(stored))
        except Failed as error:
            if error.code in ("checksum_mismatch", "source_changed"):
                with self._run.write() as (tx, _):
                    self._forget(tx, file)
            raise
        with self._run.write() as (tx, _):
            self._put(tx, [_file_in(wanted, size_bytes, checksums)])
            self._forget(tx, file)
            self._run.advance(files=1)

    def _fetch_the_rest(
        self, file: RemoteFile, stored: list[str], done_before_bytes: int
    ) -> tuple[list[str], int]:
        """Return all its chunks and its size. `stored` gains those that a next try can keep."""
        checksums, start = list(stored), len(stored) * CHUNK_BYTES
        size_bytes = start
        self._run.progress.done_bytes = done_before_bytes + start
        with self._source.open(file, start) as content:
            expected = content.checksum
            digest = expected.new_hash(file.size_bytes) if expected and not start else None
            for data in batches.cut(self._shown(self._counted(file, start, content.pieces))):
                if digest:
                    digest.update(data)
                checksums += self._store([data])
                size_bytes += len(data)
                # Never the last chunk, so that a resumed request always has bytes to ask for.
                if file.stamp and size_bytes < (file.size_bytes or 0):
                    self._remember(file.stamp, len(stored), checksums[-1])
                    stored.append(checksums[-1])
        if expected and digest:
            is_right = digest.hexdigest() == expected.hex
        else:  # A hash cannot be saved half-way, so a resumed file is read back from the store.
            is_right = not expected or expected.matches(self._read_back(checksums), size_bytes)
        if not is_right:
            raise errors.damaged(file.name)
        return checksums, size_bytes

    def _counted(self, file: RemoteFile, start: int, pieces: Iterator[bytes]) -> Iterator[bytes]:
        """It raises if they do not add up to the size that was listed."""
        size_bytes = start
        for piece in pieces:
            self._run.received(len(piece))
            size_bytes += len(piece)
            _check_size(file.name, size_bytes)
            if file.size_bytes is not None and size_bytes > file.size_bytes:
                break
            yield piece
        if file.size_bytes not in (None, size_bytes):
            raise errors.SourceChanged(file.name)

    def _shown(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            self._run.advance(size_bytes=len(piece))
            yield piece

    def _read_back(self, checksums: list[str]) -> Iterator[bytes]:
        for piece in chunks.read(self._platform, self._space, checksums):
            self._run.check()
            yield piece

    def _store(self, contents: Sequence[bytes]) -> list[str]:
        return self._run.retrying(lambda: chunks.store_bytes(self._platform, self._space, contents))

    def _put(self, tx: Tx, put: list[FileIn]) -> None:
        volume = self._run.target_volume(tx)
        if files.change(tx, volume, ChangesIn(put=put), is_jobs=False).missing:
            raise Failed("too_slow", Message("transfers.too_slow", name=shown(put[0].path)))

    def _fetched_earlier(self, file: RemoteFile) -> list[str]:
        """By any import of this very content, as far as the store still has the chunks."""
        query = select(FetchedChunk).filter_by(volume_id=self._volume_id, stamp=file.stamp)
        with self._platform.read() as tx:
            by_number = {chunk.number: chunk.sha256 for chunk in tx.scalars(query)}
            present = chunks.present(tx, self._space, set(by_number.values()))
        stored: list[str] = []
        while by_number.get(len(stored)) in present:
            stored.append(by_number[len(stored)])
        return stored

    def _remember(self, stamp: str, number: int, sha256: str) -> None:
        with self._run.write() as (tx, _):
            self._run.target_volume(tx)
            place = {"volume_id": self._volume_id, "stamp": stamp, "number": number}
            tx.merge(FetchedChunk(**place, sha256=sha256, created_at=tx.now))

    def _forget(self, tx: Tx, file: RemoteFile) -> None:
        tx.change(delete(FetchedChunk).filter_by(volume_id=self._volume_id, stamp=file.stamp))


def _check_size(name: str, size_bytes: int) -> None:
    if size_bytes > MAX_FILE_BYTES:
        message = Message("files.file_too_large", name=shown(name), most_bytes=MAX_FILE_BYTES)
        raise Failed("too_large", message)


def _file_in(wanted: _Wanted, size_bytes: int, checksums: list[str]) -> FileIn:
    if wanted.is_folder:
        return FileIn(path=wanted.path, kind="folder")
    return FileIn(
        path=wanted.path,
        size_bytes=size_bytes,
        chunks=checksums,
        modified_ns=wanted.file.modified_ns,
        stamp=wanted.file.stamp,
    )
