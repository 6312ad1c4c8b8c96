"""The client's `volumes`."""

import hashlib
import os
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path, PurePosixPath

from gardu import models
from gardu.client.mover import Mover
from gardu.client.transfers import below, counter
from gardu.client.transport import OnProgress, Transport, patiently
from gardu.client.transport import path as route
from gardu.errors import InputError
from gardu.files import chunks
from gardu.spec.fields import path_in_volume

_FILES_AT_ONCE = 256


class VolumeClient:
    def __init__(self, http: Transport) -> None:
        self._http = http

    def __iter__(self) -> Iterator[models.Volume]:
        return self._http.items(models.Volume, "/v1/volumes")

    def create(self, name: str, *, region: str | None = None) -> models.Volume:
        return self._http.post(models.Volume, "/v1/volumes", name=name, region=region)

    def get(self, name: str) -> models.Volume:
        return self._http.get(models.Volume, _route(name))

    def delete(self, name: str) -> models.Volume:
        """With its files and its snapshots."""
        return self._http.delete(models.Volume, _route(name))

    def files(
        self, name: str, path: str = "", *, snapshot: str | None = None, limit: int | None = None
    ) -> Iterator[models.VolumeFile]:
        """The file at a path, or all those below it."""
        address = f"{_route(name)}/files"
        return self._http.items(models.VolumeFile, address, limit, path=path, snapshot=snapshot)

    def remove(self, name: str, path: str) -> None:
        """Remove a file, or a folder with all in it."""
        if not any(self.files(name, path, limit=1)):
            raise _absent(name, path)
        self._mover(name).remove([path])

    def upload(
        self,
        source: str | PathLike[str],
        name: str,
        path: str = "",
        *,
        on_progress: OnProgress | None = None,
    ) -> dict[str, int]:
        """Copy a file to `path`, or what a folder holds to below it. Return the sizes by path.

        A file keeps its name if `path` is a folder. Repeating a broken copy resumes it.
        """
        source, is_folder, path = Path(source), path.endswith("/"), path_in_volume(path)
        if source.is_dir():
            found = {
                f"{path}/{file.relative_to(source).as_posix()}": file for file in _walk(source)
            }
        elif source.is_file():
            first = next(self.files(name, path, limit=1), None)
            is_folder = is_folder or not path or (first is not None and first.path != path)
            found = {f"{path}/{source.name}" if is_folder else path: source}
        else:
            problem = "is not a file or a folder" if source.exists() else "does not exist"
            raise InputError(f"{source} {problem}")
        sources = {path_in_volume(target): file for target, file in found.items()}
        sizes = {target: file.stat().st_size for target, file in sources.items()}
        for target, size_bytes in sizes.items():
            chunks.check_size(target, size_bytes)
        self.get(name)
        check = counter("checking", sum(sizes.values()), on_progress)
        mover = self._mover(name, counter("uploading", sum(sizes.values()), on_progress))
        mover.upload((chunks.describe(file, to, check), file) for to, file in sources.items())
        return sizes

    def download(
        self,
        name: str,
        path: str,
        target: str | PathLike[str],
        *,
        snapshot: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> list[Path]:
        """Copy a file to `target`, or what a folder holds to below it. It resumes likewise."""
        is_folder, path, target = str(target).endswith("/"), path_in_volume(path), Path(target)
        files = list(self.files(name, path, snapshot=snapshot))
        if path and not files:
            raise _absent(name, path)
        if files and files[0].path == path:
            is_folder = is_folder or target.is_dir()
            targets = [target / PurePosixPath(path).name if is_folder else target]
        else:
            targets = [below(target, file.path.removeprefix(path).lstrip("/")) for file in files]
        total_bytes = sum(file.size_bytes for file in files)
        mover = self._mover(name, counter("downloading", total_bytes, on_progress))
        pairs = list(zip(files, targets, strict=True))
        for start in range(0, len(pairs), _FILES_AT_ONCE):
            batch = [(file, _draft(to), to) for file, to in pairs[start : start + _FILES_AT_ONCE]]
            mover.fill(batch)
            for file, draft, to in batch:
                if file.is_executable:
                    draft.chmod(draft.stat().st_mode | (draft.stat().st_mode & 0o444) >> 2)
                draft.replace(to)
        return targets

    def snapshot(self, name: str, snapshot: str | None = None) -> models.Snapshot:
        """Keep the volume as it is now. With no name, it is named by the time."""
        return self._http.post(models.Snapshot, f"{_route(name)}/snapshots", name=snapshot)

    def snapshots(self, name: str) -> Iterator[models.Snapshot]:
        return self._http.items(models.Snapshot, f"{_route(name)}/snapshots")

    def delete_snapshot(self, name: str, snapshot: str) -> models.Snapshot:
        return self._http.delete(models.Snapshot, _route(name, snapshot))

    def restore(self, name: str, snapshot: str) -> models.Restored:
        return self._http.post(models.Restored, f"{_route(name, snapshot)}/restore")

    def usage(self) -> models.Storage:
        return self._http.get(models.Storage, "/v1/storage")

    def charges(self, *, limit: int | None = None) -> Iterator[models.StorageCharge]:
        """One for each day, newest first."""
        return self._http.items(models.StorageCharge, "/v1/storage/charges", limit)

    def _mover(self, name: str, advance: Callable[[int], None] = lambda _: None) -> Mover:
        return Mover(self._http, _route(name), patiently, advance)


def _route(name: str, snapshot: str | None = None) -> str:
    if snapshot is None:
        return route("/v1/volumes/{}", name)
    return route("/v1/volumes/{}/snapshots/{}", name, snapshot)


def _absent(name: str, path: str) -> InputError:
    return InputError(f"there is no '{path}' in the volume {name}")


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links are followed, since a Hugging Face cache is made of them."""
    if folder.resolve() in above:
        raise InputError(f"{folder} is a link to a folder that holds it")
    for entry in sorted(folder.iterdir()):
        if entry.is_dir():
            yield from _walk(entry, (*above, folder.resolve()))
        elif entry.is_file():
            yield entry
        else:
            raise InputError(f"{entry} is a broken link or a special file; move it away")


def _draft(target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.with_name(f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}.part")
