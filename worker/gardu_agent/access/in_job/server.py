"""The job's SSH server.

On the socket that only the job and its agent can reach, it asks for no key: the API has checked who
is calling. On a connection from the network, which the agent passes to it, it asks for the gang's.
"""

import asyncio
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress

import asyncssh

from gardu_agent.access.in_job import gang
from gardu_agent.access.in_job.sessions import Sessions

_Greeting = Callable[[socket.socket], Awaitable[None]]

# AES-GCM is done in one call, and so is many times faster here than OpenSSH's first choice.
CIPHERS = ["aes128-gcm@openssh.com", "aes256-gcm@openssh.com", "aes128-ctr", "aes256-ctr"]


class _Policy(asyncssh.SSHServer):
    """`ssh -L`, `-R` and `-D` are allowed, since the job could open the same connections."""

    def begin_auth(self, username: str) -> bool:
        return False

    def connection_requested(
        self, dest_host: str, dest_port: int, orig_host: str, orig_port: int
    ) -> bool:
        return True

    def server_requested(self, listen_host: str, listen_port: int) -> bool:
        return True

    def unix_connection_requested(self, dest_path: str) -> bool:
        return True

    def unix_server_requested(self, listen_path: str) -> bool:
        return True


class _Sftp(asyncssh.SFTPServer):
    def exit(self) -> None:
        self.channel.exit(0)  # Without a status, `scp` fails after it has copied everything.


def _listen(path: str) -> socket.socket:
    with suppress(FileNotFoundError):
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    os.chmod(path, 0o600)
    listener.listen()
    listener.setblocking(False)
    return listener


def _with_keys(
    options: asyncssh.SSHServerConnectionOptions, nodes: gang.Gang
) -> asyncssh.SSHServerConnectionOptions:
    user = asyncssh.import_private_key(gang.user_key(nodes.key)).export_public_key().decode()
    return asyncssh.SSHServerConnectionOptions(
        options,
        config=None,
        server_factory=asyncssh.SSHServer,
        server_host_keys=[asyncssh.import_private_key(gang.host_key(nodes.key, nodes.rank))],
        authorized_client_keys=asyncssh.import_authorized_keys(user),
    )


async def _quietly(greeting: Awaitable[None]) -> None:
    with suppress(OSError, asyncssh.Error):
        await greeting


async def _serve(socket_path: str, env_file: str, gang_folder: str) -> None:
    def note_typing() -> None:
        with suppress(OSError):
            os.utime(socket_path)

    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    sessions = Sessions(env_file, note_typing)
    # A shell has it ignore the last two, and sessions would inherit that.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        loop.add_signal_handler(number, stopping.set)
    options = asyncssh.SSHServerConnectionOptions(
        config=None,
        server_factory=_Policy,
        server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
        gss_host=None,
        encryption_algs=CIPHERS,
        process_factory=sessions.run,
        sftp_factory=_Sftp,
        encoding=None,
        line_editor=False,
    )
    greetings: set[asyncio.Task[None]] = set()

    async def greet(client: socket.socket) -> None:
        await asyncssh.run_server(client, config=None, options=options)

    async def greet_node(agent: socket.socket) -> None:
        with agent:
            agent.setblocking(True)
            _, passed, *_ = await asyncio.to_thread(socket.recv_fds, agent, 1, 1)
        for descriptor in passed:
            os.set_inheritable(descriptor, False)
            for_gang = _with_keys(options, gang.Gang.read(gang_folder))
            await asyncssh.run_server(
                socket.socket(fileno=descriptor), config=None, options=for_gang
            )

    async def accept(listener: socket.socket, greeting: _Greeting) -> None:
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError:  # Such as too many open files.
                await asyncio.sleep(1)
                continue
            task = asyncio.create_task(_quietly(greeting(client)))
            greetings.add(task)
            task.add_done_callback(greetings.discard)

    gang_path = os.path.join(os.path.dirname(socket_path), gang.SOCKET_NAME)
    with _listen(gang_path) as for_nodes, _listen(socket_path) as listener:
        accepting = asyncio.gather(accept(listener, greet), accept(for_nodes, greet_node))
        await stopping.wait()
        accepting.cancel()
        with suppress(asyncio.CancelledError):
            await accepting
    await sessions.hang_up()


def main() -> None:
    socket_path, env_file, home, gang_folder = sys.argv[1:]
    tempfile.tempdir = os.path.dirname(socket_path)  # For a forwarded SSH agent's socket.
    try:
        os.chdir(home)  # Where SFTP begins.
        asyncio.run(_serve(socket_path, env_file, gang_folder))
    except OSError as error:
        sys.exit(f"[gardu] No session can start in the job: {error}")
    os._exit(0)  # Whatever has outlived its session is the supervisor's to end.
