"""`gardu volume`."""

import json
import os
import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gardu.cli import volume_transfers
from gardu.cli.common import connect, resolve_volume
from gardu.cli.output import AsJson, progress_bars, show, show_list
from gardu.client.progress import Copied
from gardu.errors import ApiError, InputError
from gardu.models import VolumeFile
from gardu.money import format_idr
from gardu.spec.fields import path_in_volume
from gardu.terminal import plain, tell
from gardu.units import format_bytes

app = typer.Typer(no_args_is_help=True, help="Files that outlive jobs, kept in one region.")
app.add_typer(volume_transfers.app)
VolumeName = Annotated[str, Argument(help="The volume's name.")]
FromSnapshot = Annotated[str | None, Option(help="Read the volume as it was in this snapshot.")]
_REMOTE = r"(?s)([\w-]+(?:\.checkpoints|\.outputs)?):(.*)"


def _remote(text: str) -> tuple[str, str] | None:
    match = None if os.path.splitdrive(text)[0] else re.fullmatch(_REMOTE, text)
    return match and (match[1], match[2])


def _count(files: int, size_bytes: int) -> str:
    return f"{files} file{'s' * (files != 1)}, {format_bytes(size_bytes)}"


@app.command()
def create(
    name: VolumeName,
    region: Annotated[str | None, Option(help="Its region, if the fleet has several.")] = None,
    private: Annotated[
        bool, Option("--private", help="Only you and the owners may use it.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Make an empty volume."""
    volume = connect().volumes.create(name, region=region, private=private)
    text = f"Made {volume.name} in {volume.region}. A job gets it with 'volumes: [{volume.name}]'."
    show(volume, as_json, text)


@app.command("ls")
def list_(
    where: Annotated[
        str | None, Argument(help="The volume or folder to list, as NAME or NAME:/path.")
    ] = None,
    snapshot: FromSnapshot = None,
    snapshots: Annotated[bool, Option("--snapshots", help="List its snapshots.")] = False,
    with_folders: Annotated[bool, Option("--all", "-a", help="List folders too.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the volumes, or the files in one."""
    if where is None and (snapshot or snapshots):
        raise InputError("name the volume")
    name, path = _remote(where or "") or (where, "")
    client = connect()
    volumes, name = client.volumes, name and resolve_volume(client, name)
    if name is None:
        show_list(volumes, as_json, "name region files size_bytes")
        used = volumes.usage()
        owed = f" {format_idr(used.owed_idr)} is owed." if used.owed_idr else ""
        tell(
            f"{used.stored_bytes / 1e9:.2f} GB stored, at "
            f"{format_idr(used.price_idr_per_gb_month)} a GB-month.{owed}"
        )
    elif snapshots:
        show_list(volumes.snapshots(name), as_json, "name files size_bytes taken=created_at")
    else:
        files = list(volumes.entries(name, path, snapshot=snapshot))
        if not files and path.strip("/"):
            raise ApiError(404, "not_found", f"there is no '{path}' in the volume {name}")
        files = [file for file in files if with_folders or file.kind != "folder"]
        if not as_json:
            files = [file.model_copy(update={"path": _shown(file)}) for file in files]
        show_list(files, as_json, "path size_bytes updated_at")


def _shown(file: VolumeFile) -> str:
    return file.path + {"file": "", "folder": "/", "link": f" -> {file.target}"}[file.kind]


@app.command()
def cp(
    sources: Annotated[list[str], Argument(help="What to copy: files, folders or NAME:/path.")],
    target: Annotated[str, Argument(help="Where to copy to: NAME:/path, or a local path.")],
    snapshot: FromSnapshot = None,
    recursive: Annotated[bool, Option("-r", "--recursive", hidden=True)] = False,
    keep_links: Annotated[
        bool, Option("--keep-links", help="Do not follow links that leave the uploaded folder.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Copy files into, out of or between volumes. Only what differs is moved, so a repeat resumes.

    A folder arrives under its own name; write FOLDER/ to copy only what it holds.
    """
    into = _remote(target)
    if into and all(map(_remote, sources)):
        volume_transfers.copy_inside(sources, target, snapshot, as_json)
        return
    if any(bool(_remote(source)) == bool(into) for source in sources):
        raise InputError("one side must be a volume, as NAME:/path, or both must be")
    if into and snapshot:
        raise InputError("--snapshot: a snapshot cannot be written to")
    copied = Copied(sizes_by_path={} if as_json else None)
    slash = "/" * (len(sources) > 1)
    client = connect()
    volumes = client.volumes
    for source in sources:
        name, path = into or _remote(source) or ("", "")
        name = name if into else resolve_volume(client, name)
        own_name = "" if source.endswith(("/", ".", ":", os.sep)) else None
        with progress_bars() as bars:
            if into:
                if Path(source).is_dir() and own_name is None:
                    path += f"/{Path(source).name}"
                volumes.upload(
                    source,
                    name,
                    path + slash,
                    on_progress=bars,
                    keep_links=keep_links,
                    copied=copied,
                )
                continue
            to = target + slash
            if own_name is None and volumes.kind_at(name, path, snapshot, follow=True) == "folder":
                to = str(Path(target, Path(path).name))
            volumes.download(name, path, to, snapshot=snapshot, on_progress=bars, copied=copied)
    if copied.followed_links:
        tell(
            f"Links that leave the folder were followed: {copied.followed_links}. "
            "To store them as links, add --keep-links."
        )
    if copied.sizes_by_path is not None:
        sizes = copied.sizes_by_path.items()
        print(json.dumps([{"path": path, "size_bytes": size} for path, size in sizes], indent=2))
    else:
        print(f"Copied {_count(copied.files, copied.size_bytes)}.")


@app.command()
def rm(
    where: Annotated[str, Argument(help="NAME:/path, or NAME for the volume itself.")],
    snapshot: Annotated[str | None, Option(help="Delete this snapshot of NAME.")] = None,
    recursive: Annotated[
        bool, Option("-r", "--recursive", help="Needed for a folder or a volume with files.")
    ] = False,
) -> None:
    """Delete files, a snapshot or a volume."""
    remote = _remote(where)
    name, path = remote or (where, "")
    if remote and snapshot:
        raise InputError("--snapshot: goes with the volume's name alone; it is deleted whole")
    volumes = connect().volumes
    if snapshot is not None:
        print(plain(f"Deleted the snapshot {volumes.delete_snapshot(name, snapshot).name}."))
        return
    files = (one for one in volumes.entries(name, path) if one.kind != "folder")
    holds_more = any(file.path != path_in_volume(path) for file in files)
    if not recursive and (holds_more or (not remote and any(volumes.snapshots(name)))):
        raise InputError(f"{where} is not empty; add -r to delete all that it holds")
    if remote:
        volumes.remove(name, path)
    else:
        volumes.delete(name)
    print(plain(f"Deleted {where}."))


@app.command("snapshot")
def take_snapshot(
    name: VolumeName,
    snapshot: Annotated[str | None, Argument(help="Its name. By default, the time.")] = None,
    as_json: AsJson = False,
) -> None:
    """Keep a volume as it is now. Only what changes afterwards takes more room."""
    taken = connect().volumes.snapshot(name, snapshot)
    show(
        taken, as_json, f"Took the snapshot {taken.name}: {_count(taken.files, taken.size_bytes)}."
    )
    if taken.lacks_recent_writes:
        tell("A running job was still saving files. The snapshot has their earlier versions.")


@app.command()
def restore(
    name: VolumeName,
    snapshot: Annotated[str, Argument(help="The snapshot's name.")],
    as_json: AsJson = False,
) -> None:
    """Put a volume back as it was in a snapshot."""
    done = connect().volumes.restore(name, snapshot)
    text = f"Restored {_count(done.volume.files, done.volume.size_bytes)}."
    if done.saved_as:
        text += f" What it held before is in the snapshot {done.saved_as}."
    show(done, as_json, text)
