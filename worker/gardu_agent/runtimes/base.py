"""What a runtime has to do."""

import os
import shlex
import sys
import tempfile
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from gardu.errors import GarduError
from gardu.messages import Message
from gardu.protocol.agent import Assignment, Failure
from gardu_agent.hardware.vendor import Gpu, Vendor
from gardu_agent.limits import resources
from gardu_agent.limits.resources import Limits
from gardu_agent.runtimes import agent_python
from gardu_agent.storage.workspace import INSIDE
from gardu_agent.supervisor.client import Launch

SYSTEM_PATH = "/usr/local/cuda/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# These describe the machine. Everything else in the agent's environment stays out of the job's.
_INHERITED = ("LD_LIBRARY_PATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "TZ")
_UNPRIVILEGED_ID = 61000  # Not `nobody`, whom the host's own daemons may run as.
_ASK_THE_DOCTOR = Message("agent.ask_the_doctor")


class Unusable(GarduError):
    def __init__(self, reason: Message, advice: Message = _ASK_THE_DOCTOR) -> None:
        super().__init__(Message("agent.runtime_unusable", reason=reason, advice=advice))
        self.reason, self.advice = reason, advice


class Mount(NamedTuple):
    source: Path
    target: Path
    is_writable: bool = False


class NetworkMode(Enum):
    PRIVATE = auto()  # An empty namespace, which the agent then connects.
    NONE = auto()
    ENGINE = auto()  # Docker's or Podman's.
    HOST = auto()


@dataclass(frozen=True)
class CommandSpec:
    """A command, and all that it is to be given."""

    name: str
    command: str | list[str]
    cwd: Path  # On the node.
    env_file: Path
    mounts: Sequence[Mount]
    limits: Limits
    image: str | None = None
    gpus: Sequence[Gpu] = ()
    vendor: Vendor | None = None
    spans_nodes: bool = False  # So it needs InfiniBand.
    network: NetworkMode = NetworkMode.NONE
    host_name: str = "node-0"  # In a private network.
    shims: Path | None = None  # Goes first on its PATH.
    home: Path | None = None  # As the command sees it.

    @property
    def start_fifo(self) -> Path:
        """Process 1 of a container or a sandbox waits for a line from it."""
        return self.env_file.with_name("start")

    def etc_file(self, name: str) -> Mount:
        return Mount(self.env_file.with_name(name), Path("/etc", name))

    def write_etc_file(self, name: str, text: str) -> None:
        file = self.etc_file(name).source
        file.write_text(text)
        file.chmod(0o644)

    @property
    def gpu_files(self) -> list[str]:
        return files_of(self.gpus)


def files_of(gpus: Sequence[Gpu]) -> list[str]:
    return sorted({f for gpu in gpus for f in gpu.device_files if os.path.exists(f)})


class Runtime:
    """The methods may block, so the agent calls all but `launch` in a thread."""

    name: str
    has_own_files = False  # The job sees its folders under `INSIDE`.
    is_isolated = True
    hides_gpus = True  # From a command that is given none.
    is_single_use = False  # The node has no other job, and no service of its own.
    leaving_delay_seconds = 0  # From the agent's SIGTERM until it acts on it.

    def __init__(self, exposed: Sequence[Path] = (), hidden: Sequence[Path] = ()) -> None:
        self._exposed, self._hidden = exposed, hidden

    @property
    def job_user(self) -> tuple[int, int] | None:
        """Who must own the job's folders, if not the agent's own user."""
        return (_UNPRIVILEGED_ID,) * 2 if self.is_isolated and os.geteuid() == 0 else None

    def probe(self) -> None:
        """Run something, and raise `Unusable` if that fails."""

    def probe_gpus(self, vendor: Vendor, gpus: Sequence[Gpu]) -> None:
        """Raise `Unusable` if it has no way to give these to a job."""

    def keep_image_records(self, folder: Path) -> None:
        """Say where to note the images that it pulls, before it fetches any."""

    def collect_images(self, ids_in_use: Collection[str], *, is_disk_short: bool) -> None:
        """Remove those that it has pulled and that have gone unused."""

    def fetch_image(
        self, assignment: Assignment, scratch: Path, give_up: threading.Event
    ) -> str | None:
        """Return the image's id, or None if the job gets the agent's own software."""
        return None

    def fallback_network(self, *, spans_nodes: bool, is_service: bool) -> NetworkMode:
        """What a job gets on a node that cannot give it a private network."""
        return NetworkMode.HOST

    def create(self, spec: CommandSpec) -> None:
        """Do what can be done before the meter starts, without running any of the job."""

    def inherited(self, spec: CommandSpec) -> dict[str, str]:
        """The variables that a created command has from its image, or else from the node."""
        return host_environment()

    def launch(self, spec: CommandSpec, env: Mapping[str, str], layers: Sequence[Path]) -> Launch:
        raise NotImplementedError

    def module_argv(self, module: str, job: Assignment, gpus: Sequence[Gpu]) -> list[str]:
        """How one of the agent's own modules starts beside the job's command."""
        return self.python_argv(module, job)

    def python_argv(self, module: str, job: Assignment) -> list[str]:
        """How one of the job's own processes starts it."""
        return agent_python.argv(module)

    def clean(self, name: str, log_tail: str = "") -> Failure | None:
        """Make sure that nothing of the command is left. Say if the runtime itself failed it."""
        return None

    def _write_env(self, spec: CommandSpec, env: Mapping[str, str], layers: Sequence[Path]) -> None:
        """In a file, since LD_PRELOAD and its like must not reach what starts the job."""
        lines = [f"export {name}={shlex.quote(value)}\n" for name, value in env.items()]
        for name, folder in search_paths(layers, spec.shims).items():
            lines.append(f'export {name}={shlex.quote(folder)}"${{{name}:+:${name}}}"\n')
        if isinstance(spec.command, list):  # A container was made before these were expanded.
            lines.append(f"set -- {shlex.join(spec.command)}\n")
        spec.env_file.write_text("".join(lines))


@contextmanager
def probe_launch(
    runtime: Runtime, command: list[str], vendor: Vendor | None = None, gpus: Sequence[Gpu] = ()
) -> Iterator[tuple[Launch, Path]]:
    """How to start a command of the agent's own as a job would be, and the folder it runs in."""
    with probe_spec(runtime, command) as spec:
        spec = replace(spec, gpus=gpus, vendor=vendor)
        spec.start_fifo.write_text("\n")  # A plain file, so that it does not wait.
        spec.start_fifo.chmod(0o644)
        runtime.create(spec)
        yield runtime.launch(spec, vendor.environment(gpus) if vendor else {}, ()), spec.cwd


@contextmanager
def probe_spec(runtime: Runtime, command: list[str]) -> Iterator[CommandSpec]:
    """Whatever is created from it is removed afterwards."""
    with tempfile.TemporaryDirectory(prefix="gardu-probe-") as scratch:
        work, env_file = Path(scratch, "work"), Path(scratch, "env")
        work.mkdir()
        env_file.touch()
        if user := runtime.job_user:
            os.chmod(scratch, 0o711)
            os.chown(work, *user)
            os.chown(env_file, *user)
        limits = resources.of_node(resources.of_this_process())
        name, mounts = Path(scratch).name, [Mount(work, INSIDE / "work", True)]
        try:
            yield CommandSpec(name, command, work, env_file, mounts, limits)
        finally:
            runtime.clean(name)


def host_environment() -> dict[str, str]:
    """For a job that runs the agent's own software."""
    env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    return env | {"PATH": f"{Path(sys.executable).parent}:{SYSTEM_PATH}"}


def layers_in(mounts: Mapping[str, Mount]) -> list[Path]:
    """The virtual environments among a command's mounts, with the topmost first."""
    return [mounts[name].target for name in ("python", "setup", "packages") if name in mounts]


def search_paths(layers: Sequence[Path], shims: Path | None) -> dict[str, str]:
    """What goes in front of these variables. A bare `torchrun` finds packages only by the last."""
    paths = {
        "PATH": [*([shims] if shims else []), *(layer / "bin" for layer in layers)],
        "PYTHONPATH": [layer / "lib/python/site-packages" for layer in layers],
    }
    return {name: ":".join(map(str, folders)) for name, folders in paths.items() if folders}


def as_user(user: tuple[int, int], devices: Sequence[str]) -> list[str]:
    groups = ",".join(map(str, device_groups(devices)))
    return [
        *("setpriv", f"--reuid={user[0]}", f"--regid={user[1]}", "--no-new-privs"),
        f"--groups={groups}" if groups else "--clear-groups",
    ]


def device_groups(devices: Sequence[str]) -> list[int]:
    """Such as `render`, which an AMD GPU's files belong to."""
    return sorted({os.stat(device).st_gid for device in devices} - {0})
