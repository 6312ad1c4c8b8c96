"""`gardu admin`: the commands that go through the API."""

from typing import Annotated, get_args

import typer
from typer import Argument, Option

from gardu import models
from gardu.cli import views
from gardu.cli.common import (
    Amount,
    KeyId,
    KeyName,
    Limit,
    Note,
    OnlyOrg,
    OrgId,
    connect,
    given_fields,
)
from gardu.cli.output import AsJson, show, show_list
from gardu.money import format_idr
from gardu.parsing import parse_idr

app = typer.Typer()
orgs = typer.Typer(no_args_is_help=True, help="Customer organisations.")
keys = typer.Typer(no_args_is_help=True, help="Platform admins' keys.")
refunds = typer.Typer(no_args_is_help=True, help="Refunds past the daily cap.")
app.add_typer(refunds, name="refund")
app.add_typer(orgs, name="org")
app.add_typer(keys, name="key")

QuotaLimit = Annotated[str | None, Option(help="The new limit, or `none` to lift it.")]
RefundId = Annotated[str, Argument(help="The refund's id.")]


@orgs.command("create")
def create_org(
    name: Annotated[str, Argument(help="The organisation's name.")],
    owner_email: Annotated[str | None, Option(help="The owner's email address.")] = None,
    as_json: AsJson = False,
) -> None:
    """Make an organisation, and print its owner's first key."""
    org = connect().admin.create_org(name, owner_email=owner_email)
    show(org, as_json, f"Organisation  {org.id}\nOwner's key   {org.api_key}  (not shown again)")


@orgs.command("ls")
def list_orgs(as_json: AsJson = False) -> None:
    """List organisations."""
    show_list(connect().admin.orgs(), as_json, "id name created_at")


@orgs.command("key")
def create_owner_key(
    org_id: OrgId,
    name: Annotated[str, Option(help="A name by which to know the key.")] = "recovery",
    as_json: AsJson = False,
) -> None:
    """Make a new key for an organisation's owner."""
    views.show_new_key(connect().admin.create_owner_key(org_id, name), as_json)


@app.command()
def credit(
    org_id: OrgId,
    amount: Amount,
    note: Note = "",
    expires: Annotated[
        str | None, Option(help="The day at whose start it expires, such as 2027-03-01.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Give promotional credit. For money that was paid, use `gardu admin top-up`."""
    amount_idr = parse_idr(amount)
    entry = connect().admin.credit(org_id, amount_idr, note=note, expires_at=expires)
    balance = format_idr(entry.balance_after_idr)
    show(entry, as_json, f"Credited {format_idr(amount_idr)} ({entry.id}). Balance: {balance}.")


@app.command()
def reverse_credit(
    org_id: OrgId,
    entry_id: Annotated[str, Argument(help="The id of the credit's wallet entry.")],
    note: Note = "",
    as_json: AsJson = False,
) -> None:
    """Take back a credit that was a mistake."""
    entry = connect().admin.reverse_credit(org_id, entry_id, note=note)
    show(entry, as_json, f"Reversed. Balance: {format_idr(entry.balance_after_idr)}.")


@app.command()
def wallet(org_id: OrgId, as_json: AsJson = False) -> None:
    """Show an organisation's balance."""
    views.show_wallet(connect().admin.wallet(org_id), as_json)


@app.command()
def quota(
    context: typer.Context,
    org_id: OrgId,
    max_gpus: QuotaLimit = None,
    max_queued_jobs: QuotaLimit = None,
    max_gpu_hours_per_month: QuotaLimit = None,
    max_storage_gb: QuotaLimit = None,
    max_cpus: Annotated[
        str | None,
        typer.Option(help="Processors at once, in jobs with no GPU. `none` is the default."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show an organisation's quota, or change the limits that are named."""
    # Sent as typed: the server reads the numbers, and refuses what is ambiguous.
    typed = given_fields(context, models.Quota)
    changes = {name: None if text.lower() == "none" else text for name, text in typed.items()}
    client = connect()
    now = client.admin.quota(org_id)
    if changes:
        limits = now.model_dump(include={*get_args(models.QuotaLimit), "max_cpus"})
        now = client.admin.set_quota(org_id, **limits | changes)
    views.show_quota(now, as_json)


@app.command()
def preempt(
    job_id: Annotated[str, Argument(help="The job's id.")], as_json: AsJson = False
) -> None:
    """Stop a job gracefully and put it back in the queue."""
    job = connect().admin.preempt(job_id)
    show(job, as_json, f"{job.id} {job.state}")


@refunds.command("ls")
def list_refunds(
    state: Annotated[str, Option(help="List only refunds in this state.")] = "pending",
    as_json: AsJson = False,
) -> None:
    """List refunds; by default, those that wait for a decision."""
    views.show_refunds(connect().admin.refunds(state=state), as_json)


@refunds.command()
def approve(refund_id: RefundId, note: Note = "", as_json: AsJson = False) -> None:
    """Pay the rest of a refund."""
    views.show_refunds([connect().admin.decide_refund(refund_id, approve=True, note=note)], as_json)


@refunds.command()
def decline(refund_id: RefundId, note: Note = "", as_json: AsJson = False) -> None:
    """Refuse the rest of a refund."""
    views.show_refunds(
        [connect().admin.decide_refund(refund_id, approve=False, note=note)], as_json
    )


@app.command()
def audit(org: OnlyOrg = None, limit: Limit = 50, as_json: AsJson = False) -> None:
    """List every change to money, quota, role, key or price, newest first."""
    views.show_audit_log(connect().admin.audit_log(org_id=org, limit=limit), as_json)


@keys.command("ls")
def list_keys(as_json: AsJson = False) -> None:
    """List admins' keys."""
    views.show_keys(connect().admin.keys(), as_json)


@keys.command("create")
def create_key(name: KeyName, as_json: AsJson = False) -> None:
    """Make a key for another platform admin."""
    views.show_new_key(connect().admin.create_key(name), as_json)


@keys.command("revoke")
def revoke_key(key_id: KeyId, as_json: AsJson = False) -> None:
    """Stop any key from working, an admin's or a customer's."""
    views.show_keys([connect().admin.revoke_key(key_id)], as_json)
