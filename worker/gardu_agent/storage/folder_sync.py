"""Downloads a volume into a job's folder, and uploads the changes that the job makes there."""

import json
import os
import stat
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gardu.client.mover import Mover
from gardu.client.transport import Transport
from gardu.errors import InputError
from gardu.files import chunks
from gardu.files.archive import safe_relative_path
from gardu.models import VolumeFile
from gardu.protocol.agent import Listing
from gardu.spec.fields import path_in_volume
from gardu_agent.errors import Abandoned
from gardu_agent.storage import file_tree, transfers
from gardu_agent.storage.cache import set_permissions

Advance = Callable[[int], None]  # Called with the bytes that have just been moved.
_User = tuple[int, int] | None
_Signature = list[int]  # What any change to a file alters.


class Changes(NamedTuple):
    # By path: a link to the file that the job cannot undo.
    changed: dict[str, tuple[Path, _Signature]]
    removed: list[str]
    left_out: list[str]


class FolderSync:
    def __init__(
        self,
        server: Transport,
        attempt_id: str,
        which: str,
        folder: Path,
        signatures_file: Path | None = None,
    ) -> None:
        """What lies beside `folder` is the agent's alone. By default, so do the signatures."""
        self.folder = folder
        self._server, self._route = server, f"/v1/agent/attempts/{attempt_id}/volumes/{which}"
        self._signatures_file = signatures_file or folder.with_suffix(".json")
        self._frozen = folder.with_suffix(".frozen")

    def mover(self, give_up: threading.Event, advance: Advance | None = None) -> Mover:
        def on_progress(size_bytes: int) -> None:
            if give_up.is_set():
                raise Abandoned
            if advance:
                advance(size_bytes)

        retry = partial(transfers.retry, give_up=give_up)
        return Mover(self._server, self._route, retry, on_progress)

    def lay_out(self, user: _User, give_up: threading.Event) -> list[tuple[VolumeFile, Path]]:
        """Make the folders, and return where each of the files belongs."""
        ask = partial(self._server.call, Listing, "GET", f"{self._route}/files", timeout=300)
        files = transfers.retry(ask, give_up).files
        targets = [(file, self.folder / safe_relative_path(file.path)) for file in files]
        for parent in {target.parent for _, target in targets}:
            parent.mkdir(parents=True, exist_ok=True)
        if user:
            for entry in file_tree.walk(self.folder):
                os.chown(entry, *user, follow_symlinks=False)
        return targets

    def download(self, user: _User, give_up: threading.Event) -> int:
        """Without the cache. Return how many files there are."""
        targets = self.lay_out(user, give_up)
        self.mover(give_up).fill((file, target, None) for file, target in targets)
        for file, target in targets:
            set_permissions(target, file, user)
        self.remember(targets)
        return len(targets)

    def remember(self, targets: list[tuple[VolumeFile, Path]]) -> None:
        self._save_signatures({file.path: _signature(target.lstat()) for file, target in targets})

    def freeze(self, *, has_ended: bool = False) -> Changes:
        """Safe while the job runs: no link that it makes, then or now, is ever followed.

        Once it has ended, nothing is written here, for it may have filled its disk.
        """
        known, found = self._signatures(), Changes({}, [], [])
        file_tree.remove(self._frozen)
        if not has_ended:
            self._frozen.mkdir(mode=0o700)
        seen = set[str]()
        for path, name, folder in self._walk(found.left_out):
            with suppress(FileNotFoundError):
                status = os.stat(name, dir_fd=folder, follow_symlinks=False)
                if stat.S_ISREG(status.st_mode) and _signature(status) != known.get(path):
                    link = self.folder / path
                    if not has_ended:
                        link = self._frozen / str(len(seen))
                        os.link(name, link, src_dir_fd=folder, follow_symlinks=False)
                    status = link.lstat()  # The job may have replaced the file meanwhile.
                    if stat.S_ISREG(status.st_mode):
                        found.changed[path] = link, _signature(status)
                seen.add(path)
                if not stat.S_ISREG(status.st_mode):
                    found.left_out.append(path)
        found.removed.extend(sorted(known.keys() - seen))
        return found

    def send(
        self,
        changes: Changes,
        give_up: threading.Event,
        *,
        whole_folders: bool,
        advance: Advance | None = None,
    ) -> None:
        """With `whole_folders`, a folder that is gone here takes other nodes' files in it along."""
        signatures, mover = self._signatures(), self.mover(give_up, advance)

        def settled() -> Iterator[tuple[VolumeFile, Path]]:
            for path, (link, signature) in changes.changed.items():
                file = chunks.describe(link, path, mover.advance)
                if _signature(link.lstat()) == signature:  # Or it is still being written.
                    signatures[path] = signature
                    yield file, link

        removed = {self._gone_with(path) if whole_folders else path for path in changes.removed}
        # The removals go last, so that a file that was renamed is never in neither place.
        in_the_way = _in_the_way(removed, changes.changed.keys())
        mover.remove(sorted(in_the_way))
        mover.upload(settled())
        mover.remove(sorted(removed - in_the_way))
        for path in changes.removed:
            del signatures[path]
        self._save_signatures(signatures)
        file_tree.remove(self._frozen)

    def _gone_with(self, path: str) -> str:
        places = [*file_tree.folders_above(path), path]
        return next((place for place in places if not os.path.lexists(self.folder / place)), path)

    def _walk(self, left_out: list[str]) -> Iterator[tuple[str, str, int]]:
        """Each entry but the folders: its path, its name and its open folder."""

        def fail(error: OSError) -> None:  # Or what cannot be read would count as removed.
            if not isinstance(error, FileNotFoundError):
                raise error

        for place, folders, names, descriptor in os.fwalk(self.folder, onerror=fail):
            prefix = f"{os.path.relpath(place, self.folder)}/".removeprefix("./")
            links = [name for name in folders if _is_link(name, descriptor)]
            fits = partial(_fits, prefix, left_out.append)
            folders[:] = filter(fits, sorted({*folders} - {*links}))
            for name in filter(fits, sorted(names + links)):
                yield prefix + name, name, descriptor

    def _signatures(self) -> dict[str, _Signature]:
        file = self._signatures_file
        return dict(json.loads(file.read_bytes())) if file.exists() else {}

    def _save_signatures(self, signatures: dict[str, _Signature]) -> None:
        draft = self._signatures_file.with_suffix(".draft")
        draft.write_text(json.dumps(signatures))
        draft.replace(self._signatures_file)


def _signature(status: os.stat_result) -> _Signature:
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode & 0o100]


def _is_link(name: str, folder: int) -> bool:
    with suppress(FileNotFoundError):
        return stat.S_ISLNK(os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode)
    return False


def _fits(prefix: str, leave_out: Callable[[str], None], name: str) -> bool:
    try:
        path_in_volume(prefix + name)
    except InputError:
        leave_out(prefix + name)
        return False
    return True


def _in_the_way(removed: set[str], written: Collection[str]) -> set[str]:
    """Files whose names are now folders, and what was in folders whose names are now files."""
    folders = {folder for path in written for folder in file_tree.folders_above(path)}
    return {
        p for p in removed if p in folders or any(f in written for f in file_tree.folders_above(p))
    }
