from typing import Annotated

from fastapi import Path, Query

from gardu.models import Endpoint, EndpointFigures, NewApiKey, Page, SharedModel, TokenUsage
from gardu.spec.endpoint import EndpointSpec
from gardu.spec.fields import Name, Slug
from gardu_server.billing.metering.usage import TimeBound
from gardu_server.core.platform import Tx
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity import keys
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, admin_router, customer_router
from gardu_server.identity.permissions import Permission
from gardu_server.serving import metrics, service, shared_models, tokens

router = customer_router("serving")
admin = admin_router()
keys_router = customer_router("accounts")


@router.post("/endpoints", status_code=201)
def create_endpoint(
    spec: EndpointSpec, caller: CurrentCaller, idempotency: IdempotencyKey
) -> Endpoint:
    """Its `name` is then a `model` of OpenAI's API, under `/openai/v1`.

    If it runs a `command`, any request to `/services/{name}/…` is passed on to that.
    """
    return idempotency.run(
        Endpoint, spec, lambda tx: service.create(tx, caller, spec), Permission.RUN_JOBS
    )


@router.get("/endpoints")
def list_endpoints(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[Endpoint]:
    with platform.read() as tx:
        return page(service.list_endpoints(tx, caller, paging), Endpoint)


@router.get("/endpoints/{name}")
def get_endpoint(name: str, platform: CurrentPlatform, caller: CurrentCaller) -> Endpoint:
    with platform.read() as tx:
        return service.get(tx, caller, name)


@router.put("/endpoints/{name}")
def update_endpoint(
    name: str, spec: EndpointSpec, platform: CurrentPlatform, caller: CurrentCaller
) -> Endpoint:
    """Replace the whole spec, without dropping a request. It also restarts a stopped endpoint."""
    with platform.write() as tx:
        return service.update(tx, caller, name, spec)


@router.delete("/endpoints/{name}")
def delete_endpoint(name: str, platform: CurrentPlatform, caller: CurrentCaller) -> Endpoint:
    """Requests in flight get the grace period."""
    with platform.write() as tx:
        return service.delete(tx, caller, name)


@router.get("/endpoints/{name}/figures")
def get_endpoint_figures(
    name: str,
    platform: CurrentPlatform,
    caller: CurrentCaller,
    start: Annotated[TimeBound, Query(alias="from", description="By default, a day ago.")] = None,
    end: Annotated[TimeBound, Query(alias="to", description="Not included.")] = None,
) -> EndpointFigures:
    """A request counts in the minute in which it ended."""
    with platform.read() as tx:
        return metrics.report(tx, caller, name, start, end)


@router.get("/shared-models")
def list_shared_models(platform: CurrentPlatform, paging: Paging) -> Page[SharedModel]:
    with platform.read() as tx:
        return page(shared_models.list_models(tx, paging), SharedModel)


@router.get("/token-usage")
def list_token_usage(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[TokenUsage]:
    """Of shared models, newest first."""
    with platform.read() as tx:
        return page(tokens.list_usage(tx, caller, paging), TokenUsage)


@admin.put("/shared-models/{name}")
def publish_model(
    name: Annotated[Slug, Path()],
    body: shared_models.SharedModelIn,
    platform: CurrentPlatform,
    caller: CurrentCaller,
) -> SharedModel:
    """Sell an endpoint's tokens to every customer. Its organisation pays for the GPUs."""
    with platform.write() as tx:
        return SharedModel.model_validate(shared_models.publish(tx, caller, name, body))


@admin.delete("/shared-models/{name}")
def withdraw_model(
    name: Annotated[Slug, Path()], platform: CurrentPlatform, caller: CurrentCaller
) -> SharedModel:
    with platform.write() as tx:
        return SharedModel.model_validate(shared_models.withdraw(tx, caller, name))


class KeyIn(keys.Limits):
    name: Name
    member_id: Name | None = None


# Here since a key may be limited to an endpoint, which must exist.
@keys_router.post("/keys", status_code=201)
def create_key(body: KeyIn, caller: CurrentCaller, idempotency: IdempotencyKey) -> NewApiKey:
    def create(tx: Tx) -> NewApiKey:
        if body.endpoint:
            service.require_callable(tx, caller.require(Permission.SEE_ACCOUNT), body.endpoint)
        return keys.create(tx, caller, body.name, body.member_id, body)

    return idempotency.run(NewApiKey, body, create, Permission.SEE_ACCOUNT)
