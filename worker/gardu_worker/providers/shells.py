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

from gardu_worker.providers.base import ProviderError, output_tail

_CONNECT_SECONDS = 15
_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "SSL_CERT_", "SLURM_")


class ProgramFailed(ProviderError):
    def __init__(self, what: str, exit_code: int | None, output: str) -> None:
        super().__init__(f"{what} exited with {exit_code}: {output_tail(output)}")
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
            raise ProviderError(f"{argv[0]} cannot be run: {error.strerror}") from None
        try:
            process.wait(timeout_seconds)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise ProviderError(f"{argv[0]} took more than {timeout_seconds} s") from None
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
        raise ProviderError(f"the pool's private_key cannot be read: {error}") from None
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
        raise ProviderError(f"{where} does not have the host_key that the pool lists") from None
    except (OSError, asyncssh.Error, asyncssh.KeyImportError) as error:
        raise ProviderError(f"{where}: {str(error) or 'no answer in time'}") from None
    if done.exit_status != 0:
        raise ProgramFailed(
            f"the script on {where}", done.exit_status, str(done.stderr or done.stdout)
        )
    return str(done.stdout)
