"""Commands for an organisation's money, limits and members."""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

from gardu.cli import views
from gardu.cli.common import KeyId, KeyName, Limit, Until, connect
from gardu.cli.output import AsJson, show, show_list, show_rows
from gardu.cli.secrets import read_secret
from gardu.client import saved_login
from gardu.client.customer import Client
from gardu.errors import InputError
from gardu.money import format_idr
from gardu.terminal import local_time

app = typer.Typer()
keys = typer.Typer(no_args_is_help=True, help="API keys.")
members = typer.Typer(no_args_is_help=True, help="The organisation's members and their roles.")
projects = typer.Typer(no_args_is_help=True, help="The organisation's projects.")
app.add_typer(keys, name="key")
app.add_typer(members, name="member")
app.add_typer(projects, name="project")

Role = Annotated[str, Argument(help="The role: owner, member, billing or viewer.")]
MemberId = Annotated[str, Argument(help="The member's id.")]


@app.command()
def login(
    url: Annotated[str, Option(envvar="GARDU_URL", prompt="Server URL", help="The server's URL.")],
    api_key: Annotated[
        str | None,
        Option(
            "--api-key",
            "--key",
            envvar="GARDU_API_KEY",
            help="Your API key. By default it is asked for, or read from standard input.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check a key and save it for later commands."""
    if api_key is None:
        # A hidden prompt reads the terminal, and would ignore a pipe.
        is_typed = sys.stdin.isatty()
        api_key = typer.prompt("Key", hide_input=True, err=True) if is_typed else read_secret(None)
    if not api_key.strip():
        raise InputError("the key is empty")
    with Client(url, api_key) as client:
        me = client.me()
    saved_login.save(saved_login.Login(client.url, api_key.strip()))
    identity = f"{me.role} of {me.org_name}" if me.org_name else "a platform admin"
    show(me, as_json, f"Logged in to {client.url} as {identity}.")


@app.command()
def wallet(
    entries: Annotated[
        int | None, Option(min=1, help="List this many of the latest entries instead.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the balance, and how much of it running jobs hold."""
    client = connect()
    if entries is not None:
        columns = "time=at kind amount_idr balance=balance_after_idr job_id note"
        show_list(client.wallet_entries(limit=entries), as_json, columns)
        return
    found = client.wallet()
    views.show_wallet(found, as_json)
    if found.promo_idr and not as_json:
        for credit in client.billing.expiring_credits():
            print(f"Expiring   {format_idr(credit.left_idr)} at {local_time(credit.expires_at)}")


@app.command()
def refunds(limit: Limit = 50, as_json: AsJson = False) -> None:
    """List refunds of work that the platform lost."""
    views.show_refunds(connect().refunds(limit=limit), as_json)


@app.command()
def usage(
    start: Annotated[str | None, Option("--from", help="The date or time to start from.")] = None,
    end: Until = None,
    group_by: Annotated[
        str | None,
        Option(help="Group by day, project, member, job, gpu_type, label or label:NAME."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show GPU-hours and their cost."""
    used = connect().usage(start=start, end=end, group_by=group_by)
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
    show_rows(used, as_json, [header, *rows])


@app.command()
def quota(as_json: AsJson = False) -> None:
    """Show the organisation's limits and its use of them."""
    views.show_quota(connect().quota(), as_json)


@app.command()
def prices(
    history: Annotated[bool, Option("--history", help="List past and future prices too.")] = False,
    as_json: AsJson = False,
) -> None:
    """List GPU types and your prices for them, before PPN."""
    client = connect()
    if history:
        views.show_prices(client.billing.prices(), as_json)
        return
    types = list(client.gpu_types())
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
    show_rows(types, as_json, [("TYPE", "REGION", "PRICE/GPU-HOUR", "SPOT"), *rows])
    if not as_json and (cpu_price := client.cpu_price()).price_idr_per_cpu_hour is not None:
        print(views.describe_cpu_price(cpu_price))


@app.command()
def audit(limit: Limit = 50, as_json: AsJson = False) -> None:
    """List the organisation's changes to money, quota, roles and keys."""
    views.show_audit_log(connect().audit_log(limit=limit), as_json)


@keys.command("ls")
def list_keys(as_json: AsJson = False) -> None:
    """List your keys; an owner sees everyone's."""
    views.show_keys(connect().keys(), as_json)


@keys.command("create")
def create_key(
    name: KeyName,
    member: Annotated[str | None, Option(help="Make it for the member with this id.")] = None,
    endpoint: Annotated[str | None, Option(help="The only model that it may call.")] = None,
    requests_per_minute: Annotated[
        int | None, Option(help="The most requests that it may make in a minute.")
    ] = None,
    tokens_per_minute: Annotated[
        int | None, Option(help="The most tokens that it may use in a minute.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make a key, which acts with its member's role. With a limit, it can only call models."""
    key = connect().create_key(
        name,
        member_id=member,
        endpoint=endpoint,
        requests_per_minute=requests_per_minute,
        tokens_per_minute=tokens_per_minute,
    )
    views.show_new_key(key, as_json)


@keys.command("revoke")
def revoke_key(key_id: KeyId, as_json: AsJson = False) -> None:
    """Stop a key from working."""
    views.show_keys([connect().revoke_key(key_id)], as_json)


@members.command("ls")
def list_members(as_json: AsJson = False) -> None:
    """List members."""
    show_list(
        connect().members(),
        as_json,
        "id name email role state",
        state=lambda member: "invited" if member.is_invited else "active",
    )


@members.command("add")
def add_member(
    name: Annotated[str, Argument(help="The member's name.")],
    role: Role,
    email: Annotated[str | None, Option(help="The member's email address.")] = None,
    as_json: AsJson = False,
) -> None:
    """Add a person or an app. Then give it a key with `gardu key create --member`."""
    member = connect().add_member(name, role, email=email)
    show(member, as_json, member.id)


@members.command("role")
def set_role(member_id: MemberId, role: Role, as_json: AsJson = False) -> None:
    """Change a member's role."""
    member = connect().set_role(member_id, role)
    show(member, as_json, f"{member.name} is now {member.role}.")


@members.command("rm")
def remove_member(member_id: MemberId, as_json: AsJson = False) -> None:
    """Remove a member and revoke their keys."""
    member = connect().remove_member(member_id)
    show(member, as_json, f"Removed {member.name}.")


@projects.command("ls")
def list_projects(as_json: AsJson = False) -> None:
    """List projects."""
    show_list(connect().projects(), as_json, "id name")


@projects.command("create")
def create_project(
    name: Annotated[str, Argument(help="The project's name.")], as_json: AsJson = False
) -> None:
    """Make a project."""
    project = connect().create_project(name)
    show(project, as_json, project.id)
