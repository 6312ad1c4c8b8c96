"""`gardu webhook`."""

from collections.abc import Iterable
from typing import Annotated

import typer

from gardu.cli.output import AsJson, show, show_list
from gardu.client.customer import Client
from gardu.errors import ApiError
from gardu.models import Delivery, NewWebhook, Webhook
from gardu.terminal import local_time, tell

app = typer.Typer(no_args_is_help=True, help="Have events sent to your own server.")
Events = Annotated[str | None, typer.Option(help="Such as 'job.*,wallet.low'. At first, all.")]


@app.command()
def create(url: str, events: Events = None, as_json: AsJson = False) -> None:
    """Make a webhook, and print its secret."""
    with Client() as client:
        _show_secret(client.webhooks.create(url, events=_names(events or "*")), as_json)


@app.command()
def ls(as_json: AsJson = False) -> None:
    """List webhooks."""
    with Client() as client:
        _show(client.webhooks, as_json)


@app.command()
def update(
    webhook_id: str, url: str | None = None, events: Events = None, as_json: AsJson = False
) -> None:
    """Change what is named, and turn it on again."""
    with Client() as client:
        if (
            old := next((found for found in client.webhooks if found.id == webhook_id), None)
        ) is None:
            raise ApiError(404, "not_found", "No such webhook. 'gardu webhook ls' lists yours.")
        names = _names(events) if events else old.events
        _show([client.webhooks.update(webhook_id, url or old.url, events=names)], as_json)


@app.command()
def rm(webhook_id: str, as_json: AsJson = False) -> None:
    """Delete a webhook and its log."""
    with Client() as client:
        _show([client.webhooks.delete(webhook_id)], as_json)


@app.command()
def rotate(webhook_id: str, as_json: AsJson = False) -> None:
    """Make a new secret. The old one signs too, for 24 hours."""
    with Client() as client:
        _show_secret(client.webhooks.rotate_secret(webhook_id), as_json)


@app.command("test")
def send_test(webhook_id: str, as_json: AsJson = False) -> None:
    """Send it a `webhook.test` event."""
    with Client() as client:
        _show_deliveries([client.webhooks.send_test(webhook_id)], as_json)


@app.command()
def log(
    webhook_id: str,
    state: Annotated[str | None, typer.Option(help="pending, delivered or failed.")] = None,
    limit: Annotated[int, typer.Option(min=1)] = 50,
    as_json: AsJson = False,
) -> None:
    """List its deliveries, newest first."""
    with Client() as client:
        _show_deliveries(client.webhooks.deliveries(webhook_id, state=state, limit=limit), as_json)


@app.command()
def replay(webhook_id: str, delivery_id: str, as_json: AsJson = False) -> None:
    """Send a delivery again."""
    with Client() as client:
        _show_deliveries([client.webhooks.replay(webhook_id, delivery_id)], as_json)


def _names(events: str) -> list[str]:
    return events.replace(",", " ").split()


def _show(webhooks: Iterable[Webhook], as_json: bool) -> None:
    show_list(
        webhooks,
        as_json,
        "id url events state",
        lambda w: (w.id, w.url, ",".join(w.events), "on" if w.is_enabled else "off"),
    )


def _show_secret(webhook: NewWebhook, as_json: bool) -> None:
    if not as_json:
        tell(f"This is the secret of {webhook.id}. Save it now: it is not shown again.")
    show(webhook, as_json, webhook.secret)


def _show_deliveries(deliveries: Iterable[Delivery], as_json: bool) -> None:
    show_list(
        deliveries,
        as_json,
        "id time event state tries next answer",
        lambda d: (
            *(
                d.id,
                local_time(d.created_at),
                d.type,
                d.state,
                len(d.tries),
                local_time(d.next_try_at),
            ),
            d.tries[-1].status or d.tries[-1].error if d.tries else None,
        ),
    )
