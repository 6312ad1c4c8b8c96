"""Asks the nodes of a running job for their stacks or their usage."""

import asyncio
from contextlib import closing
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from gardu.client.customer import Client
from gardu.client.job_link import JobLink
from gardu.errors import ApiError, ServerUnreachable
from gardu.models import Job

_MOST_ANSWER_BYTES = 64 * 2**20
_NODES_AT_ONCE = 128  # The server limits an organisation's connections.
_CONFLICT = 409  # Such as a node whose command has ended.
_Answer = TypeVar("_Answer", bound=BaseModel)


async def ask_every_node(
    client: Client, job: Job, target: str, answer: type[_Answer], timeout_seconds: float
) -> dict[int, _Answer | str]:
    turns = asyncio.Semaphore(_NODES_AT_ONCE)

    async def ask_one(node: int) -> _Answer | str:
        async with turns, client.link_to(job.id, node) as link:
            return await ask(link, target, answer, timeout_seconds)

    return dict(enumerate(await asyncio.gather(*map(ask_one, range(job.nodes)))))


async def ask(
    link: JobLink, target: str, answer: type[_Answer], timeout_seconds: float
) -> _Answer | str:
    """The node's answer, or why there is none. What concerns the whole job is an `ApiError`."""
    try:
        async with asyncio.timeout(timeout_seconds):
            return answer.model_validate_json(await _read(link, target))
    except TimeoutError:
        return f"it did not answer within {timeout_seconds:g} s"
    except ValidationError:
        return "its answer cannot be read; upgrade the client or the node's agent"
    except (ConnectionError, ServerUnreachable) as error:
        return str(error)
    except ApiError as error:
        if error.status != _CONFLICT or error.code == "job_ended":
            raise
        return error.detail


async def _read(link: JobLink, target: str) -> bytearray:
    stream, _ = await link.open(target)
    with closing(stream):
        data = bytearray()
        while piece := await stream.read():
            data += piece
            if len(data) > _MOST_ANSWER_BYTES:
                raise ConnectionError("its answer is too large")
        return data
