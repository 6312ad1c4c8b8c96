from fastapi import Request
from fastapi.responses import StreamingResponse

from gardu.models import Code, Limits, Output, Page
from gardu_server.api.bodies import limited
from gardu_server.api.downloads import BYTES_IN, BYTES_OUT, download
from gardu_server.api.routing import Paged, Server, Who, customer_router, page
from gardu_server.jobs import service as jobs
from gardu_server.storage import code, outputs

router = customer_router("jobs")


@router.get("/limits")
def get_limits(server: Server) -> Limits:
    return Limits.model_validate(server.settings)


@router.post("/code", status_code=201, openapi_extra=BYTES_IN)
async def upload_code(request: Request, server: Server, caller: Who) -> Code:
    """Upload a `.tar.gz` for a job's `code`. The same bytes always give the same id."""
    return await code.upload(server, caller, limited(request, server.settings.max_upload_bytes))


@router.get("/jobs/{job_id}/outputs")
def list_outputs(job_id: str, server: Server, caller: Who, window: Paged) -> Page[Output]:
    with server.read() as tx:
        job = jobs.find(tx, caller, job_id)
        return page(outputs.list_outputs(tx, job.org_id, job.id, window), Output)


@router.get("/jobs/{job_id}/outputs/{output_id}", **BYTES_OUT)
def download_output(job_id: str, output_id: str, server: Server, caller: Who) -> StreamingResponse:
    with server.read() as tx:
        job = jobs.find(tx, caller, job_id)
        blob, name = outputs.blob_of(tx, job.org_id, job.id, output_id)
    return download(server, blob, name)
