"""Fetches the files that a job's nodes could not deliver and are keeping."""

import io
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath

from gardu.errors import ServerUnreachable
from gardu.models import Undelivered
from gardu.protocol import FETCH_SECONDS
from gardu.transport import Transport, path, persistently


class _Body(io.RawIOBase):
    """A response as the file that `tarfile` reads."""

    def __init__(self, pieces: Iterator[bytes], advance: Callable[[int], None]) -> None:
        self._pieces, self._advance, self._rest = pieces, advance, memoryview(b"")

    def read(self, size: int = -1) -> bytes:
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        data, self._rest = self._rest[:size], self._rest[size:]
        self._advance(len(data))
        return bytes(data)


class Fetcher:
    """Puts each file among the job's outputs, and never in the place of another."""

    def __init__(
        self, http: Transport, folder: Path, taken: list[str], advance: Callable[[int], None]
    ) -> None:
        self._http, self._folder, self._advance = http, folder, advance
        self._files, self._folders = set[str](), set[str]()
        for name in taken:
            self._take(name)

    def fetch(self, job_id: str, kept: Undelivered, prefix: str) -> list[Path]:
        """`prefix` is the folder of that node's outputs."""
        saved: list[Path] = []
        route = path("/v1/jobs/{}/undelivered/{}", job_id, kept.id)
        persistently(partial(self._go_on, route, kept, prefix, saved))
        return saved

    def _go_on(self, route: str, kept: Undelivered, prefix: str, saved: list[Path]) -> None:
        options = {"params": {"skip_files": len(saved)}, "timeout": 2 * FETCH_SECONDS}
        with self._http.stream("GET", route, **options) as response:
            body = _Body(response.iter_bytes(), self._advance)
            try:
                with tarfile.open(fileobj=body, mode="r|", bufsize=2**20) as archive:
                    for member in archive:
                        name = self._name_for(member.name, kept, prefix)
                        self._save(archive, member, name)
                        saved.append(self._folder / name)
            except tarfile.ReadError as error:
                raise ServerUnreachable(f"the files from {kept.node} broke off: {error}") from None

    def _save(self, archive: tarfile.TarFile, member: tarfile.TarInfo, name: str) -> None:
        """The file appears only once it is whole."""
        draft = str(PurePosixPath(name).with_name(".undelivered.part"))
        archive.extract(member.replace(name=draft), self._folder, filter="data")
        (self._folder / draft).replace(self._folder / name)
        self._take(name)

    def _name_for(self, name: str, kept: Undelivered, prefix: str) -> str:
        wanted = prefix + name.removeprefix("outputs/")
        above = {str(parent) for parent in PurePosixPath(wanted).parents}
        if wanted in self._files or wanted in self._folders or above & self._files:
            return f"undelivered-attempt-{kept.attempt}-node-{kept.node_rank}/{name}"
        return wanted

    def _take(self, name: str) -> None:
        self._files.add(name)
        self._folders.update(str(parent) for parent in PurePosixPath(name).parents)
