from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated

from fastapi import Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from sqlalchemy.exc import OperationalError

from gardu.models import (
    CurvePoint,
    Estimate,
    Job,
    JobEvent,
    JobState,
    Metric,
    Page,
    Recipe,
    Sample,
    Software,
    Sweep,
)
from gardu.spec.fields import Name
from gardu.spec.job import JobSpec
from gardu.spec.recipes import catalogue
from gardu_server.core import bus
from gardu_server.fleet.telemetry import service as telemetry
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, admin_router, customer_router
from gardu_server.identity.permissions import Permission
from gardu_server.jobs import service, sweeps
from gardu_server.jobs.log_reader import LogReader, Piece, Selection

router = customer_router("jobs")
admin = admin_router()

_FOLLOW_RECHECK_SECONDS = 2


@router.post("/estimates")
def estimate_job(spec: JobSpec, platform: CurrentPlatform, caller: CurrentCaller) -> Estimate:
    """What a job would cost. Nothing is submitted."""
    with platform.read() as tx:
        return service.estimate(tx, caller, spec)


@router.get("/recipes")
def list_recipes() -> Page[Recipe]:
    """What a job's `recipe` can name, with the options of each."""
    return Page(items=catalogue.describe())


@router.post("/jobs", status_code=201)
async def submit_job(spec: JobSpec, caller: CurrentCaller, idempotency: IdempotencyKey) -> Job:
    """A job that only has to wait is queued. One that could never run is refused.

    A spec with a `schedule` makes a schedule, or replaces the one of its name. The answer then has
    the schedule's id, and stays `queued`. Cancelling that id deletes the schedule.
    """
    # A coroutine, or FastAPI would go to a thread once more to check the answer.
    submit = partial(service.submit, caller=caller, spec=spec)
    return await run_in_threadpool(idempotency.run, Job, spec, submit, Permission.RUN_JOBS)


@router.get("/jobs")
def list_jobs(
    platform: CurrentPlatform,
    caller: CurrentCaller,
    paging: Paging,
    state: JobState | None = None,
    sweep_id: Name | None = None,
    name: Name | None = None,
    id_prefix: Name | None = None,
    unfinished: Annotated[bool, Query(description="Only jobs that have not ended.")] = False,
) -> Page[Job]:
    """Newest first."""
    with platform.read() as tx:
        found = service.list_jobs(
            tx,
            caller,
            state,
            paging,
            sweep_id,
            name=name,
            id_prefix=id_prefix,
            unfinished=unfinished,
        )
        return page(found, Job)


@router.get("/jobs/{job_id}")
def get_job(job_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Job:
    with platform.read() as tx:
        return service.get(tx, caller, job_id)


@router.post("/jobs/{job_id}/cancel")
def cancel_job(job_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Job:
    """Safe to repeat, in every state."""
    with platform.write() as tx:
        return service.cancel(tx, caller, job_id)


@router.get("/jobs/{job_id}/events")
def list_job_events(
    job_id: str, platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[JobEvent]:
    """What happened, when and why. Oldest first."""
    with platform.read() as tx:
        return page(service.list_events(tx, caller, job_id, paging), JobEvent)


@router.get("/jobs/{job_id}/curve")
def get_job_curve(
    job_id: str, platform: CurrentPlatform, caller: CurrentCaller
) -> Page[CurvePoint]:
    """The `loss` and `tokens_per_s` of its progress lines, thinned to a few hundred steps."""
    with platform.read() as tx:
        return Page(items=service.curve(tx, caller, job_id))


@router.get("/jobs/{job_id}/metrics")
def list_job_metrics(job_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Page[Metric]:
    """The numbers of its progress lines and of its TensorBoard event files, by name."""
    with platform.read() as tx:
        return Page(items=service.metrics(tx, caller, job_id))


@router.get("/jobs/{job_id}/software")
def get_job_software(job_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Software:
    """The versions that its latest attempt ran with. It is empty until the job has started."""
    with platform.read() as tx:
        return service.software(tx, caller, job_id)


@admin.post("/jobs/{job_id}/preempt")
def preempt_job(job_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Job:
    """Stop a job gracefully and put it back in the queue. Its unsaved work is refunded."""
    with platform.write() as tx:
        return service.preempt(tx, caller, job_id)


@router.get("/jobs/{job_id}/telemetry")
def list_job_telemetry(
    job_id: str, platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[Sample]:
    """The figures of each of the job's GPUs, newest first."""
    with platform.read() as tx:
        job = service.find(tx, caller, job_id)
        return page(telemetry.list_samples(tx, paging, job_id=job.id), Sample)


@router.post("/sweeps", status_code=201)
def submit_sweep(spec: JobSpec, caller: CurrentCaller, idempotency: IdempotencyKey) -> Sweep:
    """A spec with a `sweep`. All of its jobs are queued, or none."""
    return idempotency.run(
        Sweep, spec, lambda tx: sweeps.submit(tx, caller, spec), Permission.RUN_JOBS
    )


@router.get("/sweeps")
def list_sweeps(platform: CurrentPlatform, caller: CurrentCaller, paging: Paging) -> Page[Sweep]:
    """Newest first."""
    with platform.read() as tx:
        return page(sweeps.list_sweeps(tx, caller, paging), Sweep)


@router.get("/sweeps/{sweep_id}")
def get_sweep(sweep_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Sweep:
    with platform.read() as tx:
        return sweeps.get(tx, caller, sweep_id)


@router.post("/sweeps/{sweep_id}/cancel")
def cancel_sweep(sweep_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Sweep:
    """Cancel all of its jobs at once. Safe to repeat."""
    with platform.write() as tx:
        return sweeps.cancel(tx, caller, sweep_id)


class _LogResponse(StreamingResponse):
    media_type = "text/plain"


@router.get("/jobs/{job_id}/logs", response_class=_LogResponse)
async def get_job_logs(
    job_id: str,
    request: Request,
    platform: CurrentPlatform,
    caller: CurrentCaller,
    follow: Annotated[bool, Query(description="Stream until the job has ended.")] = False,
    offset: Annotated[int, Query(ge=0, le=10**15, description="Bytes of the answer to skip.")] = 0,
    tail: Annotated[
        int | None, Query(ge=0, le=10**9, description="Begin this many lines before the end.")
    ] = None,
    node: Annotated[int | None, Query(ge=0, description="Only this node's lines.")] = None,
    start: Annotated[
        int, Query(ge=0, le=10**15, description="Without `tail`, begin at this byte of the log.")
    ] = 0,
) -> _LogResponse:
    """UTF-8 text of all nodes and attempts. To resume, pass the bytes received as `offset`.

    In place of `tail`, then pass the first answer's header `Gardu-Log-Start` as `start`.
    """
    wanted = Selection(start, tail, node, offset)
    reader = await run_in_threadpool(LogReader, platform, caller, job_id, wanted)

    async def stream(piece: Piece) -> AsyncIterator[bytes]:
        with platform.bus.waiter(bus.job_topic(job_id)) as wait:
            while True:
                if piece.data:
                    yield piece.data
                try:
                    piece = await run_in_threadpool(reader.read)
                except OperationalError:
                    if not follow:
                        raise  # Breaks the response off, so that it cannot pass for the whole log.
                    piece = Piece(b"", is_at_end=True, has_job_ended=False)
                if piece.is_at_end:
                    if piece.has_job_ended or not follow or await request.is_disconnected():
                        return
                    await wait(_FOLLOW_RECHECK_SECONDS)

    headers = {"X-Content-Type-Options": "nosniff", "X-Accel-Buffering": "no"}
    headers["Gardu-Log-Start"] = str(reader.start)
    return _LogResponse(stream(await run_in_threadpool(reader.read)), headers=headers)
