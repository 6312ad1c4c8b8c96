"""Makes a cgroup for each sandbox, as an engine does for each container."""

import errno
import os
import re
import shlex
import subprocess
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from gardu_agent.limits import cgroup
from gardu_agent.limits.resources import Limits, cpu_shares

_ROOT = Path("/sys/fs/cgroup")
_LEAF = "gardu-agents"
_NAME = re.compile(r"(?P<command>gardu-.+)\.(?P<agent_pid>\d+)")
_PERIOD_US = 100_000
_TRIES_TO_EMPTY = 10
# On version 1, systemd tells by these hierarchies which unit a process belongs to.
_SYSTEMDS_OWN = ("name=systemd", "")
# On version 1, the JVM ignores all its limits unless it finds these too.
_FOR_THE_JVM = ("cpuacct", "cpuset")


class _Parent:
    """The cgroup below which this process may make its own.

    Under systemd that is a delegated scope, which lasts as long as this process or any of its jobs.
    The agent's own unit would not do: on version 2, systemd cannot start a process in a cgroup
    whose children have controllers, so the agent could not restart while a job runs.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._keeper: subprocess.Popen[str] | None = None  # A scope ends when it is empty.
        self.folders: dict[str, str] = {}

    def prepare(self, controllers: Collection[str]) -> dict[str, str]:
        with self._lock:
            if not self.folders or (self._keeper and self._keeper.poll() is not None):
                self.folders = self._find()
            for controller in controllers:
                if controller not in self.folders:
                    raise OSError(errno.ENOENT, f"no {controller} cgroup is mounted")
                if cgroup.is_version_2(self.folders[controller]):
                    _pass_on(controller, self.folders[controller])
            wanted = [*controllers, *(_SYSTEMDS_OWN if self._keeper else ())]
            wanted += [n for n in _FOR_THE_JVM if os.access(self.folders.get(n, ""), os.W_OK)]
            return {name: self.folders[name] for name in wanted if name in self.folders}

    def _find(self) -> dict[str, str]:
        own = own_folders()
        memory = own.get("memory", "")
        # Deeper down, as in a Slurm allocation, it is another manager's, whose limits must hold.
        is_a_unit = memory.endswith((".service", ".scope", ".slice"))
        if not (is_a_unit and os.path.isdir("/run/systemd/system")):
            return own
        if os.geteuid() == 0:
            return self._start_scope("--system")
        return self._start_scope("--user") if "/user@" in memory else own

    def _start_scope(self, manager: str) -> dict[str, str]:
        # With no default dependencies, a shutdown leaves it to the agent to stop the jobs.
        properties = ("Delegate=yes", "TasksMax=infinity", "DefaultDependencies=no")
        argv = ["systemd-run", manager, "--scope", "--quiet", "--collect"]
        argv += ["--description=Gardu's jobs", *(f"--property={p}" for p in properties)]
        keeper = subprocess.Popen(
            [*argv, "/bin/sh", "-c", "echo ready; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        output = ""
        for line in keeper.stdout or ():
            if line == "ready\n":
                self._keeper = keeper
                return cgroup.folders_of(keeper.pid)
            output += line
        keeper.communicate()
        raise OSError(errno.EIO, f"systemd-run: {' '.join(output.split())}")


_parent = _Parent()


def own_folders() -> dict[str, str]:
    folders = cgroup.folders_of(os.getpid())
    return {name: folder.removesuffix(f"/{_LEAF}") for name, folder in folders.items()}


def _pass_on(controller: str, folder: str) -> None:
    """Let a cgroup of version 2 give its children the controller."""
    if controller in cgroup.read(folder, "cgroup.subtree_control").split():
        return
    if controller not in cgroup.read(folder, "cgroup.controllers").split():
        raise OSError(errno.ENOENT, f"{folder} does not have the {controller} controller")
    # Only the machine's root, which has no type, may then hold processes itself.
    if cgroup.read(folder, "cgroup.type"):
        Path(folder, _LEAF).mkdir(exist_ok=True)
        for _ in range(_TRIES_TO_EMPTY):  # They may be forking.
            for pid in cgroup.members(folder):
                with suppress(ProcessLookupError):
                    Path(folder, _LEAF, "cgroup.procs").write_text(str(pid))
    Path(folder, "cgroup.subtree_control").write_text(f"+{controller}")


def create(name: str, limits: Limits, controllers: Collection[str]) -> dict[str, str]:
    """Return its folder for each controller."""
    parents = _parent.prepare(controllers) if controllers else {}
    folders = {key: f"{parent}/{name}.{os.getpid()}" for key, parent in parents.items()}
    for folder in set(folders.values()):
        os.makedirs(folder, exist_ok=True)
        os.chmod(folder, 0o755)  # The job reads it.
    if cpuset := folders.get("cpuset"):  # A new one has no cores and no memory nodes.
        Path(cpuset, "cpuset.cpus").write_text(",".join(map(str, os.sched_getaffinity(0))))
        Path(cpuset, "cpuset.mems").write_text(cgroup.read(parents["cpuset"], "cpuset.mems"))
    for controller in controllers:
        folder = folders[controller]
        for file, value in _settings(controller, limits, cgroup.is_version_2(folder)).items():
            # A kernel may keep no account of swap. If the machine has any, the check finds out.
            if Path(folder, file).exists() or not ("swap" in file or "memsw" in file):
                Path(folder, file).write_text(str(value))
    return folders


def _settings(controller: str, limits: Limits, is_version_2: bool) -> dict[str, int | str]:
    quota_us = round(limits.cpus * _PERIOD_US)
    if controller == "pids":
        return {"pids.max": limits.processes}
    if controller == "cpu" and is_version_2:
        # In proportion up to 400 cores.
        weight = min(max(round(limits.weight_cpus * 25), 1), 10_000)
        return {"cpu.max": f"{quota_us} {_PERIOD_US}", "cpu.weight": weight}
    if controller == "cpu":
        quota = {"cpu.cfs_period_us": _PERIOD_US, "cpu.cfs_quota_us": quota_us}
        return {**quota, "cpu.shares": cpu_shares(limits)}
    if is_version_2:
        return {"memory.max": limits.memory_bytes, "memory.swap.max": 0}
    return {
        "memory.limit_in_bytes": limits.memory_bytes,
        "memory.memsw.limit_in_bytes": limits.memory_bytes,
    }


def entering(folders: dict[str, str]) -> list[str]:
    """Goes before bubblewrap, so that the job's cgroup is the root of its cgroup namespace."""
    # Moving one thread through `tasks` spares the kernel a lock that takes many milliseconds.
    files = {
        f"{f}/{'cgroup.procs' if cgroup.is_version_2(f) else 'tasks'}" for f in folders.values()
    }
    moves = "".join(f"echo 0 >{shlex.quote(file)} && " for file in sorted(files))
    return ["/bin/sh", "-c", f'{moves}exec "$@"', "sh"] if files else []


def add(folders: dict[str, str], pid: int) -> None:
    for folder in {folders[key] for key in folders.keys() - _FOR_THE_JVM}:
        with suppress(FileNotFoundError, ProcessLookupError):  # The command has just ended.
            Path(folder, "cgroup.procs").write_text(str(pid))


def places_inside(folders: dict[str, str]) -> dict[Path, Path]:
    """Where programs look for their limits, and the folder to show there."""
    return {
        _ROOT if cgroup.is_version_2(folder) else _ROOT / controller: Path(folder)
        for controller, folder in folders.items()
        if controller not in _SYSTEMDS_OWN
    }


def remove(name: str) -> None:
    """Whichever agent made it."""
    for folder, found in _existing():
        if found["command"] == name:
            cgroup.remove(folder)


def remove_abandoned() -> None:
    """The empty ones of agents that are gone. A supervisor that still lives removes its own."""
    for folder, found in _existing():
        if not psutil.pid_exists(int(found["agent_pid"])):
            with suppress(OSError):
                os.rmdir(folder)


def _existing() -> Iterator[tuple[str, re.Match[str]]]:
    for parent in set((_parent.folders or own_folders()).values()):
        with suppress(OSError):
            for entry in os.listdir(parent):
                if found := _NAME.fullmatch(entry):
                    yield f"{parent}/{entry}", found
