"""`gardu webhook`."""

from collections.abc import Iterable
from typing import Annotated

import typer
from typer import Argument, Option

from gardu.cli.common import Limit, connect
from gardu.cli.output import AsJson, show, show_list
from gardu.errors import ApiError
from gardu.models import Delivery, NewWebhook, Webhook
from gardu.terminal import tell

app = typer.Typer(no_args_is_help=True, help="Have events sent to your own server.")
Events = Annotated[
    str | None,
    Option(help="The events to send, such as 'job.*,wallet.low'. A new webhook gets all."),
]
WebhookId = Annotated[str, Argument(help="The webhook's id.")]


@app.command()
def create(
    url: Annotated[str, Argument(help="The address that events are sent to.")],
    events: Events = None,
    as_json: AsJson = False,
) -> None:
    """Make a webhook, and print its secret."""
    _show_secret(connect().webhooks.create(url, events=_names(events or "*")), as_json)


@app.command()
def ls(as_json: AsJson = False) -> None:
    """List webhooks."""
    _show(connect().webhooks, as_json)


@app.command()
def update(
    webhook_id: WebhookId,
    url: Annotated[str | None, Option(help="The address that events are sent to.")] = None,
    events: Events = None,
    as_json: AsJson = False,
) -> None:
    """Change a webhook's URL or events, and turn it on again."""
    client = connect()
    old = next((found for found in client.webhooks if found.id == webhook_id), None)
    if old is None:
        raise ApiError(404, "not_found", "No such webhook. 'gardu webhook ls' lists yours.")
    names = _names(events) if events else old.events
    _show([client.webhooks.update(webhook_id, url or old.url, events=names)], as_json)


@app.command()
def rm(webhook_id: WebhookId, as_json: AsJson = False) -> None:
    """Delete a webhook and its log."""
    _show([connect().webhooks.delete(webhook_id)], as_json)


@app.command()
def rotate(webhook_id: WebhookId, as_json: AsJson = False) -> None:
    """Make a new secret. The old one signs too, for 24 hours."""
    _show_secret(connect().webhooks.rotate_secret(webhook_id), as_json)


@app.command("test")
def send_test(webhook_id: WebhookId, as_json: AsJson = False) -> None:
    """Send a webhook a `webhook.test` event."""
    _show_deliveries([connect().webhooks.send_test(webhook_id)], as_json)


@app.command()
def log(
    webhook_id: WebhookId,
    state: Annotated[
        str | None, Option(help="List only those that are pending, delivered or failed.")
    ] = None,
    limit: Limit = 50,
    as_json: AsJson = False,
) -> None:
    """List a webhook's deliveries, newest first."""
    _show_deliveries(connect().webhooks.deliveries(webhook_id, state=state, limit=limit), as_json)


@app.command()
def replay(
    webhook_id: WebhookId,
    delivery_id: Annotated[str, Argument(help="The delivery's id.")],
    as_json: AsJson = False,
) -> None:
    """Send a delivery again."""
    _show_deliveries([connect().webhooks.replay(webhook_id, delivery_id)], as_json)


def _names(events: str) -> list[str]:
    return events.replace(",", " ").split()


def _show(webhooks: Iterable[Webhook], as_json: bool) -> None:
    show_list(
        webhooks,
        as_json,
        "id url events state",
        events=lambda webhook: ",".join(webhook.events),
        state=lambda webhook: "on" if webhook.is_enabled else "off",
    )


def _show_secret(webhook: NewWebhook, as_json: bool) -> None:
    if not as_json:
        tell(f"This is the secret of {webhook.id}. Save it now: it is not shown again.")
    show(webhook, as_json, webhook.secret)


def _show_deliveries(deliveries: Iterable[Delivery], as_json: bool) -> None:
    show_list(
        deliveries,
        as_json,
        "id time=created_at event=type state tries next=next_try_at answer",
        tries=lambda d: len(d.tries),
        answer=lambda d: (d.tries[-1].status or d.tries[-1].error) if d.tries else None,
    )
