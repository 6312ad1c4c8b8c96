"""Commands for an organisation's money, limits and people."""

from typing import Annotated

import typer

from gardu.cli.money_views import show_prices, show_wallet
from gardu.cli.output import AsJson, print_json, show, show_list
from gardu.cli.views import (
    show_audit_log,
    show_keys,
    show_new_key,
    show_quota,
    show_refunds,
)
from gardu.client import saved_login
from gardu.client.customer import Client
from gardu.money import format_idr
from gardu.terminal import local_time, print_rows

app = typer.Typer()
keys = typer.Typer(no_args_is_help=True, help="API keys.")
members = typer.Typer(no_args_is_help=True, help="The organisation's members and their roles.")
projects = typer.Typer(no_args_is_help=True, help="The organisation's projects.")
app.add_typer(keys, name="key")
app.add_typer(members, name="member")
app.add_typer(projects, name="project")

Role = Annotated[str, typer.Argument(help="owner, member, billing or viewer.")]


@app.command()
def login(
    url: Annotated[str, typer.Option(envvar="GARDU_URL", prompt="Server URL")],
    api_key: Annotated[
        str,
        typer.Option("--api-key", "--key", envvar="GARDU_API_KEY", prompt="Key", hide_input=True),
    ],
    as_json: AsJson = False,
) -> None:
    """Check a key and save it for later commands."""
    with Client(url, api_key) as client:
        me = client.me()
    saved_login.save(saved_login.Login(client.url, api_key.strip()))
    who = f"{me.role} of {me.org_name}" if me.org_name else "a platform admin"
    show(me, as_json, f"Logged in to {client.url} as {who}.")


@app.command()
def wallet(
    entries: Annotated[
        int | None, typer.Option(min=1, help="List this many of the latest entries instead.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the balance, and how much of it running jobs hold."""
    with Client() as client:
        if entries is None:
            show_wallet(found := client.wallet(), as_json)
            for credit in (
                client.billing.expiring_credits() if found.promo_idr and not as_json else ()
            ):
                print(
                    f"Expiring   {format_idr(credit.left_idr)} at {local_time(credit.expires_at)}"
                )
            return
        show_list(
            client.wallet_entries(limit=entries),
            as_json,
            "time kind amount balance job note",
            lambda entry: (
                local_time(entry.at),
                entry.kind,
                format_idr(entry.amount_idr),
                format_idr(entry.balance_after_idr),
                entry.job_id,
                entry.note,
            ),
        )


@app.command()
def refunds(limit: Annotated[int, typer.Option(min=1)] = 50, as_json: AsJson = False) -> None:
    """List refunds of work that the platform lost."""
    with Client() as client:
        show_refunds(client.refunds(limit=limit), as_json)


@app.command()
def usage(
    start: Annotated[str | None, typer.Option("--from", help="A date or a time.")] = None,
    end: Annotated[str | None, typer.Option("--to", help="Not included.")] = None,
    group_by: Annotated[
        str | None, typer.Option(help="day, project, member, job, gpu_type, label or label:NAME.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show GPU-hours and their cost."""
    with Client() as client:
        used = client.usage(start=start, end=end, group_by=group_by)
    if as_json:
        print_json(used)
        return
    groups = [(" ".join(filter(None, (g.key, g.name))) or None, g) for g in used.groups]
    rows = [
        (
            *(name, of.gpu_seconds, f"{of.gpu_hours:.4f}"),
            None if of.energy_kwh is None else f"{of.energy_kwh:.3f}",
            *(format_idr(of.cost_idr), format_idr(of.refunded_idr)),
        )
        for name, of in (*groups, ("total", used))
    ]
    header = ((group_by or "").upper(), "GPU-SECONDS", "GPU-HOURS", "KWH", "COST", "REFUNDED")
    print_rows([header, *rows])


@app.command()
def quota(as_json: AsJson = False) -> None:
    """Show the organisation's limits and its use of them."""
    with Client() as client:
        show_quota(client.quota(), as_json)


@app.command()
def prices(
    history: Annotated[bool, typer.Option("--history", help="Past and scheduled too.")] = False,
    as_json: AsJson = False,
) -> None:
    """List GPU types and your prices for them, before PPN."""
    with Client() as client:
        if history:
            show_prices(client.billing.prices(), as_json)
            return
        types = list(client.gpu_types())
    if as_json:
        print_json(types)
        return
    rows = (
        (
            found.name,
            region,
            format_idr(of.price_idr_per_gpu_hour),
            format_idr(of.spot_price_idr_per_gpu_hour),
        )
        for found in types
        for region, of in ((None, found), *found.regions.items())
    )
    print_rows([("TYPE", "REGION", "PRICE/GPU-HOUR", "SPOT"), *rows])


@app.command()
def audit(limit: Annotated[int, typer.Option(min=1)] = 50, as_json: AsJson = False) -> None:
    """List the organisation's changes to money, quota, roles and keys."""
    with Client() as client:
        show_audit_log(client.audit_log(limit=limit), as_json)


@keys.command("ls")
def list_keys(as_json: AsJson = False) -> None:
    """List your keys; an owner sees everyone's."""
    with Client() as client:
        show_keys(client.keys(), as_json)


@keys.command("create")
def create_key(
    name: str,
    member: Annotated[str | None, typer.Option(help="Make it for this member's id.")] = None,
    endpoint: Annotated[str | None, typer.Option(help="The only model that it may call.")] = None,
    requests_per_minute: int | None = None,
    tokens_per_minute: int | None = None,
    as_json: AsJson = False,
) -> None:
    """Make a key, which acts with its member's role. With a limit, it can only call models."""
    with Client() as client:
        key = client.create_key(
            name,
            member_id=member,
            endpoint=endpoint,
            requests_per_minute=requests_per_minute,
            tokens_per_minute=tokens_per_minute,
        )
    show_new_key(key, as_json)


@keys.command("revoke")
def revoke_key(key_id: str, as_json: AsJson = False) -> None:
    """Stop a key from working."""
    with Client() as client:
        show_keys([client.revoke_key(key_id)], as_json)


@members.command("ls")
def list_members(as_json: AsJson = False) -> None:
    """List members."""
    with Client() as client:
        show_list(
            client.members(),
            as_json,
            "id name email role state",
            lambda m: (m.id, m.name, m.email, m.role, "invited" if m.is_invited else "active"),
        )


@members.command("add")
def add_member(name: str, role: Role, email: str | None = None, as_json: AsJson = False) -> None:
    """Add a person or an app. Then give it a key with `gardu key create --member`."""
    with Client() as client:
        member = client.add_member(name, role, email=email)
    show(member, as_json, member.id)


@members.command("role")
def set_role(member_id: str, role: Role, as_json: AsJson = False) -> None:
    """Change a member's role."""
    with Client() as client:
        member = client.set_role(member_id, role)
    show(member, as_json, f"{member.name} is now {member.role}.")


@members.command("rm")
def remove_member(member_id: str, as_json: AsJson = False) -> None:
    """Remove a member and revoke their keys."""
    with Client() as client:
        member = client.remove_member(member_id)
    show(member, as_json, f"Removed {member.name}.")


@projects.command("ls")
def list_projects(as_json: AsJson = False) -> None:
    """List projects."""
    with Client() as client:
        show_list(client.projects(), as_json, "id name", lambda found: (found.id, found.name))


@projects.command("create")
def create_project(name: str, as_json: AsJson = False) -> None:
    """Make a project."""
    with Client() as client:
        project = client.create_project(name)
    show(project, as_json, project.id)
