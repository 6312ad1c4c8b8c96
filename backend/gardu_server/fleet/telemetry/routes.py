from gardu.models import Page, Sample
from gardu.spec.fields import Slug
from gardu_server.fleet import node_admin
from gardu_server.fleet.telemetry import service
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.auth import CurrentCaller, admin_router, customer_router
from gardu_server.jobs import service as jobs

router = customer_router("jobs")
admin = admin_router()


@router.get("/jobs/{job_id}/telemetry")
def list_job_telemetry(
    job_id: str, platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[Sample]:
    """The figures of each of the job's GPUs, newest first."""
    with platform.read() as tx:
        job = jobs.find(tx, caller, job_id)
        return page(service.list_samples(tx, paging, job_id=job.id), Sample)


@admin.get("/nodes/{name}/telemetry")
def list_node_telemetry(
    name: Slug, platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[Sample]:
    """The figures of each of the node's GPUs, newest first."""
    with platform.read() as tx:
        node = node_admin.get(tx, caller, name)
        return page(service.list_samples(tx, paging, node=node.name), Sample)
