"""Installs and starts the agent on machines that the operator lists."""

import asyncio
from contextlib import suppress
from typing import Any

from gardu_server.core.settings import Settings
from gardu_server.fleet.pools import Setup
from gardu_server.fleet.provisioning import Machine, Order
from gardu_worker.providers import bootstrap
from gardu_worker.providers.base import ProviderError, WontStart, last_words
from gardu_worker.providers.shells import run_there

_TIMEOUT_SECONDS = 200  # An agent that is told to stop gives its jobs their grace period.
_CONNECTIONS = 64


class SshProvider:
    def __init__(self, setup: Setup, settings: Settings) -> None:
        self._spec, self._credentials = setup.spec, setup.credentials

    def create(self, order: Order) -> None:
        self._run(order.machine, bootstrap.start(self._spec, order))

    def check(self, order: Order) -> bool:
        said = self._run(order.machine, bootstrap.last_lines_if_ended(self._spec))
        if "ended:" in said:
            raise WontStart(f"its agent ended: {last_words(said.partition('ended:')[2])}")
        return False

    def destroy(self, machine: Machine) -> None:
        self._run(machine, bootstrap.end(self._spec, machine.id))

    def machines(self) -> list[Machine]:
        """A host that does not answer is passed over until the next sweep."""
        found: list[Machine] = []
        turns = asyncio.Semaphore(_CONNECTIONS)

        async def look_at(host: dict[str, Any]) -> None:
            with suppress(ProviderError):
                async with turns:
                    said = await run_there(host, self._credentials, script, 30)
                found.extend(Machine(machine_id, host) for machine_id in said.split()[-1:])

        async def look() -> None:
            await asyncio.gather(*map(look_at, self._spec["ssh"]["hosts"]))

        script = bootstrap.read_id(self._spec)
        asyncio.run(look())
        return found

    def _run(self, machine: Machine, script: str) -> str:
        return asyncio.run(run_there(machine.details, self._credentials, script, _TIMEOUT_SECONDS))
