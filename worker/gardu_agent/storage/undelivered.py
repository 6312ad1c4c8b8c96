"""Keeps the files that an attempt could not deliver, and sends them when their owner asks.

Nothing is copied, so it takes no time and no room: a file is kept by a hard link to it, or to the
image of the scratch disk that it is on. Such an image is mounted only while it is being sent.
"""

import asyncio
import json
import os
import tarfile
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import structlog
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidHandshake, WebSocketException

from gardu.client.transport import Transport
from gardu.files.private import write_private
from gardu.protocol.agent import FETCH_SECONDS, Undelivered
from gardu_agent.storage import disk_image, file_tree
from gardu_agent.storage.scratch_disk import ScratchDisk, read_kept_list

log = structlog.get_logger()

Named = tuple[str, str | Path]  # A name for its owner, and the file.

_PIECE_BYTES, _BLOCK_BYTES = 2**20, 2 * 2**20
_TAR_BLOCK_BYTES = 512
_REDIAL_SECONDS = 0.2
_PARTS = "outputs", "checkpoints", "volumes"  # Each name starts with one of these.
_IMAGE, _LIST = "scratch.img", "scratch.json"


class UndeliveredFiles:
    def __init__(self, server: Transport, data_root: Path, cache_root: Path) -> None:
        self._server = server
        # A hard link cannot leave its disk, and volumes are staged on the cache's.
        self._roots = data_root, cache_root
        self._fetch_ids: set[str] = set()
        self._removals: dict[str, asyncio.Task[None]] = {}
        self._senders: set[asyncio.Task[None]] = set()

    def keep(self, attempt_id: str, files: Sequence[Named], *, in_cache: bool) -> None:
        folder = self._roots[in_cache] / attempt_id
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        errors = []
        for name, file in files:
            try:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(file, folder / name, follow_symlinks=False)
            except OSError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def keep_with_disk(self, attempt_id: str, files: Sequence[Named], disk: ScratchDisk) -> None:
        """For an attempt with a scratch disk. A file that it has only renamed is in the cache."""
        folder = self._roots[0] / attempt_id
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        on_disk, in_cache = read_kept_list(folder / _LIST), []
        real_paths = disk.real_paths(Path(file) for _, file in files)
        for (name, _), path in zip(files, real_paths, strict=True):
            if path.is_relative_to(disk.folder):
                on_disk[name] = str(path.relative_to(disk.folder))
            else:
                in_cache.append((name, path))
        if on_disk:
            if not (folder / _IMAGE).exists():
                os.link(disk.image, folder / _IMAGE)
            write_private(folder / _LIST, json.dumps(on_disk))
            if not disk.kept_link.is_symlink():
                disk.kept_link.symlink_to(folder / _LIST)
            disk_image.flush(disk.folder)
        if in_cache:
            self.keep(attempt_id, in_cache, in_cache=True)

    def unmount(self) -> None:
        """What was being sent when an agent ended."""
        disk_image.unmount_below(self._roots[0])

    def remove(self, attempt_id: str) -> None:
        if (self._roots[0] / attempt_id / _IMAGE).exists():
            disk_image.unmount_below(self._roots[0] / attempt_id)
        for root in self._roots:
            file_tree.remove(root / attempt_id)

    def size_bytes(self, device: int) -> int:
        """Of all that is kept on that disk."""
        roots = (root for root in self._roots if root.exists() and root.stat().st_dev == device)
        return sum(map(file_tree.size_bytes, roots))

    def follow(self, wanted: Sequence[Undelivered], running_ids: Collection[str]) -> None:
        """Send what has been asked for, and delete what the server has no more use for."""
        for kept in wanted:
            if kept.fetch_id and kept.fetch_id not in self._fetch_ids:
                sender = asyncio.create_task(self._send(kept))
                self._senders.add(sender)
                sender.add_done_callback(self._senders.discard)
        self._fetch_ids = {kept.fetch_id for kept in wanted if kept.fetch_id}
        self._removals = {id_: task for id_, task in self._removals.items() if not task.done()}
        spared = {*running_ids, *self._removals, *(kept.attempt_id for kept in wanted)}
        stored = {name for root in self._roots for name in file_tree.names_in(root)}
        for attempt_id in stored - spared:
            removal = asyncio.to_thread(self.remove, attempt_id)
            self._removals[attempt_id] = asyncio.create_task(removal)

    async def _send(self, kept: Undelivered) -> None:
        url = f"{self._server.websocket_url}/v1/agent/undelivered/{kept.fetch_id}"
        headers = {"Authorization": f"Bearer {self._server.api_key}"}
        deadline = time.monotonic() + FETCH_SECONDS
        while time.monotonic() < deadline:
            try:
                async with connect(
                    url, additional_headers=headers, compression=None, ping_interval=None
                ) as socket:
                    await self._send_files(socket, kept)
                    await socket.send(b"")  # The end, which a broken connection cannot pass for.
                    await socket.wait_closed()
                return
            except InvalidHandshake:  # The owner is waiting at another API process.
                await asyncio.sleep(_REDIAL_SECONDS)
            except (OSError, WebSocketException) as error:
                log.warning(
                    "kept files were not sent", attempt_id=kept.attempt_id, error=repr(error)
                )
                return

    async def _send_files(self, socket: ClientConnection, kept: Undelivered) -> None:
        mounts = ExitStack()
        try:
            files = await asyncio.to_thread(self._find, kept.attempt_id, mounts)
            pieces = _as_tar(files, kept.skip_files)
            while block := await asyncio.to_thread(_next_block, pieces):
                await socket.send(block)
                # One at a time, so that a slow download never leaves a ping unanswered.
                await socket.recv()
        finally:
            await asyncio.to_thread(mounts.close)

    def _find(self, attempt_id: str, mounts: ExitStack) -> dict[str, Path]:
        files: dict[str, Path] = {}
        for folder in (root / attempt_id for root in self._roots):
            for part in _PARTS:
                paths = file_tree.plain_files(folder / part)
                files |= {f"{part}/{path}": folder / part / path for path in paths}
            if on_disk := read_kept_list(folder / _LIST):
                parent = Path(tempfile.mkdtemp(dir=folder))
                mounts.callback(parent.rmdir)
                mounts.callback(disk_image.unmount_below, parent)
                disk_image.mount(folder / _IMAGE, parent / "disk")
                files |= {name: parent / "disk" / path for name, path in on_disk.items()}
        if not files:
            raise FileNotFoundError("the files are gone")
        return files


def _next_block(pieces: Iterator[bytes]) -> bytes:
    block = bytearray()
    for piece in pieces:
        block += piece
        if len(block) >= _BLOCK_BYTES:
            break
    return bytes(block)


def _as_tar(files: dict[str, Path], skip_files: int) -> Iterator[bytes]:
    """Always in one order, so that a download can go on after so many files."""
    for name in sorted(files)[skip_files:]:
        with files[name].open("rb") as file:
            status, header = os.fstat(file.fileno()), tarfile.TarInfo(name)
            header.size, header.mtime = status.st_size, int(status.st_mtime)
            header.mode = 0o755 if status.st_mode & 0o100 else 0o644
            yield header.tobuf()
            while piece := file.read(_PIECE_BYTES):
                yield piece + bytes(-len(piece) % _TAR_BLOCK_BYTES)
    yield bytes(2 * _TAR_BLOCK_BYTES)
