"""One person's connection to one node of a job. Each of its streams is passed on to the agent."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial

from sqlalchemy.exc import OperationalError

from gardu.messages import Message
from gardu.protocol.access import is_for_people
from gardu.protocol.splicing import carry
from gardu.protocol.streams import Link, Refused, Stream
from gardu_server.access import service
from gardu_server.access.links import Links
from gardu_server.core import bus
from gardu_server.core.errors import Conflict, Refusal, TooMany, Unavailable
from gardu_server.core.platform import Platform
from gardu_server.jobs import attempts

# Through one API process. With the streams' windows, these bound its memory.
MOST_STREAMS = 128  # Into one node of a job.
_MOST_ORG_STREAMS, _MOST_ORG_VISITS = 512, 256
_MOST_ORG_REQUESTS = 1024  # To its services, whatever their `max_in_flight`.
_MOST_TARGETS = 64  # Each is an entry in the audit log.
_RECHECK_SECONDS = 5
_LINK_SECONDS, _READMIT_SECONDS = 30, 0.5
_open = Counter[Hashable]()


@contextmanager
def _counted(key: Hashable, most: int, refusal: Exception) -> Iterator[None]:
    if _open[key] >= most:
        raise refusal
    _open[key] += 1
    try:
        yield
    finally:
        _open[key] -= 1
        if not _open[key]:
            del _open[key]


@contextmanager
def counted_stream(
    admitted: service.Admission, most_of_node: int, refusal: Callable[[Message], Exception]
) -> Iterator[None]:
    of_node = refusal(Message("access.node_is_full", limit=most_of_node))
    of_org = refusal(Message("access.org_is_full", limit=_MOST_ORG_STREAMS))
    with (
        _counted(admitted.node, most_of_node, of_node),
        _counted(("streams", admitted.org_id), _MOST_ORG_STREAMS, of_org),
    ):
        yield


def counted_request(org_id: str) -> AbstractContextManager[None]:
    refusal = TooMany(Message("access.services_are_full", limit=_MOST_ORG_REQUESTS))
    return _counted(("requests", org_id), _MOST_ORG_REQUESTS, refusal)


async def await_agent(
    platform: Platform, links: Links, admit: Callable[[], Awaitable[service.Admission]]
) -> tuple[service.Admission, Link]:
    """It asks `admit` again meanwhile, since the attempt may be just ending."""
    deadline, asked = time.monotonic() + _LINK_SECONDS, None
    while True:
        admitted = await admit()
        if link := links.get(admitted.node):
            return admitted, link
        if asked != admitted.node:
            await platform.write_async(attempts.ask_for_links, *admitted.node)
            asked = admitted.node
        if time.monotonic() >= deadline:
            raise Unavailable(Message("access.node_silent", limit=_LINK_SECONDS))
        with suppress(TimeoutError):
            return admitted, await asyncio.wait_for(links.wait_for(admitted.node), _READMIT_SECONDS)


async def keep_checking(platform: Platform, check: Callable[[], Awaitable[object]]) -> None:
    """Until it raises: whenever a key or a role changes, and now and then for one that expires."""
    with platform.bus.waiter(bus.GATEWAYS) as wait:
        while True:
            with suppress(OperationalError):
                await check()
            await wait(_RECHECK_SECONDS)


class Visit:
    def __init__(self, platform: Platform, secret: str, admitted: service.Admission, agent: Link):
        self._platform, self._secret = platform, secret
        self._admitted, self._agent = admitted, agent
        self._recorded: set[str] = set()
        self._recording = asyncio.Lock()

    def counted(self) -> AbstractContextManager[None]:
        refusal = Conflict(Message("access.too_many", limit=_MOST_ORG_VISITS))
        return _counted(("visits", self._admitted.org_id), _MOST_ORG_VISITS, refusal)

    async def carry(self, stream: Stream) -> None:
        if not is_for_people(stream.target):
            raise Refused("a job has no such way in; upgrade the server or the client")
        with (
            counted_stream(self._admitted, MOST_STREAMS, lambda why: Refused(str(why))),
            closing(self._agent.open(stream.target)) as inward,
        ):
            detail = await inward.accepted()
            await self._record(stream.target)
            await carry(stream, inward, detail)

    async def until_revoked(self) -> None:
        """A key that is revoked, or a member whose role is lowered, loses what is open too."""
        job_id = self._admitted.job_id
        check = partial(self._platform.read_async, service.recheck, self._secret, job_id)
        with suppress(Refusal):
            await keep_checking(self._platform, check)

    async def _record(self, target: str) -> None:
        """Before any byte passes. A browser's many connections to one port are one entry."""
        async with self._recording:
            if target in self._recorded:
                return
            if len(self._recorded) >= _MOST_TARGETS:
                raise Refused(f"one connection may lead to {_MOST_TARGETS} ports at most")
            try:
                await self._platform.write_async(service.record_entry, self._admitted, target)
            except OperationalError:
                raise Refused("the audit log cannot be written just now; try again") from None
            self._recorded.add(target)
