from typing import Annotated

from fastapi import Path, Query

from gardu.models import Endpoint, EndpointFigures, Page, SharedModel, TokenUsage
from gardu.spec.endpoint import EndpointSpec
from gardu.spec.fields import Slug
from gardu_server.billing.metering.routes import Moment
from gardu_server.http.idempotency import IdempotencyKey
from gardu_server.http.routing import Paged, Server, page
from gardu_server.identity.auth import CurrentCaller, admin_router, customer_router
from gardu_server.identity.permissions import Permission
from gardu_server.serving import metrics, service, shared_models, tokens

router = customer_router("serving")
admin = admin_router()


@router.post("/endpoints", status_code=201)
def create_endpoint(spec: EndpointSpec, caller: CurrentCaller, once: IdempotencyKey) -> Endpoint:
    """Its `name` is then a `model` of OpenAI's API, under `/openai/v1`."""
    return once.run(
        Endpoint, spec, lambda tx: service.create(tx, caller, spec), Permission.RUN_JOBS
    )


@router.get("/endpoints")
def list_endpoints(server: Server, caller: CurrentCaller, window: Paged) -> Page[Endpoint]:
    with server.read() as tx:
        return page(service.list_endpoints(tx, caller, window), Endpoint)


@router.get("/endpoints/{name}")
def get_endpoint(name: str, server: Server, caller: CurrentCaller) -> Endpoint:
    with server.read() as tx:
        return service.get(tx, caller, name)


@router.put("/endpoints/{name}")
def update_endpoint(
    name: str, spec: EndpointSpec, server: Server, caller: CurrentCaller
) -> Endpoint:
    """Replace the whole spec, without dropping a request. It also restarts a stopped endpoint."""
    with server.write() as tx:
        return service.update(tx, caller, name, spec)


@router.delete("/endpoints/{name}")
def delete_endpoint(name: str, server: Server, caller: CurrentCaller) -> Endpoint:
    """Requests in flight get the grace period."""
    with server.write() as tx:
        return service.delete(tx, caller, name)


@router.get("/endpoints/{name}/figures")
def get_endpoint_figures(
    name: str,
    server: Server,
    caller: CurrentCaller,
    start: Annotated[Moment, Query(alias="from", description="By default, a day ago.")] = None,
    end: Annotated[Moment, Query(alias="to", description="Not included.")] = None,
) -> EndpointFigures:
    """A request counts in the minute in which it ended."""
    with server.read() as tx:
        return metrics.report(tx, caller, name, start, end)


@router.get("/shared-models")
def list_shared_models(server: Server, window: Paged) -> Page[SharedModel]:
    with server.read() as tx:
        return page(shared_models.list_models(tx, window), SharedModel)


@router.get("/token-usage")
def list_token_usage(server: Server, caller: CurrentCaller, window: Paged) -> Page[TokenUsage]:
    """Of shared models, newest first."""
    with server.read() as tx:
        return page(tokens.list_usage(tx, caller, window), TokenUsage)


@admin.put("/shared-models/{name}")
def publish_model(
    name: Annotated[Slug, Path()],
    body: shared_models.OfferIn,
    server: Server,
    caller: CurrentCaller,
) -> SharedModel:
    """Sell an endpoint's tokens to every customer. Its organisation pays for the GPUs."""
    with server.write() as tx:
        return SharedModel.model_validate(shared_models.publish(tx, caller, name, body))


@admin.delete("/shared-models/{name}")
def withdraw_model(
    name: Annotated[Slug, Path()], server: Server, caller: CurrentCaller
) -> SharedModel:
    with server.write() as tx:
        return SharedModel.model_validate(shared_models.withdraw(tx, caller, name))
