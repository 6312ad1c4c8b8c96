"""An attempt's folders on a node."""

import os
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.control = root / "control"  # The agent's and the supervisor's; the rest is the job's.
        self.work = root / "work"
        self.output = root / "output"
        self.home = root / "home"
        self.progress_file = root / "progress.jsonl"
        self.inputs_file = root / "inputs.txt"
        self.assignment_file = self.control / "assignment.json"
        self.log_file = self.control / "log"
        self._tmp_link = self.control / "tmp"

    @property
    def tmp(self) -> Path:
        return self._tmp_link.readlink()

    def create(self) -> None:
        self.remove()
        self.root.mkdir(parents=True, mode=0o700)
        for folder in (self.control, self.work, self.output, self.home):
            folder.mkdir()
        for file in (self.progress_file, self.log_file):
            file.touch()
        # Outside the root, to keep it short: data loaders put sockets in it, 108 bytes at most.
        self._tmp_link.symlink_to(tempfile.mkdtemp(prefix="gardu-"))

    def remove(self) -> None:
        if self._tmp_link.is_symlink():
            _remove_tree(self.tmp)
        _remove_tree(self.root)


def _remove_tree(root: Path) -> None:
    shutil.rmtree(root, ignore_errors=True)
    # What is left is in folders that the job made read-only.
    for parent, folders, _ in os.walk(root):
        for folder in (Path(parent, name) for name in folders):
            with suppress(OSError):
                if not folder.is_symlink():
                    folder.chmod(stat.S_IRWXU)
    shutil.rmtree(root, ignore_errors=True)
