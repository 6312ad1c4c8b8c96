"""What a container and a sandbox have in common."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import gardu
from gardu.messages import Message
from gardu_agent.limits.resources import Limits
from gardu_agent.runtimes.base import (
    CommandSpec,
    Mount,
    NetworkMode,
    Runtime,
    Unusable,
    probe_launch,
    probe_spec,
)
from gardu_agent.storage.file_tree import outermost
from gardu_agent.storage.workspace import INSIDE
from gardu_agent.supervisor.client import Launch, make_start_fifo
from gardu_agent.supervisor.process_tree import first_process

ACCOUNT_FILES = "passwd", "group"  # In /etc.
_PROBE_SECONDS = 60

# Process 1. It waits while the agent confines it, and until the gang is ready.
# A listener then runs any further line from the supervisor, which is how an SSH server starts.
# When it exits the kernel kills the rest, so it stays until they have had their time.
# The supervisor signals them from outside, and sends it SIGTERM to say that a stop has begun.
# An engine then removes its cgroup, so if a limit was passed, it gives the supervisor time to look.
# The job gets one output stream, because an engine relays two in no fixed order.
_INIT = f"""[ $$ = 1 ] || exit 125
exec 2>/dev/null
read -r _ <{INSIDE}/start || exit 125
(
  trap '' TERM
  while read -r line && [ -n "$line" ]; do (trap - TERM; eval "$line") </dev/null 2>&1 & done
) <{INSIDE}/start &
listener=$!
trap 'stopping=1' TERM
[ $# = 0 ] || set -- "$(command -v bash || echo /bin/sh)" -c "$1" command
(
  exec 2>&1
  . {INSIDE}/env
  command -v -- "$1" >/dev/null || {{ echo "[gardu] Cannot run '$1': not found."; exit 127; }}
  exec "$@"
)
code=$? ticks=0
kill -s KILL $listener && wait $listener
while kill -s 0 -- -1 && [ $ticks -lt 40 ]; do
  [ -n "$stopping" ] || ticks=$((ticks + 1))
  [ $ticks != 5 ] || kill -s TERM -- -1
  sleep 0.05 || [ $? != 127 ] || break
done
has_counted() {{
  while read -r name count; do [ "$name" != "$1" ] || [ "$count" = 0 ] || return 0; done <"$2"
  return 1
}}
if [ -z "$stopping" ] && cd /sys/fs/cgroup; then
  has_counted oom_kill memory.events || has_counted oom_kill memory/memory.oom_control ||
    has_counted max pids.events || has_counted max pids/pids.events && sleep 5
fi
exit $code
"""
# The machine's programs and libraries, and nothing that holds a key or leads to a socket.
_SYSTEM = (
    *("bin", "lib", "lib32", "lib64", "sbin", "usr", "opt/amazon", "opt/amdgpu", "opt/rocm*"),
    *("etc/alternatives", "etc/ld.so.*", "etc/libibverbs.d", "etc/libnl*", "etc/localtime"),
    *(
        "etc/nccl.conf",
        "etc/openmpi",
        "etc/nsswitch.conf",
        "etc/os-release",
        "etc/pip.conf",
        "etc/xdg/pip",
    ),
    *("etc/pki/ca-trust", "etc/pki/tls/certs", "etc/protocols", "etc/python3*", "etc/ssl/certs"),
)
_OF_A_PYTHON = (
    *("bin", "include", "lib", "lib64", "pyvenv.cfg", "share", "ssl"),
    "etc/jupyter/jupyter_server_config.d",  # Its extensions, without which it has no terminals.
)


class IsolatingRuntime(Runtime):
    has_own_files = True
    controllers: frozenset[str] = frozenset()  # Those whose limits have been seen to work here.

    def launch_init(self, spec: CommandSpec) -> Launch:
        """How to start process 1. Once released, it reads the variables that `launch` wrote."""
        raise NotImplementedError

    def charge_to(self, name: str, pid: int) -> None:
        """Count a process that works for the command against its limits, where that is possible."""


def init_argv(spec: CommandSpec) -> list[str]:
    """An argv list comes with the variables, in their file."""
    line = [spec.command] if isinstance(spec.command, str) else []
    return ["/bin/sh", "-c", _INIT, spec.name, *line]


def account_lines(user: tuple[int, int], home: Path) -> dict[str, str]:
    """`whoami`, `ssh` and many libraries fail for a user who has no name. The first entry wins."""
    uid, gid = user
    return {"passwd": f"gardu:x:{uid}:{gid}::{home}:/bin/sh\n", "group": f"gardu:x:{gid}:\n"}


def write_accounts(spec: CommandSpec, user: tuple[int, int], of_image: Mapping[str, str]) -> None:
    for name, line in account_lines(user, INSIDE / "home").items():
        spec.write_etc_file(name, line + of_image.get(name, ""))


def own_mounts(spec: CommandSpec) -> list[Mount]:
    mounts = [Mount(spec.env_file, INSIDE / "env"), Mount(spec.start_fifo, INSIDE / "start")]
    mounts += map(spec.etc_file, ACCOUNT_FILES)
    if spec.network == NetworkMode.PRIVATE:
        mounts += [spec.etc_file("hosts"), spec.etc_file("resolv.conf")]
    return [*spec.mounts, *mounts]


def software_of_the_host() -> list[Path]:
    """For a job with no image: the system, and the agent's own Python with its packages."""
    system = sorted(found for pattern in _SYSTEM for found in Path("/").glob(pattern))
    prefixes = {Path(sys.prefix), Path(sys.base_prefix), Path(sys.executable).resolve().parents[1]}
    if os.path.islink(sys.executable):  # It may lead through a folder that is itself a link.
        prefixes.add(Path(sys.executable).parent.joinpath(os.readlink(sys.executable)).parents[1])
    python = {Path(prefix, part) for prefix in prefixes for part in _OF_A_PYTHON}
    # Such as those that a path file borrows from another environment.
    python |= {Path(folder) for folder in sys.path if folder.endswith("site-packages")}
    # Installed from a checkout, they lie outside it.
    python |= {Path(gardu.__file__).parent, Path(__file__).parents[1]}
    return outermost(filter(Path.exists, [*system, *sorted(python)]))


def to_cover(hidden: Sequence[Path], shown: Sequence[Path]) -> list[Path]:
    """Where the agent's own folders would show through a folder that the job may read."""
    return outermost(
        folder / secret.relative_to(folder.resolve())
        for secret in sorted(filter(Path.exists, hidden))
        for folder in shown
        if secret.is_relative_to(folder.resolve())
    )


def try_out(runtime: Runtime, what: str) -> None:
    """Start the agent's Python as a job would be started."""
    command = [sys.executable, "-I", "-S", "-c", "open('proof', 'w')"]
    try:
        with probe_launch(runtime, command) as (launch, work):
            done = subprocess.run(
                launch.argv, env=launch.env, capture_output=True, text=True, timeout=_PROBE_SECONDS
            )
            if (work / "proof").exists():
                return
        output = done.stdout + done.stderr
    except (OSError, subprocess.TimeoutExpired) as error:
        output = str(error)
    raise Unusable(cannot_run_a_job(what, output))


def cannot_run_a_job(program: str, output: str) -> Message:
    return Message(
        "agent.cannot_run_a_job", program=program, output=" ".join(output.split())[-300:]
    )


@contextmanager
def created_probe(
    runtime: IsolatingRuntime, network: NetworkMode = NetworkMode.NONE, limits: Limits | None = None
) -> Iterator[tuple[int, CommandSpec]]:
    """A process 1 that waits as a job's does, so that a protection can be tried on it."""
    with probe_spec(runtime, ["true"]) as spec:
        spec = replace(spec, network=network, limits=limits or spec.limits)
        for name in ("hosts", "resolv.conf"):
            spec.write_etc_file(name, "")
        make_start_fifo(spec.start_fifo)
        runtime.create(spec)
        launch = runtime.launch_init(spec)
        with open(spec.start_fifo, "r+b", buffering=0):
            process = subprocess.Popen(
                launch.argv, env=launch.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
            try:
                yield _first_process(runtime, spec, process), spec
            finally:
                process.kill()
                runtime.clean(spec.name)
                process.communicate()


def _first_process(runtime: Runtime, spec: CommandSpec, process: subprocess.Popen[bytes]) -> int:
    deadline = time.monotonic() + _PROBE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.02)
        if pid := first_process(spec.name):
            return pid
    process.kill()
    # Not `communicate`, which the caller needs and which works only once.
    output = process.stdout.read().decode(errors="replace") if process.stdout else ""
    raise Unusable(cannot_run_a_job(runtime.name, output))
