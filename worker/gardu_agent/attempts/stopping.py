"""Carries out the server's order to stop, which may first wait for a stack dump or for torchrun."""

import asyncio
from collections.abc import Callable

from gardu_agent.attempts.failures import stacks
from gardu_agent.attempts.failures.teardown import Teardown
from gardu_agent.context import AttemptContext

_PEER_DUMP_SECONDS = 1


class Stopper:
    def __init__(
        self, context: AttemptContext, teardown: Teardown, stop: Callable[[float], None]
    ) -> None:
        self._context, self._teardown, self._stop = context, teardown, stop
        self._delayed: asyncio.Task[None] | asyncio.TimerHandle | None = None

    def follow_assignment(self) -> None:
        """The server repeats its order, so this is called again and again."""
        job, is_stopping = self._context.assignment, self._context.stopping.is_set()
        if job.wants_stacks and not is_stopping:
            self._delayed = self._delayed or asyncio.create_task(self._log_stacks_then_stop())
        elif job.stop_grace_seconds and not is_stopping:
            self._teardown.kill_overdue(at_once=True)
            self._delayed = self._delayed or self._stop_after_torchrun(job.stop_grace_seconds)
        elif job.stop_grace_seconds is not None:
            self._stop(job.stop_grace_seconds)

    async def _log_stacks_then_stop(self) -> None:
        supervisor, user = self._context.supervisor, self._context.node.runtime.job_user
        try:
            await supervisor.note(await stacks.describe(supervisor.processes(), user))
            # The other nodes are reading theirs, and a rank that loses its peer would move on.
            await asyncio.sleep(_PEER_DUMP_SECONDS)
        finally:
            self._stop(self._context.assignment.stop_grace_seconds or 0)

    def _stop_after_torchrun(self, grace_seconds: int) -> asyncio.TimerHandle | None:
        """Let it say which rank failed. The wait comes out of the grace period."""
        wait_seconds = min(self._teardown.seconds_to_report(), grace_seconds)
        if wait_seconds:
            loop = asyncio.get_running_loop()
            return loop.call_later(wait_seconds, self._stop, grace_seconds - wait_seconds)
        self._stop(grace_seconds)
        return None
