"""Copies between volumes, and from a job's files. Chunks that the target can use do not move."""

import io
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from gardu.errors import InputError
from gardu.files import chunks as chunk_rules
from gardu.files.spool import Spool
from gardu.messages import Message, message_of
from gardu.spec.fields import path_in_volume
from gardu_server.storage.models import Space
from gardu_server.storage.transfers import batches
from gardu_server.storage.transfers.errors import Failed, shown
from gardu_server.storage.transfers.run import Run
from gardu_server.storage.transfers.stored_source import Chosen, StoredSource, has_regular_chunks
from gardu_server.storage.volumes import chunks, files
from gardu_server.storage.volumes.files import ChangesIn, FileIn


class Copier:
    def __init__(self, run: Run) -> None:
        self._run, self._source = run, StoredSource(run)
        with run.platform.read() as tx:
            self._space = tx.get_one(Space, run.target_volume(tx).space_id)

    def carry_out(self) -> None:
        with closing(Spool[Chosen]()) as listed:
            target = self._source.list_into(listed, self._run.options.target_path)
            with self._run.write() as (tx, row):
                row.target = f"{self._run.target_volume(tx).name}:/{target}"
            for batch in batches.of_files(listed, lambda chosen: chosen.entry.size_bytes):
                self._run.check()
                self._run.retrying(partial(self._copy, batch, self._run.progress.done_bytes))

    def _copy(self, batch: Sequence[Chosen], done_before_bytes: int) -> None:
        self._run.progress.done_bytes = done_before_bytes
        put = [self._file_in(chosen) for chosen in batch]
        if missing := self._put(put):
            self._bring(put, set(missing))
            if self._put(put):
                raise Failed("too_slow", Message("transfers.too_slow", name=shown(put[0].path)))
        self._run.progress.done_bytes = done_before_bytes + sum(file.size_bytes for file in put)
        self._run.advance(files=sum(file.kind != "folder" for file in put))

    def _file_in(self, chosen: Chosen) -> FileIn:
        entry = chosen.entry
        try:
            path = path_in_volume(chosen.target)
            chunk_rules.check_size(path, entry.size_bytes)
        except InputError as error:
            raise Failed("too_large", message_of(error)) from None
        checksums = entry.chunks
        if not has_regular_chunks(entry):
            parts = batches.cut(self._source.read(entry.chunks))
            checksums = [sha256 for part in parts for sha256 in self._store([part])]
        return FileIn(
            path=path,
            kind=entry.kind,
            size_bytes=entry.size_bytes,
            chunks=checksums,
            mode=entry.mode,
            modified_ns=entry.modified_ns,
            target=entry.target,
        )

    def _put(self, put: list[FileIn]) -> list[str]:
        with self._run.write() as (tx, _):
            volume = self._run.target_volume(tx)
            return files.change(tx, volume, ChangesIn(put=put), is_jobs=False).missing

    def _bring(self, put: Sequence[FileIn], missing: set[str]) -> None:
        """A large file's chunks one at a time, and small files' all together."""
        sizes = {
            sha256: size_bytes
            for file in put
            for sha256, _, size_bytes in chunk_rules.spans(file.size_bytes, file.chunks)
            if sha256 in missing
        }
        for checksums in batches.of_files(sizes, sizes.get):
            together = io.BytesIO(b"".join(self._source.read(checksums)))
            self._store([together.read(sizes[sha256]) for sha256 in checksums])

    def _store(self, contents: Sequence[bytes]) -> list[str]:
        checksums = chunks.store_bytes(self._run.platform, self._space, contents)
        size_bytes = sum(map(len, contents))
        self._run.advance(size_bytes=size_bytes, moved_bytes=size_bytes)
        return checksums
