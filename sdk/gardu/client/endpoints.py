"""Endpoints, reached as `Client.endpoints`. Requests to a model go through OpenAI's own client."""

import time
from collections.abc import Iterator, Mapping
from datetime import date
from typing import TYPE_CHECKING, Any

from gardu import models
from gardu.client.transport import Transport, body_of, path

if TYPE_CHECKING:
    from gardu.spec.endpoint import EndpointSpec


class EndpointClient:
    def __init__(self, http: Transport) -> None:
        self._http = http
        self.base_url = f"{http.url}/openai/v1"

    def create(
        self, spec: "EndpointSpec | Mapping[str, Any]", *, idempotency_key: str | None = None
    ) -> models.Endpoint:
        route = "/v1/endpoints"
        return self._http.call(models.Endpoint, "POST", route, idempotency_key, json=body_of(spec))

    def update(self, spec: "EndpointSpec | Mapping[str, Any]") -> models.Endpoint:
        """Replace the whole spec, without dropping a request. It also restarts a stopped one."""
        body = body_of(spec)
        return self._http.call(models.Endpoint, "PUT", _route(str(body.get("name", ""))), json=body)

    def get(self, name: str) -> models.Endpoint:
        return self._http.get(models.Endpoint, _route(name))

    def list(self) -> Iterator[models.Endpoint]:
        return self._http.items(models.Endpoint, "/v1/endpoints")

    def delete(self, name: str) -> models.Endpoint:
        return self._http.delete(models.Endpoint, _route(name))

    def service_url(self, name: str) -> str:
        """Where a program with a key reaches the paths of an endpoint that runs a command."""
        return self._http.url + path("/services/{}", name)

    def wait(self, name: str, *, timeout_seconds: float | None = None) -> models.Endpoint:
        """Return it once it is ready, idle or stopped, or raise `TimeoutError`."""
        began = time.monotonic()
        while (found := self.get(name)).state in ("starting", "updating"):
            waited_seconds = time.monotonic() - began
            if timeout_seconds is not None and waited_seconds > timeout_seconds:
                raise TimeoutError(f"{name} is still {found.state} after {timeout_seconds:g} s")
            time.sleep(min(0.05 + waited_seconds / 20, 2))
        return found

    def figures(
        self, name: str, *, start: date | str | None = None, end: date | str | None = None
    ) -> models.EndpointFigures:
        """From `start` up to, and not including, `end`. By default, the last day."""
        params = {"from": start and str(start), "to": end and str(end)}
        route = f"{_route(name)}/figures"
        return self._http.call(models.EndpointFigures, "GET", route, params=params)

    def shared_models(self) -> Iterator[models.SharedModel]:
        """What the operator sells by the token."""
        return self._http.items(models.SharedModel, "/v1/shared-models")

    def token_usage(self, *, limit: int | None = None) -> Iterator[models.TokenUsage]:
        """Of shared models, newest first."""
        return self._http.items(models.TokenUsage, "/v1/token-usage", limit)


def _route(name: str) -> str:
    return path("/v1/endpoints/{}", name)
