"""`gardu storage`."""

from enum import StrEnum
from typing import Annotated

import typer
from typer import Argument, Option

from gardu import models
from gardu.cli.common import Limit, OrgId, connect, given_fields, resolve_job
from gardu.cli.output import AsJson, show_list, show_rows
from gardu.money import format_idr
from gardu.terminal import plain, tell
from gardu.units import format_bytes

app = typer.Typer(no_args_is_help=True, help="Code, outputs and checkpoints, and what they cost.")
admin = typer.Typer()
_FreeGb = Annotated[str | None, Option(help="A number of GB, or 'default'.")]


class Kind(StrEnum):
    CODE = "code"
    OUTPUTS = "outputs"
    CHECKPOINTS = "checkpoints"


def _gb(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:.3f} GB"


def _show_usage(used: models.Storage, as_json: bool) -> None:
    price_idr = used.price_idr_per_gb_month
    rows = [["KIND", "STORED", "FREE", "BILLED", "A-MONTH"]]
    for one in used.allowances:
        sizes = map(_gb, (one.stored_bytes, one.free_bytes, one.billed_bytes))
        rows.append([one.kind, *sizes, format_idr(one.cost_idr_per_month)])
    sizes = map(_gb, (used.stored_bytes, 0, used.stored_bytes))
    rows.append(["volumes", *sizes, format_idr(used.stored_bytes * price_idr // 10**9)])
    show_rows(used, as_json, rows)
    owed = f" {format_idr(used.owed_idr)} is owed." if used.owed_idr else ""
    tell(f"A GB-month costs {format_idr(price_idr)}.{owed}")


@app.command()
def usage(as_json: AsJson = False) -> None:
    """Show what is stored, how much of it is free, and what the rest costs."""
    _show_usage(connect().volumes.usage(), as_json)


@app.command("ls")
def list_(
    code: Annotated[bool, Option("--code", help="List the uploaded code instead.")] = False,
    limit: Limit = 50,
    as_json: AsJson = False,
) -> None:
    """List the jobs that have outputs or checkpoints, newest first."""
    storage = connect().storage
    if code:
        show_list(storage.code(limit=limit), as_json, "id size_bytes uploaded=created_at")
    else:
        columns = "job_id name outputs_bytes checkpoints_bytes finished_at"
        show_list(storage.jobs(limit=limit), as_json, columns)


@app.command()
def rm(
    kind: Annotated[Kind, Argument(help="What to delete.")],
    ids: Annotated[list[str], Argument(help="The code's ids, or the jobs' names or ids.")],
) -> None:
    """Delete code, or all of a job's outputs or checkpoints. This cannot be undone."""
    client = connect()
    storage = client.storage
    if kind != Kind.CODE:
        ids = [resolve_job(client, text, "delete") for text in ids]
    for id_ in ids:
        if kind == Kind.CODE:
            print(plain(f"Deleted {id_}: {format_bytes(storage.delete_code(id_).size_bytes)}."))
            continue
        delete = storage.delete_outputs if kind == Kind.OUTPUTS else storage.delete_checkpoints
        print(plain(f"Deleted the {kind} of {id_}: {format_bytes(delete(id_).size_bytes)}."))


@admin.command("storage")
def allowances(
    context: typer.Context,
    org_id: OrgId,
    code_gb: _FreeGb = None,
    outputs_gb: _FreeGb = None,
    checkpoints_gb: _FreeGb = None,
    as_json: AsJson = False,
) -> None:
    """Show what an organisation stores, or change the free allowances that are named."""
    # Sent as typed: the server reads the numbers, and refuses what is ambiguous.
    typed = given_fields(context, models.FreeStorage)
    changes = {name: None if text.lower() == "default" else text for name, text in typed.items()}
    client = connect()
    if changes:
        now = client.admin.allowances(org_id).model_dump()
        client.admin.set_allowances(org_id, **now | changes)
    _show_usage(client.admin.storage(org_id), as_json)
