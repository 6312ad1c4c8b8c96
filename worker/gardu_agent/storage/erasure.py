"""Deletes what an erased organisation left on this node, and on its shared mount."""

import asyncio
from pathlib import Path

import structlog

from gardu.client.transport import Transport
from gardu.errors import GarduError
from gardu.protocol.agent import MOST_OWNER_IDS, OwnerIds
from gardu_agent.storage import file_tree

log = structlog.get_logger()


class Eraser:
    def __init__(self, server: Transport, parents: list[Path]) -> None:
        """In `parents`, each folder is named after an organisation or a job."""
        self._server, self._parents = server, parents
        self._done_erasures = 0
        self._task: asyncio.Task[None] | None = None

    def follow(self, erasures: int) -> None:
        """Look again after each erasure, and once after a start, for those that were missed."""
        if erasures != self._done_erasures and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._erase(erasures))

    async def _erase(self, erasures: int) -> None:
        try:
            await asyncio.to_thread(self._remove_erased)
        except GarduError as error:
            log.warning("could not ask whose files to erase", error=str(error))
        else:
            self._done_erasures = erasures

    def _remove_erased(self) -> None:
        for parent in self._parents:
            names = [n for n in file_tree.names_in(parent) if n.startswith(("org_", "job_"))]
            for start in range(0, len(names), MOST_OWNER_IDS):
                body = {"ids": names[start : start + MOST_OWNER_IDS]}
                for name in self._server.call(OwnerIds, "POST", "/v1/agent/erased", json=body).ids:
                    file_tree.remove(parent / name)
