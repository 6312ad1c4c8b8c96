"""Installs and starts the agent on machines that the operator lists."""

import asyncio
from contextlib import suppress
from typing import Any

from gardu.messages import Message
from gardu_server.core.settings import Settings
from gardu_server.fleet.pools import ProviderConfig
from gardu_server.fleet.provisioning import Machine, ProviderRequest
from gardu_worker.providers import bootstrap
from gardu_worker.providers.base import ProviderError, StartFailed, output_tail
from gardu_worker.providers.shells import run_over_ssh

_TIMEOUT_SECONDS = 200  # An agent that is told to stop gives its jobs their grace period.
_CONNECTIONS = 64


class SshProvider:
    def __init__(self, config: ProviderConfig, settings: Settings) -> None:
        self._spec, self._credentials = config.spec, config.credentials

    def create(self, request: ProviderRequest) -> None:
        self._run(request.machine, bootstrap.start(self._spec, request))

    def check(self, request: ProviderRequest) -> bool:
        output = self._run(request.machine, bootstrap.last_lines_if_ended(self._spec))
        if "ended:" in output:
            last_lines = output_tail(output.partition("ended:")[2])
            raise StartFailed(Message("fleet.agent_ended", output=last_lines))
        return False

    def destroy(self, machine: Machine) -> None:
        self._run(machine, bootstrap.end(self._spec, machine.id))

    def machines(self) -> list[Machine]:
        """A host that does not answer is passed over until the next sweep."""
        return asyncio.run(self._list_machines())

    async def _list_machines(self) -> list[Machine]:
        found: list[Machine] = []
        script, connections = bootstrap.read_id(self._spec), asyncio.Semaphore(_CONNECTIONS)

        async def ask(host: dict[str, Any]) -> None:
            with suppress(ProviderError):
                async with connections:
                    output = await run_over_ssh(host, self._credentials, script, 30)
                found.extend(Machine(machine_id, host) for machine_id in output.split()[-1:])

        await asyncio.gather(*map(ask, self._spec["ssh"]["hosts"]))
        return found

    def _run(self, machine: Machine, script: str) -> str:
        return asyncio.run(
            run_over_ssh(machine.details, self._credentials, script, _TIMEOUT_SECONDS)
        )
