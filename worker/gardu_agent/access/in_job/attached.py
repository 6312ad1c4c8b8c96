"""Runs a command on another node, with the caller's input, output and terminal."""

import asyncio
import os
import signal
import termios
import tty
from contextlib import ExitStack, suppress

import asyncssh

from gardu_agent.access.in_job import caller, client
from gardu_agent.access.in_job.gang import Gang


async def run(gang: Gang, rank: int, command: str, *, has_terminal: bool) -> int:
    connection = await client.connect(gang, rank)
    process: asyncssh.SSHClientProcess[bytes] = await connection.create_process(
        command,
        encoding=None,
        term_type=os.environ.get("TERM", "xterm") if has_terminal else None,
        term_size=tuple(os.get_terminal_size(0)) if has_terminal else None,
    )
    with ExitStack() as exits:
        if has_terminal:
            exits.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
            tty.setraw(0)
            asyncio.get_running_loop().add_signal_handler(
                signal.SIGWINCH, lambda: process.change_terminal_size(*os.get_terminal_size(0))
            )
        exits.callback(asyncio.create_task(_send_input(process.stdin)).cancel)
        await asyncio.gather(_show(process.stdout, 1), _show(process.stderr, 2))
    return await client.exit_code(process, gang.members[rank].host)


async def _send_input(writer: asyncssh.SSHWriter[bytes]) -> None:
    with suppress(OSError, asyncssh.Error):
        while data := await caller.read_input():
            writer.write(data)
            await writer.drain()
    with suppress(OSError):
        writer.write_eof()


async def _show(reader: asyncssh.SSHReader[bytes], descriptor: int) -> None:
    with suppress(asyncssh.Error):  # The exit code then says that the connection was lost.
        while data := await reader.read(caller.PIECE_BYTES):
            await asyncio.to_thread(caller.write, descriptor, data)
