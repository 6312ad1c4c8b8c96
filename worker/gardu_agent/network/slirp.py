"""slirp4netns, which turns a job's outbound packets into ordinary connections from the node.

So the node needs no forwarding, routes or firewall rules, and nothing can connect back in.
"""

import fcntl
import os
import resource
import select
import subprocess
from contextlib import ExitStack
from pathlib import Path

from gardu_agent.network import addresses
from gardu_agent.network.namespace import Namespace, NetworkError, find_program

MTU = 65_520  # Its largest. Few and large packets make it several times faster.
MOST_CONNECTIONS = 4096  # Each takes one of the node's ports.
_START_SECONDS = 30


def start_unless_running(
    inside: Namespace, tap: str, start_fifo: Path, *, has_ipv6: bool, reaches_loopback: bool
) -> subprocess.Popen[bytes] | None:
    """It outlives the agent, and exits when the supervisor closes the command's FIFO."""
    with open(os.open(start_fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as lifeline:
        try:  # It inherits the lock, by which a later agent too knows that it lives.
            fcntl.flock(lifeline, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        options = ["--enable-ipv6"] if has_ipv6 else []
        options += [] if reaches_loopback else ["--disable-host-loopback"]
        return _start(inside, tap, lifeline.fileno(), options)


def _start(
    inside: Namespace, tap: str, lifeline: int, options: list[str]
) -> subprocess.Popen[bytes]:
    argv = [*inside.as_owner, find_program("slirp4netns")]
    argv += [f"--mtu={MTU}", f"--cidr={addresses.SLIRP_V4}"]
    argv += ["--enable-sandbox", "--enable-seccomp", "--netns-type=path"]
    ready, ready_sink = os.pipe()
    argv += [*options, f"--exit-fd={lifeline}", f"--ready-fd={ready_sink}", inside.path, tap]
    with open(ready, "rb", buffering=0) as signal, ExitStack() as on_failure:
        try:
            process = subprocess.Popen(
                argv,
                env={},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=(*inside.descriptors, lifeline, ready_sink),
                restore_signals=False,  # So that it ignores SIGPIPE.
                start_new_session=True,
            )
        finally:
            os.close(ready_sink)
        on_failure.enter_context(process)
        on_failure.callback(process.kill)
        waiting = select.poll()
        waiting.register(signal, select.POLLIN)
        if not waiting.poll(_START_SECONDS * 1000):
            raise NetworkError(f"slirp4netns gave no answer within {_START_SECONDS} s")
        if not signal.read(1):
            complaints = process.communicate()[1][-250:].decode(errors="replace")
            raise NetworkError(f"slirp4netns: {complaints}")
        most_files = min(MOST_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (most_files, most_files))
        on_failure.pop_all()
    if process.stderr:  # A job can make it complain of each packet, so that is kept nowhere.
        process.stderr.close()
    return process
