"""Fetches the files that a job's nodes could not deliver and are keeping."""

import io
import tarfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path, PurePosixPath

from gardu.client.transport import Transport, path, persistently
from gardu.errors import GarduError, ServerUnreachable
from gardu.files.output_layout import OUTPUT, origin_of
from gardu.models import Entry, Job, Undelivered
from gardu.protocol.agent import FETCH_SECONDS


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
    """Puts each file among the job's outputs, where it replaces only an earlier version."""

    def __init__(
        self,
        http: Transport,
        folder: Path,
        saved: Mapping[str, Entry],
        advance: Callable[[int], None],
    ) -> None:
        self._http, self._folder, self._advance = http, folder, advance
        files = {name: entry for name, entry in saved.items() if entry.kind != "folder"}
        origins = {name: origin_of(entry.path) for name, entry in files.items()}
        self._is_by_node = any(n != o.name for n, o in origins.items() if o.part == OUTPUT)
        self._ranks_by_name = {name: origin.node_rank for name, origin in origins.items()}
        self._attempts_by_name: dict[str, int] = {}
        self._folders = set[str]()
        self._files_read = 0  # Of the node that is being fetched from.
        for name, entry in files.items():
            self._take(name, entry.attempt or 0)

    def fetch_all(self, job_id: str) -> list[str]:
        """Return every name in the download. A node that is away does not hold up the others."""
        errors = []
        for kept in self._http.items(Undelivered, path("/v1/jobs/{}/undelivered", job_id)):
            try:
                self._fetch(path("/v1/jobs/{}/undelivered/{}", job_id, kept.id), kept)
            except GarduError as error:
                job = self._http.call(Job, "GET", path("/v1/jobs/{}", job_id))
                if job.state != "succeeded" or kept.attempt == len(job.attempts):
                    errors.append(error)
                else:
                    problem = f"what attempt {kept.attempt} left on its node is missing. {error}"
                    warnings.warn(problem, stacklevel=2)
        if errors:
            raise errors[0]
        return list(self._attempts_by_name)

    def _fetch(self, route: str, kept: Undelivered) -> None:
        self._files_read = 0
        while True:
            files_before = self._files_read
            try:
                return persistently(partial(self._go_on, route, kept))
            except ServerUnreachable:
                if self._files_read == files_before:
                    raise

    def _go_on(self, route: str, kept: Undelivered) -> None:
        options = {"params": {"skip_files": self._files_read}, "timeout": 2 * FETCH_SECONDS}
        with self._http.stream("GET", route, **options) as response:
            body = _Body(response.iter_bytes(), self._advance)
            try:
                with tarfile.open(fileobj=body, mode="r|", bufsize=2**20) as archive:
                    for member in archive:
                        self._save(archive, member, kept)
                        self._files_read += 1
            except tarfile.ReadError as error:
                raise ServerUnreachable(f"the files from {kept.node} broke off: {error}") from None

    def _save(self, archive: tarfile.TarFile, member: tarfile.TarInfo, kept: Undelivered) -> None:
        """The file appears only once it is whole."""
        name = member.name.removeprefix("outputs/")
        name = f"node-{kept.node_rank}/{name}" if self._is_by_node else name
        its_attempt = self._attempts_by_name.get(name, -1)
        if its_attempt > kept.attempt:
            return
        above = (str(parent) for parent in PurePosixPath(name).parents)
        is_in_the_way = name in self._folders or any(a in self._attempts_by_name for a in above)
        is_own = self._ranks_by_name.get(name) == kept.node_rank  # Saved while the job ran.
        if is_in_the_way or (its_attempt == kept.attempt and not is_own):
            name = f"undelivered-attempt-{kept.attempt}-node-{kept.node_rank}/{member.name}"
        draft = str(PurePosixPath(name).with_name(".undelivered.part"))
        archive.extract(member.replace(name=draft), self._folder, filter="data")
        (self._folder / draft).replace(self._folder / name)
        self._take(name, kept.attempt)

    def _take(self, name: str, attempt: int) -> None:
        self._attempts_by_name[name] = attempt
        self._folders.update(str(parent) for parent in PurePosixPath(name).parents)
