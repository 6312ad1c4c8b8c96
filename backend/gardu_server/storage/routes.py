from fastapi import Request
from fastapi.responses import FileResponse

from gardu.models import Code, Limits, Output, Page
from gardu_server.api.bodies import limited
from gardu_server.api.routing import Paged, Server, Who, customer_router, page
from gardu_server.jobs import service as jobs
from gardu_server.storage import code, outputs

router = customer_router("jobs")
_BINARY = {"schema": {"type": "string", "format": "binary"}}


@router.get("/limits")
def get_limits(server: Server) -> Limits:
    return Limits.model_validate(server.settings)


@router.post(
    "/code",
    status_code=201,
    openapi_extra={"requestBody": {"required": True, "content": {"application/gzip": _BINARY}}},
)
async def upload_code(request: Request, server: Server, caller: Who) -> Code:
    """Upload a `.tar.gz` for a job's `code`. The same bytes always give the same id."""
    return await code.upload(server, caller, limited(request, server.settings.max_upload_bytes))


@router.get("/jobs/{job_id}/outputs")
def list_outputs(job_id: str, server: Server, caller: Who, window: Paged) -> Page[Output]:
    with server.read() as tx:
        job = jobs.find(tx, caller, job_id)
        return page(outputs.list_outputs(tx, job.org_id, job.id, window), Output)


@router.get(
    "/jobs/{job_id}/outputs/{output_id}",
    response_class=FileResponse,
    responses={200: {"content": {"application/octet-stream": _BINARY}}},
)
def download_output(job_id: str, output_id: str, server: Server, caller: Who) -> FileResponse:
    with server.read() as tx:
        job = jobs.find(tx, caller, job_id)
        file, name = outputs.file_of(tx, job.org_id, job.id, output_id)
    headers = {"X-Content-Type-Options": "nosniff"}
    return FileResponse(file, headers=headers, media_type="application/octet-stream", filename=name)
