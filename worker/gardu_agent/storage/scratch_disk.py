"""One attempt's scratch disk: a file system of its own, whose size is the attempt's limit."""

import json
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from gardu.files.tree import folders_above
from gardu_agent.storage import disk_image, file_tree

_FULL_BYTES = 2 * 2**20  # The kernel may refuse a write as one large page, and leave that much.


class ScratchDisk:
    def __init__(self, parent: Path) -> None:
        self.image = parent / "scratch.img"
        self.folder = parent / "scratch"
        self.kept_link = parent / "kept"  # To the list of its files that could not be delivered.
        self._parent, self._layers = parent, parent / "layers"

    def exists(self) -> bool:
        return self.image.exists()

    @property
    def limit_bytes(self) -> int:
        return self.image.stat().st_size

    @property
    def most_files(self) -> int:
        return os.statvfs(self.folder).f_files

    @property
    def allocated_bytes(self) -> int:
        """What it takes of the node's disk so far."""
        return self.image.stat().st_blocks * 512

    def is_full(self) -> bool:
        status = os.statvfs(self.folder)
        return status.f_bavail * status.f_frsize < _FULL_BYTES or status.f_favail == 0

    def mount(self) -> None:
        """With its overlays. What is mounted already stays."""
        if not os.path.ismount(self.folder):
            disk_image.mount(self.image, self.folder)
            self.folder.chmod(0o711)
        for layer in self._layers.glob("*"):
            if not os.path.ismount(layer / "merged"):
                # A cache may be on a disk that a reboot wipes. The job's changes still count.
                (layer / "lower").readlink().mkdir(parents=True, exist_ok=True)
                (layer / "merged").mkdir(exist_ok=True)
                disk_image.mount_overlay(layer)

    def unmount(self) -> None:
        disk_image.unmount_below(self._parent)

    def add_overlay(self, name: str, lower: Path) -> Path:
        """A folder that shows `lower`, and whose changes go to this disk."""
        layer, changes = self._layers / name, self.folder / "layers" / name
        layer.mkdir(parents=True)
        (layer / "lower").symlink_to(lower)
        for part in ("upper", "work"):
            (changes / part).mkdir(mode=0o700, parents=True)
            (layer / part).symlink_to(changes / part)
        owner = lower.stat()
        os.chown(changes / "upper", owner.st_uid, owner.st_gid)
        self.mount()
        return self.overlay(name)

    def changes_of(self, name: str) -> Path:
        """Where that overlay has what was written to it."""
        return self.folder / "layers" / name / "upper"

    def overlay(self, name: str) -> Path:
        return self._layers / name / "merged"

    def real_paths(self, files: Iterable[Path]) -> Iterator[Path]:
        """Where each lies, since a file in an overlay is either on this disk or below it."""
        lower_by_inode: dict[Path, dict[int, str]] = {}
        for file in files:
            if not file.is_relative_to(self._layers):
                yield file
                continue
            name, _, *parts = file.relative_to(self._layers).parts
            layer = self._layers / name
            changed = (layer / "upper").readlink().joinpath(*parts)
            if changed.exists():
                yield changed
                continue
            if layer not in lower_by_inode:  # By number, for its folder may have been renamed.
                entries = file_tree.walk((layer / "lower").readlink())
                lower_by_inode[layer] = {os.lstat(entry).st_ino: entry.path for entry in entries}
            yield Path(lower_by_inode[layer][file.lstat().st_ino])

    def release(self) -> None:
        """Unmount it. If it lives on for its undelivered files, it holds nothing else."""
        if self.kept_link.exists() and os.path.ismount(self.folder):
            self._delete_all_but(set(read_kept_list(self.kept_link).values()))
            disk_image.trim(self.folder)
        self.unmount()

    def _delete_all_but(self, kept: Collection[str]) -> None:
        needed = {folder for path in kept for folder in folders_above(path)}
        for folder in ["", *needed]:
            for name in file_tree.names_in(self.folder / folder):
                path = os.path.join(folder, name)
                if path not in needed and path not in kept:
                    file_tree.remove(self.folder / path)
                    with suppress(OSError):  # Or it was a folder.
                        (self.folder / path).unlink()


def read_kept_list(file: Path) -> dict[str, str]:
    """For each file's name, its path on the disk."""
    return dict(json.loads(file.read_bytes())) if file.exists() else {}
