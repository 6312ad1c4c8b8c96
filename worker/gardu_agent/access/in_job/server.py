"""An SSH server on a socket that only the job and its agent can reach.

It asks for no key: the API has checked who is calling, and the agent brings only those callers.
"""

import asyncio
import os
import signal
import socket
import sys
import tempfile
from contextlib import suppress

import asyncssh

from gardu_agent.access.in_job.sessions import Sessions

# AES-GCM is done in one call, and so is many times faster here than OpenSSH's first choice.
_CIPHERS = ["aes128-gcm@openssh.com", "aes256-gcm@openssh.com", "aes128-ctr", "aes256-ctr"]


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


async def _serve(socket_path: str, env_file: str) -> None:
    loop, sessions, stopping = asyncio.get_running_loop(), Sessions(env_file), asyncio.Event()
    # A shell has it ignore the last two, and sessions would inherit that.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        loop.add_signal_handler(number, stopping.set)
    options = asyncssh.SSHServerConnectionOptions(
        config=None,
        server_factory=_Policy,
        server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
        gss_host=None,
        encryption_algs=_CIPHERS,
        process_factory=sessions.run,
        sftp_factory=_Sftp,
        encoding=None,
        line_editor=False,
    )
    greetings: set[asyncio.Task[None]] = set()

    async def greet(client: socket.socket) -> None:
        with suppress(OSError, asyncssh.Error):
            await asyncssh.run_server(client, config=None, options=options)

    async def accept(listener: socket.socket) -> None:
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError:  # Such as too many open files.
                await asyncio.sleep(1)
                continue
            task = asyncio.create_task(greet(client))
            greetings.add(task)
            task.add_done_callback(greetings.discard)

    with _listen(socket_path) as listener:
        accepting = asyncio.create_task(accept(listener))
        await stopping.wait()
        accepting.cancel()
    await sessions.hang_up()


def main() -> None:
    socket_path, env_file, home = sys.argv[1:]
    tempfile.tempdir = os.path.dirname(socket_path)  # For a forwarded SSH agent's socket.
    try:
        os.chdir(home)  # Where SFTP begins.
        asyncio.run(_serve(socket_path, env_file))
    except OSError as error:
        sys.exit(f"[gardu] No session can start in the job: {error}")
    os._exit(0)  # Whatever has outlived its session is the supervisor's to end.
