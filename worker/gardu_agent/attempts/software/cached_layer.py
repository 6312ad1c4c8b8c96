"""One of an attempt's layers in the node's cache, where a key may have several builds."""

import asyncio
import hashlib
import os
import platform
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel, Field

from gardu_agent.attempts.software import versions
from gardu_agent.context import AttemptContext
from gardu_agent.errors import Abandoned
from gardu_agent.storage import file_tree, package_cache
from gardu_agent.storage.workspace import Workspace, make_own, make_passable

_FRESH_SECONDS = 86400


class Build(BaseModel):
    """What the agent notes about one, where no job can write."""

    made_at: float = Field(default_factory=time.time)

    @property
    def is_fresh(self) -> bool:
        return time.time() < self.made_at + _FRESH_SECONDS


_Build = TypeVar("_Build", bound=Build)


class CachedLayer(Generic[_Build]):
    """A build is never changed, since a job may be using it. The methods but `turn` block."""

    def __init__(
        self, context: AttemptContext, link: Path, kind: type[_Build], depends_on: object | None
    ) -> None:
        """With nothing that it `depends_on`, it is not cached."""
        self._context, self._link, self._kind = context, link, kind
        self._own_folder = self.folder = context.workspace.files / link.name
        self._turn_file = None
        if depends_on is not None:
            base = context.image or (sys.prefix, sys.version, versions.of_the_agent())
            facts = depends_on, base, platform.machine(), context.node.runtime.has_own_files
            key = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
            self._turn_file = context.node.packages.root / context.assignment.org_id / f"{key}.lock"

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Jobs that need the same wait for the first, and do not each build it."""
        with ExitStack() as held:
            while self._turn_file:
                make_passable(self._turn_file.parent)
                with suppress(BlockingIOError):
                    held.enter_context(package_cache.locked(self._turn_file))
                    # At worst two then build at once, each in a folder of its own.
                    held.callback(self._turn_file.unlink, missing_ok=True)
                    break
                if self._context.stopping.is_set():
                    raise Abandoned
                await asyncio.sleep(0.05)
            yield

    def take(self, suits: Callable[[_Build], bool]) -> _Build | None:
        """Use the newest build that suits, if there is one."""
        if self._turn_file is None:
            return None
        pattern = package_cache.notes_of(Path(f"{self._turn_file.stem}-*")).name
        for notes in sorted(self._turn_file.parent.glob(pattern), reverse=True):
            with suppress(OSError, ValueError):  # It is being evicted.
                build = self._kind.model_validate_json(notes.read_bytes())
                if not suits(build):
                    continue
                record = notes.with_suffix(".lock")
                self._lease(record)
                with package_cache.locked(record) as descriptor:
                    if package_cache.is_done(descriptor) and record.with_suffix("").is_dir():
                        os.utime(descriptor)
                        self.folder = record.with_suffix("")
                        return build
        self._release()
        return None

    def begin(self) -> None:
        """Make `folder` a new, empty one. On a job's own disk, the build is within its limit."""
        self.folder = self._own_folder
        file_tree.remove(self.folder)
        if self._turn_file:
            record = self._turn_file.with_stem(f"{self._turn_file.stem}-{time.time_ns()}")
            self._lease(record)
            if not self._context.workspace.disk.exists():
                record.touch(mode=0o600)
                self.folder = record.with_suffix("")
        make_own(self.folder, self._context.node.runtime.job_user)

    def keep(self, build: _Build) -> bool:
        """Return False if the cache has no room for it. It then serves only this attempt."""
        if self._turn_file is None:
            return True
        record, size_bytes = self._link.readlink(), file_tree.size_bytes(self.folder)
        has_room = self._context.node.packages.make_room(size_bytes)
        if self.folder == self._own_folder:
            record.touch(mode=0o600)
            if not (has_room and file_tree.copy(self.folder, record.with_suffix(""))):
                self._release()
                record.unlink()
                return False
            file_tree.remove(self.folder)
            self.folder = record.with_suffix("")
        package_cache.notes_of(record).touch(mode=0o600)
        package_cache.notes_of(record).write_text(build.model_dump_json())
        with record.open("r+b") as file:
            package_cache.mark_as_done(file.fileno(), size_bytes)
        return True

    def discard(self) -> None:
        """What `begin` has made."""
        file_tree.remove(self.folder)
        with suppress(OSError):
            self._link.readlink().unlink()
        self._release()

    def _lease(self, record: Path) -> None:
        self._release()
        self._link.symlink_to(record)
        self._lease_of(record).touch()

    def _release(self) -> None:
        with suppress(OSError):
            self._lease_of(self._link.readlink()).unlink()
        self._link.unlink(missing_ok=True)

    def _lease_of(self, record: Path) -> Path:
        return package_cache.lease_of(record, self._context.assignment.attempt_id)


def mark_as_used(workspace: Workspace) -> None:
    """Or cached layers would be removed under the job."""
    for link in workspace.layer_links:
        with suppress(OSError):
            os.utime(link)
            package_cache.lease_of(link.readlink(), workspace.root.name).touch()
