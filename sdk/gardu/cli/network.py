"""`gardu network`, and the operator's commands for outbound traffic."""

from enum import StrEnum
from typing import Annotated, Any

import typer
from typer import Argument, Option

from gardu import models
from gardu.cli.common import Limit, OrgId, connect, given_fields
from gardu.cli.output import AsJson, show, show_list

app = typer.Typer()
admin = typer.Typer()

_TRAFFIC_COLUMNS = "job_id name org_id SENT=outbound_bytes MBIT/S=max_mbit_per_s"


class Switch(StrEnum):
    ON = "on"
    OFF = "off"


@app.command()
def network(
    outbound: Annotated[
        Switch | None, Option(case_sensitive=False, help="Whether jobs reach anything outside.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what your jobs may reach, or turn their outbound traffic off or on."""
    client = connect()
    _show(client.set_outbound(outbound == Switch.ON) if outbound else client.network(), as_json)


@admin.command("network")
def network_limits(
    context: typer.Context,
    org_id: OrgId,
    max_mbit_per_s: Annotated[
        str | None, Option(help="The outbound rate of each node of a job, or `none`.")
    ] = None,
    max_gb_per_job: Annotated[
        str | None, Option(help="Stop a job that has sent more than this, or `none`.")
    ] = None,
    mail_allowed: Annotated[
        Switch | None, Option("--mail", case_sensitive=False, help="Open or close mail ports.")
    ] = None,
    rdma_pkey: Annotated[
        str | None, Option(help="Its InfiniBand partition, such as 0x0a01, or `none`.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show an organisation's network limits, or change those that are named."""
    # Sent as typed: the server reads the numbers, and refuses what is ambiguous.
    typed = given_fields(context, models.NetworkSettings)
    changes: dict[str, Any] = {name: _or_none(text) for name, text in typed.items()}
    client = connect()
    now = client.admin.network(org_id)
    if changes:
        limits = now.model_dump(exclude={"outbound_enabled"})
        now = client.admin.set_network(org_id, **limits | changes)
    _show(now, as_json)


@admin.command()
def traffic(limit: Limit = 20, as_json: AsJson = False) -> None:
    """List the running jobs that have sent the most outbound traffic."""
    show_list(connect().admin.traffic(limit=limit), as_json, _TRAFFIC_COLUMNS)


@admin.command()
def cap_traffic(
    job_id: Annotated[str, Argument(help="The job's id.")],
    mbit_per_s: Annotated[str, Argument(help="For each node, or `none` for its organisation's.")],
    as_json: AsJson = False,
) -> None:
    """Limit the rate of one job's outbound traffic, at once."""
    capped = connect().admin.cap_traffic(job_id, _or_none(mbit_per_s))
    show_list([capped], as_json, _TRAFFIC_COLUMNS)


def _or_none(typed: str) -> str | None:
    return None if typed.lower() == "none" else typed


def _show(settings: models.NetworkSettings, as_json: bool) -> None:
    rate, total_gb, pkey = settings.max_mbit_per_s, settings.max_gb_per_job, settings.rdma_pkey
    lines = [
        f"Outbound    {'on' if settings.outbound_enabled else 'off'}",
        f"Mail ports  {'open' if settings.mail_allowed else 'closed'}",
        f"Rate        {f'{rate} Mbit/s for each node' if rate else 'no limit'}",
        f"Total       {'no limit' if total_gb is None else f'{total_gb:g} GB for each job'}",
    ]
    if pkey:
        lines.append(f"InfiniBand  partition {pkey:#06x}")
    show(settings, as_json, "\n".join(lines))
