from typing import Annotated

from fastapi import Query, Request

from gardu.models import Code, CodeChoice, Limits
from gardu.spec.fields import Name
from gardu_server.http.bodies import limited
from gardu_server.http.downloads import BYTES_IN
from gardu_server.http.routing import CurrentPlatform
from gardu_server.identity.auth import CurrentCaller, customer_router
from gardu_server.storage import code

router = customer_router("jobs")
_MAX_LISTING_BYTES = 32 * 2**20  # A folder's list of paths is larger than other bodies may be.
_LISTING = {"application/json": {"schema": code.Listing.model_json_schema()}}
_LISTING_IN = {"requestBody": {"required": True, "content": _LISTING}}


@router.get("/limits")
def get_limits(platform: CurrentPlatform) -> Limits:
    return Limits.model_validate(platform.settings)


@router.post("/code", status_code=201, openapi_extra=BYTES_IN)
async def upload_code(
    request: Request,
    platform: CurrentPlatform,
    caller: CurrentCaller,
    add_to: Annotated[Name | None, Query(description="Code whose files it joins.")] = None,
    overwrite: Annotated[
        bool, Query(description="With `add_to`. Else such a file is a 409.")
    ] = False,
) -> Code:
    """Upload a `.tar.gz`, `.tar` or `.zip` for a job's `code`. The same bytes give the same id."""
    body = limited(request, platform.settings.max_upload_bytes)
    return await code.upload(platform, caller, body, add_to, overwrite)


@router.post("/code/choices", openapi_extra=_LISTING_IN)
async def choose_code(request: Request, caller: CurrentCaller) -> CodeChoice:
    """Which of a folder's files `gardu run` would upload. Nothing is stored."""
    return await code.choose(caller, limited(request, _MAX_LISTING_BYTES))
