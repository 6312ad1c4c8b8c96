from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated

from fastapi import Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from sqlalchemy.exc import OperationalError

from gardu_server.core import bus
from gardu_server.http.routing import CurrentPlatform
from gardu_server.identity.auth import CurrentCaller, customer_router
from gardu_server.jobs.logs import reading

router = customer_router("jobs")
_FOLLOW_RECHECK_SECONDS = 2


class _LogResponse(StreamingResponse):
    media_type = "text/plain"


@router.get("/jobs/{job_id}/logs", response_class=_LogResponse)
async def get_job_logs(
    job_id: str,
    request: Request,
    platform: CurrentPlatform,
    caller: CurrentCaller,
    follow: Annotated[bool, Query(description="Stream until the job has ended.")] = False,
    offset: Annotated[int, Query(ge=0, le=10**15, description="Bytes to skip.")] = 0,
) -> _LogResponse:
    """UTF-8 text of all nodes and attempts. To resume, pass the bytes received as `offset`."""
    read = partial(reading.read_next, platform, caller, job_id)

    async def stream(data: bytes) -> AsyncIterator[bytes]:
        position = offset
        with platform.bus.waiter(bus.job_topic(job_id)) as wait:
            while True:
                if data:
                    position += len(data)
                    yield data
                try:
                    data, has_ended = await run_in_threadpool(read, position)
                except OperationalError:
                    if not follow:
                        raise  # Breaks the response off, so that it cannot pass for the whole log.
                    data, has_ended = b"", False
                if not data:
                    if has_ended or not follow or await request.is_disconnected():
                        return
                    await wait(_FOLLOW_RECHECK_SECONDS)

    headers = {"X-Content-Type-Options": "nosniff", "X-Accel-Buffering": "no"}
    first, _ = await run_in_threadpool(read, offset)
    return _LogResponse(stream(first), headers=headers)
