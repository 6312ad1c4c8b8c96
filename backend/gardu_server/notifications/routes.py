from gardu.models import Delivery, DeliveryState, NewWebhook, Page, Webhook
from gardu.spec.fields import Input
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, customer_router
from gardu_server.notifications import webhooks
from gardu_server.notifications.webhooks import WebhookIn

router = customer_router("webhooks")


@router.post("/webhooks", status_code=201)
def create_webhook(
    body: WebhookIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> NewWebhook:
    """Requests are signed as Standard Webhooks says. `events` takes names, or such as `job.*`."""
    return idempotency.run(NewWebhook, body, lambda tx: webhooks.create(tx, caller, body))


@router.get("/webhooks")
def list_webhooks(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[Webhook]:
    with platform.read() as tx:
        return page(webhooks.list_own(tx, caller, paging), Webhook)


@router.put("/webhooks/{webhook_id}")
def update_webhook(
    webhook_id: str, body: WebhookIn, platform: CurrentPlatform, caller: CurrentCaller
) -> Webhook:
    with platform.write() as tx:
        return Webhook.model_validate(webhooks.update(tx, caller, webhook_id, body))


@router.delete("/webhooks/{webhook_id}")
def delete_webhook(webhook_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Webhook:
    with platform.write() as tx:
        return Webhook.model_validate(webhooks.delete(tx, caller, webhook_id))


@router.post("/webhooks/{webhook_id}/rotate", status_code=201)
def rotate_webhook_secret(
    webhook_id: str, caller: CurrentCaller, idempotency: IdempotencyKey
) -> NewWebhook:
    """For 24 hours, requests are signed with the old secret too."""
    return idempotency.run(
        NewWebhook, Input(), lambda tx: webhooks.rotate_secret(tx, caller, webhook_id)
    )


@router.post("/webhooks/{webhook_id}/test", status_code=201)
def test_webhook(webhook_id: str, caller: CurrentCaller, idempotency: IdempotencyKey) -> Delivery:
    return idempotency.run(Delivery, Input(), lambda tx: webhooks.send_test(tx, caller, webhook_id))


@router.get("/webhooks/{webhook_id}/deliveries")
def list_deliveries(
    webhook_id: str,
    platform: CurrentPlatform,
    caller: CurrentCaller,
    paging: Paging,
    state: DeliveryState | None = None,
) -> Page[Delivery]:
    """Of the last 30 days, newest first."""
    with platform.read() as tx:
        return page(webhooks.list_deliveries(tx, caller, webhook_id, state, paging), Delivery)


@router.post("/webhooks/{webhook_id}/deliveries/{delivery_id}/replay")
def replay_delivery(
    webhook_id: str, delivery_id: str, caller: CurrentCaller, idempotency: IdempotencyKey
) -> Delivery:
    """Send it again now, with the same `webhook-id` and a fresh round of retries."""
    return idempotency.run(
        Delivery, Input(), lambda tx: webhooks.replay(tx, caller, webhook_id, delivery_id)
    )
