"""An attempt's folders on a node."""

import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gardu_agent.storage import file_tree, package_cache
from gardu_agent.storage.scratch_disk import ScratchDisk

INSIDE = Path("/gardu")  # Where a container or a sandbox sees them.


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.control = root / "control"  # The agent's and the supervisor's.
        self.disk = ScratchDisk(root)  # Where the node can make none, its folder is a plain one.
        # All that the job can write. An attempt that an older agent started has it in the root.
        self.files = root if (root / "work").is_dir() else self.disk.folder
        self.work = self.files / "work"
        self.output = self.files / "output"
        self.home = self.files / "home"
        self.checkpoints = self.files / "checkpoints"  # Where the gang shares no mount.
        self.progress_file = self.files / "progress.jsonl"
        self.inputs_file = self.files / "inputs.txt"
        self.env_file = root / "env"
        self.gang = root / "gang"  # The hostfile, and what the job's `ssh` reads.
        self.start_fifo = root / "start"  # As `CommandSpec` has it.
        # Tells the next agent that the job has a private network. A gang's is described in it.
        self.network_file = self.control / "private-network"
        self.assignment_file = self.control / "assignment.json"
        self.snapshot_file = self.control / "marks.json"  # What `work` held when the job began.
        self.metrics_file = self.control / "metrics.json"  # The curves so far, and what is read.
        self.port_file = self.control / "port"  # A replica's.
        self.ssh_port_file = self.control / "ssh-port"  # Where its other nodes call.
        self.log_file = self.control / "log"
        # Of a set-up command's supervisor. An upgraded agent finds its predecessor's by this name.
        self.setup = self.control / "chore"
        self.packages_link = self.control / "packages"  # To their record in the cache.
        self.setup_link = self.control / "setup"  # The same, for what its `setup` has made.
        self.layer_links = self.packages_link, self.setup_link
        self.view_link = self.control / "view"  # To its folder in the cache.
        self.cache_leases = self.control / "caches"  # A link to its lease of each cached folder.
        self.home_link = self.control / "home"  # To the volume that a dev machine has for a home.
        self._tmp_link = self.control / "tmp"

    @property
    def home_of_sessions(self) -> Path:
        return self.home_link.readlink() if self.home_link.is_symlink() else self.home

    @property
    def tmp(self) -> Path:
        return self._tmp_link.readlink()

    @property
    def view(self) -> Path:
        return self.view_link.readlink()

    def create(self, make_disk: Callable[[ScratchDisk], None] | None = None) -> None:
        self.remove()
        make_passable(self.root.parent)
        make_passable(self.root)
        if make_disk:
            make_disk(self.disk)
        make_passable(self.files)
        make_passable(self.gang)
        for folder in (self.control, self.work, self.output, self.home):
            folder.mkdir(mode=0o700)
        for file in (self.progress_file, self.inputs_file, self.env_file, self.log_file):
            file.touch(mode=0o600)
        # Data loaders put sockets in it, whose paths have 108 bytes at most. A job with a disk sees
        # it as /tmp. Any other may see its real path, which outside the root is short.
        parent = self.files if make_disk else None
        self._tmp_link.symlink_to(tempfile.mkdtemp(prefix="gardu-", dir=parent))

    def hand_over(self, user: tuple[int, int]) -> None:
        """Make the job's own files that user's. It is done before anything of the job has run."""
        own = [self.work, self.output, self.home, self.tmp]
        own += [self.progress_file, self.inputs_file, self.env_file]
        for folder in (self.work, self.home):
            own += map(Path, file_tree.walk(folder))
        for path in own:
            os.chown(path, *user, follow_symlinks=False)

    def pin_socket(self, name: str) -> int:
        """A descriptor of the job's socket, since it could put a link to any other in its place."""
        pin = os.open(self.tmp / name, os.O_PATH | os.O_NOFOLLOW)
        if not stat.S_ISSOCK(os.fstat(pin).st_mode):
            os.close(pin)
            raise ConnectionError("it is not a socket")
        return pin

    def forget_secrets(self) -> None:
        with suppress(OSError):
            os.truncate(self.env_file, 0)

    def own_folders(self) -> list[Path]:
        """All that the job, or the installing of its packages, has written to."""
        folders = [self.root]
        for link in filter(Path.is_symlink, (self._tmp_link, *self.layer_links)):
            folders.append(link.readlink().with_suffix(""))
        return folders

    def remove(self) -> None:
        self.assignment_file.unlink(missing_ok=True)  # So that no agent delivers what is half gone.
        if self.disk.exists():
            self.disk.release()
        for link in self.layer_links:
            with suppress(OSError):
                package_cache.lease_of(link.readlink(), self.root.name).unlink()
        for kind in file_tree.names_in(self.cache_leases):
            with suppress(OSError):
                (self.cache_leases / kind).readlink().unlink()
        for link in filter(Path.is_symlink, (self._tmp_link, self.view_link)):
            file_tree.remove(link.readlink())
        file_tree.remove(self.root)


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
