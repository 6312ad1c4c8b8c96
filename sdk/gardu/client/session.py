"""Runs a command in a job over SSH, with this process's standard streams."""

import asyncio
import os
import shutil
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import asyncssh

from gardu.client import stdio
from gardu.client.job_link import JobLink
from gardu.errors import ServerUnreachable
from gardu.protocol.access import SSH
from gardu.protocol.splicing import PIECE_BYTES, SocketChannel, splice

_Process = asyncssh.SSHClientProcess[bytes]
_LOST = "the session was cut off: the job or its node has stopped, or the server has restarted"


async def run(link: JobLink, shell_line: str, *, has_terminal: bool) -> int:
    """Return its exit status."""
    os.environ.setdefault("LOGNAME", "gardu")  # asyncssh fails for a user who has no name.
    stream, _ = await link.open(SSH)
    ours, theirs = socket.socketpair()
    splicing = asyncio.create_task(splice(SocketChannel(theirs), stream))
    try:
        with suppress(asyncssh.Error, ConnectionResetError):
            # The API has shown who it is, and has checked who we are.
            async with asyncssh.connect(
                "job",
                sock=ours,
                username="gardu",
                config=None,
                known_hosts=None,
                client_keys=None,
                agent_path=None,
                gss_host=None,
                x509_trusted_certs=None,
            ) as connection:
                status = await _attend(connection, shell_line, has_terminal)
                if status is not None:
                    return status
    finally:
        splicing.cancel()
    await link.connect()  # If the key was revoked or the job has ended, this says so.
    raise ServerUnreachable(_LOST)


async def _attend(
    connection: asyncssh.SSHClientConnection, shell_line: str, has_terminal: bool
) -> int | None:
    process: _Process = await connection.create_process(
        shell_line.encode(errors="surrogateescape").decode(errors="replace"),
        encoding=None,
        term_type=(os.environ.get("TERM") or "xterm") if has_terminal else None,
        term_size=tuple(shutil.get_terminal_size()),
    )
    with ExitStack() as exits:
        if has_terminal and os.isatty(stdio.STDIN):
            exits.enter_context(_raw_terminal(process))
        exits.callback(asyncio.create_task(_send_input(process, has_terminal)).cancel)
        await asyncio.gather(
            _show(process.stdout, stdio.STDOUT), _show(process.stderr, stdio.STDERR)
        )
        await process.wait_closed()
    return process.exit_status


async def _send_input(process: _Process, has_terminal: bool) -> None:
    with suppress(OSError, asyncssh.Error):
        while data := await stdio.read():
            process.stdin.write(data)
            await process.stdin.drain()
        if has_terminal:  # A terminal has no end of input but Ctrl-D.
            process.stdin.write(b"\x04")
        process.stdin.write_eof()


async def _show(output: asyncssh.SSHReader[bytes], descriptor: int) -> None:
    while data := await output.read(PIECE_BYTES):
        await stdio.write(descriptor, data)


@contextmanager
def _raw_terminal(process: _Process) -> Iterator[None]:
    """Every key, Ctrl-C too, goes to the job, which is also told of the window's size."""
    import termios  # Windows has none, and needs it only for this.
    import tty

    loop, before = asyncio.get_running_loop(), termios.tcgetattr(stdio.STDIN)

    def resize() -> None:
        with suppress(OSError):
            process.change_terminal_size(*os.get_terminal_size(stdio.STDIN))

    tty.setraw(stdio.STDIN, termios.TCSADRAIN)
    loop.add_signal_handler(signal.SIGWINCH, resize)
    resize()
    try:
        yield
    finally:
        loop.remove_signal_handler(signal.SIGWINCH)
        termios.tcsetattr(stdio.STDIN, termios.TCSADRAIN, before)
