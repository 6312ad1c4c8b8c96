from gardu.models import CurvePoint, Estimate, Job, JobEvent, JobState, Page, Recipe, Sample
from gardu.spec.fields import Name
from gardu.spec.job import JobSpec
from gardu.spec.recipes import catalogue
from gardu_server.fleet.telemetry import service as telemetry
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, admin_router, customer_router
from gardu_server.identity.permissions import Permission
from gardu_server.jobs import service
from gardu_server.jobs.reporting import curves

router = customer_router("jobs")
admin = admin_router()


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
def submit_job(spec: JobSpec, caller: CurrentCaller, idempotency: IdempotencyKey) -> Job:
    """A job that only has to wait is queued. One that could never run is refused."""
    return idempotency.run(
        Job, spec, lambda tx: service.submit(tx, caller, spec), Permission.RUN_JOBS
    )


@router.get("/jobs")
def list_jobs(
    platform: CurrentPlatform,
    caller: CurrentCaller,
    paging: Paging,
    state: JobState | None = None,
    sweep_id: Name | None = None,
) -> Page[Job]:
    """Newest first."""
    with platform.read() as tx:
        return page(service.list_jobs(tx, caller, state, paging, sweep_id), Job)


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
        return Page(items=curves.of_job(tx, service.find(tx, caller, job_id).id))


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
