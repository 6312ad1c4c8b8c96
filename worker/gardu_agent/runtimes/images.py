"""Remembers the images that this agent has pulled, and removes those that have gone unused.

Each has a record, whose time is its last use. An image with none is the operator's, and stays.
"""

import hashlib
import json
import os
import shutil
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import structlog

from gardu.files.private import write_private
from gardu_agent.runtimes.engine import Engine, EngineError

log = structlog.get_logger()

_UNUSED_SECONDS = 7 * 86400
_UNUSED_SECONDS_WHEN_SHORT, _SHORT_DISK_FRACTION = 600, 0.15


class PulledImages:
    def __init__(self, engine: Engine, folder: Path) -> None:
        self._engine, self._folder = engine, folder
        self._pool_file = folder / "pool-image"
        self._lock = threading.Lock()
        self._being_pulled: Counter[str] = Counter()

    def set_pool_image(self, name: str | None) -> None:
        if self._pool_image() != (name or ""):
            write_private(self._pool_file, name or "")

    @contextmanager
    def pulling(self, name: str) -> Iterator[None]:
        """What arrives meanwhile is this agent's, unless the name or the image was here already."""
        with self._lock:
            self._being_pulled[name] += 1
        try:
            records = self._records().values()
            is_ours = self._engine.local_image(name) is None or name in dict(records)
            operators_ids = self._engine.image_ids() - {image_id for _, image_id in records}
            try:
                yield
            finally:  # Also after a job that was cancelled as its pull ended.
                image = self._engine.local_image(name)
                if image and is_ours and image.id not in operators_ids:
                    key = hashlib.sha256(f"{name} {image.id}".encode()).hexdigest()[:32]
                    write_private(self._folder / f"{key}.json", json.dumps([name, image.id]))
        finally:
            with self._lock:
                self._being_pulled[name] -= 1

    def collect(self, ids_in_use: Collection[str], *, is_disk_short: bool) -> None:
        """Those that were used longest ago go first. `is_disk_short` is about the agent's disk."""
        self.mark_as_used(ids_in_use)
        records = self._records()
        if not records:
            return
        pool_image = self._pool_image() and self._engine.local_image(self._pool_image())
        for file in sorted(records, key=os.path.getmtime):
            name, image_id = records[file]
            is_short = self._is_short(is_disk_short)
            unused_seconds = _UNUSED_SECONDS_WHEN_SHORT if is_short else _UNUSED_SECONDS
            with self._lock:
                is_needed = self._being_pulled[name] or (pool_image and pool_image.id == image_id)
                if not is_needed and file.stat().st_mtime < time.time() - unused_seconds:
                    self._remove(file, name, image_id)

    def _remove(self, record: Path, name: str, image_id: str) -> None:
        """Never by force, so the engine keeps one that a container uses."""
        try:
            if image_id in self._engine.image_ids():
                named, image = self._engine.local_image(name), self._engine.local_image(image_id)
                if named and named.id == image_id:
                    self._engine.run("rmi", name)  # Any other name keeps it.
                elif image and not image.tags:  # A newer image has taken its name.
                    self._engine.run("rmi", image_id)
                log.info("collected an unused image", image=name)
            record.unlink()
        except EngineError as error:
            log.warning("an unused image stays", image=name, error=str(error))

    def _is_short(self, is_agents_disk_short: bool) -> bool:
        with suppress(OSError):  # The engine's folder may be out of this user's reach.
            disk = shutil.disk_usage(self._engine.root)
            is_same_disk = os.stat(self._engine.root).st_dev == self._folder.stat().st_dev
            is_short = disk.free < disk.total * _SHORT_DISK_FRACTION
            return is_short or (is_same_disk and is_agents_disk_short)
        return is_agents_disk_short

    def mark_as_used(self, image_ids: Collection[str]) -> None:
        for file, (_, image_id) in self._records().items():
            if image_id in image_ids:
                with suppress(FileNotFoundError):
                    os.utime(file)

    def _records(self) -> dict[Path, tuple[str, str]]:
        found = {}
        for file in self._folder.glob("*.json"):
            with suppress(OSError, ValueError):
                name, image_id = json.loads(file.read_bytes())
                found[file] = name, image_id
        return found

    def _pool_image(self) -> str:
        return self._pool_file.read_text() if self._pool_file.exists() else ""
