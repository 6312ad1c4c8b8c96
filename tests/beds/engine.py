"""A real Docker engine in namespaces of its own, with no way to the machine's network."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.processes import Service, eventually, program

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gardu-beds"
SBIN = ("/usr/sbin", "/sbin")


def run(*command, check=True, **options):
    done = subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True, **options
    )
    assert not (check and done.returncode), f"{done.args} failed:\n{done.stdout}{done.stderr}"
    return done


def _unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def _compose_plugin():
    folders = [CACHE / "compose/bin", Path.home() / ".docker/cli-plugins"]
    folders += Path("/usr").glob("lib*/docker/cli-plugins")
    return shutil.which("docker-compose", path=os.pathsep.join(map(str, folders))) or _unavailable(
        "Docker Compose 2 or newer is missing; install it with "
        f"'micromamba create -p {CACHE}/compose -c conda-forge docker-compose'"
    )


def _own_cgroups():
    """This process's group in each hierarchy."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    paths = dict(line.split(":", 2)[1:] for line in lines)
    for mount in psutil.disk_partitions(all=True):
        for controllers, path in paths.items():
            in_version_1 = mount.fstype == "cgroup" and f",{controllers}," in f",{mount.opts},"
            if in_version_1 or (mount.fstype == "cgroup2" and not controllers):
                yield Path(mount.mountpoint + path)


def _remove_cgroup(group):
    with suppress(OSError):  # It is busy until the kernel has reaped its last process.
        for folder, _, _ in os.walk(group, topdown=False):
            os.rmdir(folder)
    return not group.exists()


class Engine:
    def __init__(self):
        if os.geteuid() != 0:
            _unavailable("a private Docker engine needs root")
        for name, package in ("docker", "docker.io"), ("dockerd", "docker.io"), ("ip", "iproute2"):
            program(name, package, SBIN)
        compose = _compose_plugin()
        # Not pytest's folder, whose path can be too long for a socket.
        self._folder = Path(tempfile.mkdtemp(prefix="gardu-docker-"))
        plugins = self._folder / "client/cli-plugins"
        plugins.mkdir(parents=True)
        (plugins / "docker-compose").symlink_to(compose)
        # Nothing else is inherited: the shell's variables would win over a test's .env.
        self.env = {
            "PATH": os.pathsep.join([os.environ["PATH"], *SBIN]),
            "HOME": str(self._folder),
            "DOCKER_HOST": f"unix://{self._folder}/docker.sock",
            "DOCKER_CONFIG": str(plugins.parent),
            "DOCKER_BUILDKIT": "0",  # Debian 12 has no buildx.
        }
        self._cgroups = []
        self._service = None

    def start(self):
        for parent in _own_cgroups():
            group = parent / self._folder.name
            group.mkdir()
            self._cgroups.append(group)
            if (group / "cpuset.mem_exclusive").exists():
                for name in ("cpuset.cpus", "cpuset.mems"):  # Version 1 leaves them empty.
                    (group / name).write_text((parent / name).read_text())
        # When pytest dies, so does process 1 of the namespaces, and with it all the others.
        command = ["setpriv", "--pdeathsig=KILL", "unshare", "--kill-child", "--mount-proc"]
        command += [
            "--cgroup",
            "--ipc",
            "--net",
            "--pid",
            "--uts",
            HERE / "engine.sh",
            self._folder,
        ]
        self._service = Service(
            command, self._folder / "log", env=self.env, preexec_fn=self._join_cgroups
        )
        self._service.until(lambda: self.docker("version", check=False).returncode == 0, "Docker")

    def _join_cgroups(self):
        for group in self._cgroups:
            (group / "cgroup.procs").write_text("0")

    def docker(self, *arguments, **options):
        return run("docker", *arguments, env=self.env, **options)

    def on_host(self, *command):
        """The command, made to run on the network where the engine publishes ports."""
        return ["nsenter", f"--net=/proc/{self._service.process.pid}/ns/net", *command]

    def close(self):
        if self._service:
            self._service.stop(signal.SIGKILL)
        eventually(lambda: all(map(_remove_cgroup, self._cgroups)), "the end of the containers")
        shutil.rmtree(self._folder)
