"""A platform for the tests of volumes, whose two nodes have a shared folder or have none."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.processes import program
from tests.support.stacks import Embedded

# Like NFS, it passes locks on. Unlike NFS, it would not check its caches on a lock, so it has none.
_BINDFS = "--multithreaded", "--enable-lock-forwarding", "-o"
_NO_CACHES = "attr_timeout=0,entry_timeout=0,negative_timeout=0,direct_io"


@contextmanager
def _fuse_mount(folder, place):
    if os.geteuid() or not os.path.exists("/dev/fuse"):
        pytest.skip("it needs root and /dev/fuse")
    place.mkdir()
    subprocess.run([program("bindfs", "bindfs"), *_BINDFS, _NO_CACHES, folder, place], check=True)
    try:
        yield place
    finally:
        subprocess.run(["umount", "--lazy", place], check=True)


@contextmanager
def two_nodes(folder, mode, env=None):
    """They are "apart", have one "shared" folder, or each have their own "fuse" mount of it.

    Such mounts stand in for two clients of NFS: neither hears of the other's writes.
    """
    shared = folder / "shared"
    with ExitStack() as exits:
        shared_dirs = [None if mode == "apart" else shared] * 2
        if mode == "fuse":
            shared.mkdir()
            shared_dirs = [
                exits.enter_context(_fuse_mount(shared, folder / f"mount-{n}")) for n in "ab"
            ]
        stack = exits.enter_context(_platform(folder, shared_dirs, env))
        stack.mode = mode
        yield stack


@contextmanager
def _platform(folder, shared_dirs, env):
    # Only root can give a sandbox its scratch disk, and with it an overlay on each volume.
    runtime = "process" if os.geteuid() else program("bwrap", "bubblewrap") and "sandbox"
    # The tests kill nodes themselves. One that is only slow must not count as lost.
    with Embedded(folder, nodes=0, node_dead_seconds=600) as stack:
        for name, shared_dir in zip("ab", shared_dirs, strict=True):
            stack.join(
                name, 1, runtime=runtime, env=env, **{"shared-dir": shared_dir, "scratch-gb": 2}
            )
        yield stack
        stack.assert_sound()
