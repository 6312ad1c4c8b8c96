"""An attempt's folders on a node."""

import os
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

INSIDE = Path("/gardu")  # Where a container or a sandbox sees them.


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.control = root / "control"  # The agent's and the supervisor's; the rest is the job's.
        self.work = root / "work"
        self.output = root / "output"
        self.home = root / "home"
        self.progress_file = root / "progress.jsonl"
        self.inputs_file = root / "inputs.txt"
        self.env_file = root / "env"
        self.assignment_file = self.control / "assignment.json"
        self.log_file = self.control / "log"
        self.install = self.control / "install"  # The supervisor's while packages are installed.
        self._tmp_link = self.control / "tmp"

    @property
    def tmp(self) -> Path:
        return self._tmp_link.readlink()

    def create(self) -> None:
        self.remove()
        make_passable(self.root.parent)
        make_passable(self.root)
        for folder in (self.control, self.work, self.output, self.home):
            folder.mkdir(mode=0o700)
        for file in (self.progress_file, self.inputs_file, self.env_file, self.log_file):
            file.touch(mode=0o600)
        # Outside the root, to keep it short: data loaders put sockets in it, 108 bytes at most.
        self._tmp_link.symlink_to(tempfile.mkdtemp(prefix="gardu-"))

    def hand_over(self, user: tuple[int, int]) -> None:
        """Make the job's own files that user's. It is done before anything of the job has run."""
        own = [self.work, self.output, self.home, self.tmp]
        own += [self.progress_file, self.inputs_file, self.env_file]
        for parent, folders, files in os.walk(self.work):
            own += [Path(parent, name) for name in (*folders, *files)]
        for path in own:
            os.chown(path, *user, follow_symlinks=False)

    def remove(self) -> None:
        if self._tmp_link.is_symlink():
            remove_tree(self.tmp)
        remove_tree(self.root)


def make_passable(folder: Path) -> None:
    """A folder that a job's own user can go through, and cannot list."""
    if not folder.is_dir():
        make_passable(folder.parent)
        with suppress(FileExistsError):
            folder.mkdir()
            folder.chmod(0o711)


def make_own(folder: Path, user: tuple[int, int] | None) -> None:
    """A folder that only the job may use, perhaps on a shared file system."""
    make_passable(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)
    try:
        if user:
            os.chown(folder, *user, follow_symlinks=False)
    except PermissionError:  # NFS takes root's rights away. Only its name now guards it.
        folder.chmod(0o777)


def remove_tree(root: Path) -> None:
    shutil.rmtree(root, ignore_errors=True)
    # What is left is in folders that the job made read-only.
    for parent, folders, _ in () if root.is_symlink() else os.walk(root):
        with suppress(OSError):
            Path(parent).chmod(stat.S_IRWXU)
        for folder in (Path(parent, name) for name in folders):
            with suppress(OSError):
                if not folder.is_symlink():
                    folder.chmod(stat.S_IRWXU)
    shutil.rmtree(root, ignore_errors=True)
