"""The routes of storage and telemetry that have to know about jobs or the fleet."""

from fastapi.responses import StreamingResponse

from gardu.models import Output, Page, Sample, Volume
from gardu.spec.fields import Input, Slug, VolumeName
from gardu_server.fleet.telemetry import service as telemetry
from gardu_server.http.downloads import BYTES_OUT
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, customer_router
from gardu_server.identity.permissions import Permission
from gardu_server.jobs import service as jobs
from gardu_server.jobs import volumes
from gardu_server.storage import outputs

router = customer_router("jobs")
volumes_router = customer_router("volumes")


class VolumeIn(Input):
    name: VolumeName
    region: Slug | None = None


@router.get("/jobs/{job_id}/outputs")
def list_outputs(
    job_id: str, platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[Output]:
    with platform.read() as tx:
        job = jobs.find(tx, caller, job_id)
        return page(outputs.list_outputs(tx, job.org_id, job.id, paging), Output)


@router.get("/jobs/{job_id}/outputs/{output_id}", **BYTES_OUT)
def download_output(
    job_id: str, output_id: str, platform: CurrentPlatform, caller: CurrentCaller
) -> StreamingResponse:
    with platform.read() as tx:
        job = jobs.find(tx, caller, job_id)
        blob, name = outputs.blob_of(tx, job.org_id, job.id, output_id)
    return blob.download(platform.settings, name)


@router.get("/jobs/{job_id}/telemetry")
def list_job_telemetry(
    job_id: str, platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[Sample]:
    """The figures of each of the job's GPUs, newest first."""
    with platform.read() as tx:
        job = jobs.find(tx, caller, job_id)
        return page(telemetry.list_samples(tx, paging, job_id=job.id), Sample)


@volumes_router.post("/volumes", status_code=201)
def create_volume(body: VolumeIn, caller: CurrentCaller, idempotency: IdempotencyKey) -> Volume:
    """`region` may be left out where the fleet has one."""
    return idempotency.run(
        Volume,
        body,
        lambda tx: volumes.create(tx, caller, body.name, body.region),
        Permission.RUN_JOBS,
    )


@volumes_router.delete("/volumes/{volume}")
def delete_volume(volume: str, platform: CurrentPlatform, caller: CurrentCaller) -> Volume:
    """With its files and snapshots. Refused while an unfinished job names it."""
    with platform.write() as tx:
        return volumes.delete(tx, caller, volume)
