from fastapi.responses import StreamingResponse

from gardu.models import Output, Page
from gardu_server.http.downloads import BYTES_OUT
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.auth import CurrentCaller, customer_router
from gardu_server.jobs import service as jobs
from gardu_server.storage import outputs

router = customer_router("jobs")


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
