from typing import Annotated

from pydantic import AfterValidator, Field

from gardu.messages import Message
from gardu.models import Page, Secret
from gardu.protocol.agent import SHORTEST_MASKED_BYTES
from gardu.spec.fields import Input, Name, Text
from gardu.spec.job import SecretName
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.auth import CurrentCaller, customer_router
from gardu_server.identity.secrets import service

router = customer_router("secrets")


def _maskable(value: str) -> str:
    lines = f"{value}\n".encode().splitlines()
    if max(len(line.strip()) for line in lines) < SHORTEST_MASKED_BYTES:
        raise ValueError(Message("identity.secret_too_short", length=SHORTEST_MASKED_BYTES))
    return value


class SecretIn(Input):
    value: Annotated[Text, Field(max_length=16_384, repr=False), AfterValidator(_maskable)]


@router.put("/secrets/{secret_name}")
def set_secret(
    secret_name: SecretName, body: SecretIn, platform: CurrentPlatform, caller: CurrentCaller
) -> Secret:
    """Store a value or replace it. No route returns it."""
    with platform.write() as tx:
        return Secret.model_validate(service.put(tx, caller, secret_name, body.value))


@router.get("/secrets")
def list_secrets(platform: CurrentPlatform, caller: CurrentCaller, paging: Paging) -> Page[Secret]:
    with platform.read() as tx:
        return page(service.list_own(tx, caller, paging), Secret)


@router.delete("/secrets/{secret_name}")
def delete_secret(secret_name: Name, platform: CurrentPlatform, caller: CurrentCaller) -> Secret:
    with platform.write() as tx:
        return Secret.model_validate(service.delete(tx, caller, secret_name))
