"""Holds a testbed's cgroups and namespaces until its input ends, then removes them and the folder.

A process of its own, so that it also clears up after an owner that was killed.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil


def _own_cgroups():
    """This process's group in each hierarchy."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    paths = dict(line.split(":", 2)[1:] for line in lines)
    for mount in psutil.disk_partitions(all=True):
        for controllers, path in paths.items():
            in_version_1 = mount.fstype == "cgroup" and f",{controllers}," in f",{mount.opts},"
            if in_version_1 or (mount.fstype == "cgroup2" and not controllers):
                yield Path(mount.mountpoint + path)


def _make_cgroup(group):
    group.mkdir()
    if (group / "cpuset.mem_exclusive").exists():
        for name in ("cpuset.cpus", "cpuset.mems"):  # Version 1 leaves them empty.
            (group / name).write_text((group.parent / name).read_text())
    # Or all of its processes together would get the share of one process outside.
    for name, weight in (("cpu.shares", 3 * 1024), ("cpu.weight", 3 * 100)):
        if (group / name).exists():
            (group / name).write_text(str(weight))


def _remove_cgroup(group):
    deadline = time.monotonic() + 60
    while group.exists():
        assert time.monotonic() < deadline, f"{group} is still in use"
        try:
            for folder, _, _ in os.walk(group, topdown=False):
                os.rmdir(folder)
        except OSError:  # It is busy until the kernel has reaped its last process.
            time.sleep(0.05)


def keep(folder):
    groups = [parent / folder.name for parent in _own_cgroups()]

    def join_cgroups():
        for group in groups:
            (group / "cgroup.procs").write_text("0")

    with ExitStack() as undo:
        undo.callback(shutil.rmtree, folder)
        for group in groups:
            undo.callback(_remove_cgroup, group)
            _make_cgroup(group)
        # When this process dies, so does process 1 of the namespaces, and with it all the others.
        command = ["setpriv", "--pdeathsig=KILL", "unshare", "--kill-child", "--mount-proc"]
        command += ["--cgroup", "--ipc", "--net", "--pid", "--uts"]
        command.append(Path(__file__).with_name("init.sh"))
        unshare = undo.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=join_cgroups)
        )
        undo.callback(unshare.kill)
        if unshare.stdout.readline():
            [init] = psutil.Process(unshare.pid).children()
            # Where init.sh has moved itself.
            homes = [g / "daemons" if (g / "daemons").exists() else g for g in groups]
            with suppress(BrokenPipeError):
                os.write(1, json.dumps([init.pid, list(map(str, homes))]).encode() + b"\n")
            sys.stdin.read()


if __name__ == "__main__":
    keep(Path(sys.argv[1]))
