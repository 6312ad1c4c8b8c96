"""The client's `volumes`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from os import PathLike
from pathlib import Path, PurePosixPath

from gardu import models
from gardu.client import tree_download, tree_upload
from gardu.client.mover import Mover
from gardu.client.progress import Copied, counter
from gardu.client.transport import OnProgress, Transport, patiently
from gardu.client.transport import path as route
from gardu.errors import InputError
from gardu.files import tree
from gardu.spec.fields import path_in_volume


class VolumeClient:
    def __init__(self, http: Transport) -> None:
        self._http = http

    def __iter__(self) -> Iterator[models.Volume]:
        return self._http.items(models.Volume, "/v1/volumes")

    def create(
        self, name: str, *, region: str | None = None, private: bool = False
    ) -> models.Volume:
        """Only you and the organisation's owners may use a `private` one."""
        return self._http.post(
            models.Volume, "/v1/volumes", name=name, region=region, private=private
        )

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

    def entries(
        self, name: str, path: str = "", *, snapshot: str | None = None, limit: int | None = None
    ) -> Iterator[models.VolumeFile]:
        """Like `files`, with the links and the folders."""
        address, which = f"{_route(name)}/files", {"path": path, "snapshot": snapshot, "all": True}
        return self._http.items(models.VolumeFile, address, limit, **which)

    def kind_at(
        self, name: str, path: str, snapshot: str | None = None, *, follow: bool = False
    ) -> models.EntryKind | None:
        """With `follow`, of what a link points to."""
        which = {"path": path, "snapshot": snapshot, "all": True, "follow": follow}
        first = next(self._http.items(models.VolumeFile, f"{_route(name)}/files", 1, **which), None)
        if not path_in_volume(path):
            return "folder"
        return first.kind if first else None

    def remove(self, name: str, path: str) -> None:
        """Remove a file, or a folder with all in it."""
        if not self.kind_at(name, path):
            raise _absent(name, path)
        self._mover(name).change(models.Changed, remove=[path])

    def upload(
        self,
        source: str | PathLike[str],
        name: str,
        path: str = "",
        *,
        on_progress: OnProgress | None = None,
        keep_links: bool = False,
        includes: Callable[[Path], bool] | None = None,
        copied: Copied | None = None,
    ) -> dict[str, int]:
        """Copy a file to `path`, or what a folder holds to below it. Return the sizes by path.

        A file keeps its name if `path` is a folder. Repeating a broken copy resumes it.
        A link that leaves the folder is followed, unless you `keep_links`.
        `includes` is asked about each file and folder below `source`.
        For a huge tree, pass a `Copied`: it then counts the files, and nothing is listed.
        """
        source, is_folder, path = Path(source), path.endswith("/"), path_in_volume(path)
        if not (source.is_dir() or source.is_file()):
            problem = "is not a file or a folder" if source.exists() else "does not exist"
            raise InputError(f"{source} {problem}")
        if source.is_file() and (is_folder or self.kind_at(name, path) == "folder"):
            path = tree.join(path, source.name)
        copied = copied or Copied(sizes_by_path={})
        tree_upload.upload(
            self._mover(name),
            source,
            path,
            copied,
            keep_links=keep_links,
            includes=includes,
            on_progress=on_progress,
        )
        return copied.sizes_by_path or {}

    def download(
        self,
        name: str,
        path: str,
        target: str | PathLike[str],
        *,
        snapshot: str | None = None,
        on_progress: OnProgress | None = None,
        copied: Copied | None = None,
    ) -> list[Path]:
        """Copy a file to `target`, or what a folder holds to below it. Otherwise like `upload`.

        If `path` is a link, or leads through one, you get what that points to.
        """
        is_folder, path, target = str(target).endswith("/"), path_in_volume(path), Path(target)
        mover = self._mover(name)
        pages = mover.pages(models.Manifest, path=path, snapshot=snapshot, follow=True)
        first = next(pages)
        if path and not first.entries:
            raise _absent(name, path)
        top = first.entries[0].path if path else ""
        entries = (entry for page in chain([first], pages) for entry in page.entries)
        if path and first.entries[0].kind != "folder":
            if is_folder or target.is_dir():
                target /= PurePosixPath(path).name
            named, target = iter([(target.name, first.entries[0])]), target.parent
        else:
            named = ((one.path.removeprefix(top).lstrip("/"), one) for one in entries)
        if target.exists():  # Then its own mode and time stay as they are.
            named = (pair for pair in named if pair[0])
        advance = counter("downloading", first.size_bytes or 0, on_progress)
        copied = copied or Copied(sizes_by_path={})
        tree_download.download(replace(mover, advance=advance), named, target, copied)
        return list(map(Path, copied.sizes_by_path or ()))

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

    def _mover(self, name: str) -> Mover:
        return Mover(self._http, _route(name), patiently)


def _route(name: str, snapshot: str | None = None) -> str:
    if snapshot is None:
        return route("/v1/volumes/{}", name)
    return route("/v1/volumes/{}/snapshots/{}", name, snapshot)


def _absent(name: str, path: str) -> InputError:
    return InputError(f"there is no '{path}' in the volume {name}")
