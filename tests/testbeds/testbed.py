"""Private namespaces and cgroups with only loopback, and the daemons that run in them."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.processes import eventually, program
from tests.testbeds.commands import HERE, PATH, SBIN, run, unavailable

# Also on loopback. Neither Kubernetes nor Slurm starts on a machine that has only 127.0.0.1.
ADDRESS = "10.200.0.1"


class Testbed:
    def __init__(self):
        if os.geteuid() != 0:
            unavailable("a testbed needs root")
        program("ip", "iproute2", SBIN)
        # Not pytest's folder, whose path can be too long for a socket.
        self.folder = Path(tempfile.mkdtemp(prefix="gardu-testbed-"))
        self.folder.chmod(0o755)  # Unprivileged clients read their settings here.
        # What a client needs in order to find the daemons.
        self.variables = {"PATH": PATH}
        # The engines and their clients are in Go, and collect garbage less often with this.
        self.variables["GOGC"] = "400"
        self._daemons = {}
        self._holder = subprocess.Popen(
            [sys.executable, "-P", HERE / "namespaces.py", self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self.env,
            start_new_session=True,
        )
        ready = self._holder.stdout.readline()
        assert ready, "the namespaces could not be made"
        self._init_pid, self._cgroups = json.loads(ready)
        self.run("ip", "address", "add", ADDRESS, "dev", "lo")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.communicate()
        for daemon in self._daemons.values():
            daemon.wait()
        assert self._holder.returncode == 0, f"{self.folder.name} could not be removed"

    @property
    def env(self):
        # Nothing else is inherited: the shell's variables would win over a test's own settings.
        return {"HOME": str(self.folder), **self.variables}

    def on_network(self, *command):
        """The command, made to run on the testbed's network."""
        return ["nsenter", f"--target={self._init_pid}", "--net", *command]

    def inside(self, *command, cwd=None):
        """The command, made to run in all of the testbed's cgroups and namespaces."""
        join = 'while [ "$1" != -- ]; do echo 0 >"$1/cgroup.procs"; shift; done; shift; exec "$@"'
        # nsenter stays as the parent, and must outlive a Ctrl-C to pass the status on.
        parts = ["sh", "-ec", join, "sh", *self._cgroups, "--", "env", "--ignore-signal=INT"]
        parts += self.on_network("--cgroup", "--ipc", "--mount", "--pid", "--uts")
        parts += ["env", "--default-signal=INT", f"--chdir={cwd or self.folder}", *command]
        return list(map(str, parts))

    def run(self, *command, **options):
        return run(*self.inside(*command), env=self.env, **options)

    def write(self, name, content):
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content if isinstance(content, str) else json.dumps(content))
        return file

    def start(self, name, *command):
        with (self.folder / f"{name}.log").open("w") as log:
            self._daemons[name] = subprocess.Popen(
                self.inside(*command),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.env,
                start_new_session=True,
            )

    def until(self, *command, prints=None):
        """Repeats the command until it succeeds, and fails as soon as a daemon ends."""
        attempts = []

        def succeeds():
            for name, daemon in list(self._daemons.items()):
                assert daemon.poll() is None, f"{name} ended with status {daemon.returncode}"
            attempts.append(done := self.run("timeout", 20, *command, check=False))
            return done.returncode == 0 and prints in (None, done.stdout.strip())

        try:
            eventually(succeeds, f"the success of {' '.join(map(str, command))}")
        except AssertionError as error:
            for last in attempts[-1:]:
                error.add_note(last.stdout + last.stderr)
            error.add_note(self._logs())
            raise

    def _logs(self):
        lines = []
        for name in list(self._daemons):
            log = (self.folder / f"{name}.log").read_text(errors="replace")
            lines += [f"--- {name}", *log.splitlines()[-30:]]
        return "\n".join(lines)

    def replace_file(self, path, content):
        self.run("mount", "--bind", self.write(f"replaced{path}", content), path)

    def keep_writes_private(self, path):
        """For folders that a daemon writes to whatever its settings say."""
        upper, work = (tempfile.mkdtemp(dir=self.folder) for _ in range(2))
        os.chmod(upper, os.stat(path).st_mode)
        layers = f"lowerdir={path},upperdir={upper},workdir={work}"
        self.run("mount", "--types=overlay", "--options", layers, "overlay", path)

    def protect_kernel_settings(self):
        """Engines tune the kernel, and only the network's settings belong to a namespace."""
        self.run("mount", "--bind", "/proc/sys/net", "/proc/sys/net")
        self.run("mount", "--rbind", "--options=ro", "/proc/sys", "/proc/sys")
