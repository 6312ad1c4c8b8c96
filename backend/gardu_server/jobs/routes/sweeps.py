from gardu.models import Page, Sweep
from gardu.spec.job import JobSpec
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, customer_router
from gardu_server.identity.permissions import Permission
from gardu_server.jobs import sweeps

router = customer_router("jobs")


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
