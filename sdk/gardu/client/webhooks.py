"""Webhooks, reached as `Client.webhooks`."""

from collections.abc import Iterator, Sequence

from gardu import models
from gardu.client.transport import Transport, path


class WebhookClient:
    def __init__(self, http: Transport) -> None:
        self._http = http

    def __iter__(self) -> Iterator[models.Webhook]:
        return self._http.items(models.Webhook, "/v1/webhooks")

    def create(self, url: str, *, events: Sequence[str] = ("*",)) -> models.NewWebhook:
        return self._http.post(models.NewWebhook, "/v1/webhooks", url=url, events=events)

    def update(self, webhook_id: str, url: str, *, events: Sequence[str]) -> models.Webhook:
        route = path("/v1/webhooks/{}", webhook_id)
        return self._http.put(models.Webhook, route, url=url, events=events)

    def delete(self, webhook_id: str) -> models.Webhook:
        return self._http.delete(models.Webhook, path("/v1/webhooks/{}", webhook_id))

    def rotate_secret(self, webhook_id: str) -> models.NewWebhook:
        """For 24 hours, requests are signed with the old secret too."""
        return self._http.post(models.NewWebhook, path("/v1/webhooks/{}/rotate", webhook_id))

    def send_test(self, webhook_id: str) -> models.Delivery:
        return self._http.post(models.Delivery, path("/v1/webhooks/{}/test", webhook_id))

    def deliveries(
        self, webhook_id: str, *, state: str | None = None, limit: int | None = None
    ) -> Iterator[models.Delivery]:
        """Newest first."""
        route = path("/v1/webhooks/{}/deliveries", webhook_id)
        return self._http.items(models.Delivery, route, limit, state=state)

    def replay(self, webhook_id: str, delivery_id: str) -> models.Delivery:
        route = path("/v1/webhooks/{}/deliveries/{}/replay", webhook_id, delivery_id)
        return self._http.post(models.Delivery, route)
