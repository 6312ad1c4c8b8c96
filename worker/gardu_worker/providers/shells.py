"""Runs a program here, or a script on another machine. Secrets go in on standard input."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from tempfile import TemporaryFile
from typing import Any

import asyncssh

from gardu.messages import Message, message_of
from gardu_worker.providers.base import ProviderError, output_tail

_CONNECT_SECONDS = 15
_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "SSL_CERT_", "SLURM_")


class ProgramFailed(ProviderError):
    def __init__(self, what: Message | str, exit_code: int | None, output: str) -> None:
        tail = output_tail(output)
        super().__init__(Message("fleet.program_failed", what=what, status=exit_code, output=tail))
        self.exit_code = exit_code


def run_locally(
    argv: Sequence[str], text: str, env: Mapping[str, str], timeout_seconds: int
) -> str:
    """None of the worker's own settings reach the program: some are passwords."""
    inherited = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}
    # Files, since a program may leave a daemon behind that would hold a pipe open.
    with TemporaryFile() as stdin, TemporaryFile() as stdout, TemporaryFile() as stderr:
        os.pwrite(stdin.fileno(), text.encode(), 0)
        streams: dict[str, Any] = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
        try:
            process = subprocess.Popen(argv, env=inherited | {**env}, process_group=0, **streams)
        except OSError as error:
            problem = Message("fleet.cannot_run", program=argv[0], problem=error.strerror)
            raise ProviderError(problem) from None
        try:
            process.wait(timeout_seconds)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            problem = Message("fleet.program_timeout", program=argv[0], seconds=timeout_seconds)
            raise ProviderError(problem) from None
        output, errors = (
            os.pread(file.fileno(), 2**24, 0).decode(errors="replace") for file in (stdout, stderr)
        )
    if process.returncode:
        raise ProgramFailed(argv[0], process.returncode, errors or output)
    return output


async def run_over_ssh(
    host: Mapping[str, Any], credentials: Mapping[str, str], script: str, timeout_seconds: int
) -> str:
    """Only the host's own listed key is trusted, and only the pool's key is offered."""
    where = f"{host['user']}@{host['address']}"
    try:
        key = asyncssh.import_private_key(
            credentials.get("private_key", ""), credentials.get("passphrase")
        )
    except (asyncssh.KeyImportError, asyncssh.KeyEncryptionError) as error:
        raise ProviderError(Message("fleet.bad_private_key", problem=error)) from None
    try:
        async with (
            asyncio.timeout(timeout_seconds),
            asyncssh.connect(
                host["address"],
                host["port"],
                username=host["user"],
                known_hosts=([asyncssh.import_public_key(host["host_key"])], [], []),
                client_keys=[key],
                agent_path=None,
                config=None,
                connect_timeout=_CONNECT_SECONDS,
            ) as connection,
        ):
            done = await connection.run("sh -s", input=script, errors="replace")
    except asyncssh.HostKeyNotVerifiable:
        raise ProviderError(Message("fleet.wrong_host_key", host=where)) from None
    except (OSError, asyncssh.Error, asyncssh.KeyImportError) as error:
        problem = message_of(error) if str(error) else Message("fleet.no_answer")
        raise ProviderError(Message("fleet.error_at", place=where, problem=problem)) from None
    if done.exit_status != 0:
        what = Message("fleet.script_on", host=where)
        raise ProgramFailed(what, done.exit_status, str(done.stderr or done.stdout))
    return str(done.stdout)
