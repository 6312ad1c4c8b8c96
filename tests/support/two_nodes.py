"""A platform for the tests of volumes, whose two nodes have a shared folder or have none."""

import os
from contextlib import contextmanager

from tests.support.processes import program
from tests.support.stacks import Embedded


@contextmanager
def two_nodes(folder, shared_dirs=(None, None), **settings):
    """Only root can give a sandbox its scratch disk, and with it an overlay on each volume."""
    runtime = "process" if os.geteuid() else program("bwrap", "bubblewrap") and "sandbox"
    # The tests kill nodes themselves. One that is only slow must not count as lost.
    with Embedded(folder, nodes=0, node_dead_seconds=600, **settings) as stack:
        for name, shared_dir in zip("ab", shared_dirs, strict=True):
            stack.join(name, 1, runtime=runtime, **{"shared-dir": shared_dir, "scratch-gb": 2})
        yield stack
        stack.assert_sound()
