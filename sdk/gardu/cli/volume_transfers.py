"""`gardu volume import`, `export` and `transfer`, and a `cp` that stays inside the platform."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated

import typer
from typer import Argument, Option

from gardu.cli.common import Limit, connect, resolve_volume
from gardu.cli.output import AsJson, print_json, progress_bars, show, show_list
from gardu.client.customer import Client
from gardu.errors import ApiError, InputError
from gardu.models import VolumeTransfer
from gardu.terminal import plain, tell
from gardu.units import format_bytes

app = typer.Typer()
transfers = typer.Typer(no_args_is_help=True, help="Imports, exports and copies on the server.")
app.add_typer(transfers, name="transfer")

Secrets = Annotated[
    list[str] | None,
    Option("--secret", help="A secret with the token, or for S3 with KEY_ID:SECRET_KEY."),
]
Endpoint = Annotated[str | None, Option(help="The URL of an S3 service other than Amazon's.")]
Region = Annotated[str | None, Option(help="The bucket's region.")]
Include = Annotated[
    list[str] | None, Option(help="Only the files that match, such as '*.json'. Repeatable.")
]
Exclude = Annotated[list[str] | None, Option(help="Not the files that match. Repeatable.")]
Detach = Annotated[bool, Option("--detach", "-d", help="Start it, and do not wait for its end.")]
TransferId = Annotated[str, Argument(help="The transfer's id.")]

_DOING = {"import": "importing", "export": "exporting", "copy": "copying"}
_DONE = {"import": "Imported", "export": "Exported", "copy": "Copied"}
# So that a transfer that is refused half-way ends the command as an upload would.
_STATUS_OF_REASON = {"insufficient_funds": 402, "not_found": 404, "too_large": 413}
_INTERRUPTED = 130


def _place(text: str) -> tuple[str, str]:
    found = re.fullmatch(r"(?s)([\w.-]+)(?::(?!//)(.*))?", text)
    if not found:
        raise InputError("the first argument is the place in the volume, as NAME:/path")
    return found[1], found[2] or ""


@app.command("import")
def import_(
    where: Annotated[str, Argument(help="Where the files go, as NAME:/path.")],
    source: Annotated[
        str, Argument(help="https://…, s3://BUCKET/PREFIX, hf://OWNER/MODEL or hf://datasets/….")
    ],
    secrets: Secrets = None,
    endpoint: Endpoint = None,
    region: Region = None,
    sha256: Annotated[str | None, Option(help="The checksum that a URL's file must have.")] = None,
    include: Include = None,
    exclude: Exclude = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Have the server fetch a file, a bucket's folder, a model or a dataset into a volume.

    It uses no GPU. Run it again to fetch only what has changed.
    """
    name, path = _place(where)
    client = connect()
    transfer = client.transfers.start_import(
        name,
        path,
        source,
        secrets=secrets or (),
        endpoint=endpoint,
        region=region,
        sha256=sha256,
        include=include or (),
        exclude=exclude or (),
    )
    _see_through(client, transfer, detach, as_json)


@app.command()
def export(
    where: Annotated[str, Argument(help="What to export, as NAME:/path or JOB.outputs:/path.")],
    target: Annotated[str, Argument(help="s3://BUCKET/PREFIX.")],
    secrets: Secrets = None,
    endpoint: Endpoint = None,
    region: Region = None,
    snapshot: Annotated[str | None, Option(help="Export the volume as in this snapshot.")] = None,
    include: Include = None,
    exclude: Exclude = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Have the server write a volume's files to S3. Run it again to send only what has changed."""
    name, path = _place(where)
    client = connect()
    transfer = client.transfers.start_export(
        resolve_volume(client, name),
        path,
        target,
        secrets=secrets or (),
        endpoint=endpoint,
        region=region,
        snapshot=snapshot,
        include=include or (),
        exclude=exclude or (),
    )
    _see_through(client, transfer, detach, as_json)


def copy_inside(sources: Sequence[str], target: str, snapshot: str | None, as_json: bool) -> None:
    """`gardu volume cp` where both sides are on the platform. Its rule for folders holds here."""
    client, copies = connect(), []
    name, path = _place(target)
    for source in sources:
        keeps_name = not source.endswith(("/", "/.", ":", ":."))
        to = path + "/" * (len(sources) > 1)
        volume, _, inside = source.partition(":")
        whole = f"{resolve_volume(client, volume)}:{inside}"
        copy = client.transfers.start_import(
            name, to, whole, snapshot=snapshot, keep_folder_name=keeps_name
        )
        copies.append(_wait(client, copy))
        _require_success(copies[-1])
        if not as_json:
            print(plain(_summary(copies[-1])))
    if as_json:
        print_json(copies)


@transfers.command("ls")
def list_transfers(
    volume: Annotated[str | None, Argument(help="Only those into or out of this volume.")] = None,
    limit: Limit = 20,
    as_json: AsJson = False,
) -> None:
    """List the transfers, newest first."""
    show_list(
        connect().transfers.list(volume=volume, limit=limit),
        as_json,
        "id state source target done_bytes size_bytes why",
        size_bytes=lambda transfer: transfer.size_bytes or 0,
        why=lambda transfer: transfer.reason and transfer.reason.code,
    )


@transfers.command()
def follow(transfer_id: TransferId, as_json: AsJson = False) -> None:
    """Show a transfer's progress until it ends."""
    client = connect()
    _see_through(client, client.transfers.get(transfer_id), False, as_json)


@transfers.command()
def cancel(transfer_id: TransferId, as_json: AsJson = False) -> None:
    """Stop a transfer. The files that have arrived stay."""
    transfer = connect().transfers.cancel(transfer_id)
    text = "Cancelled." if transfer.state == "cancelled" else f"It has already {transfer.state}."
    show(transfer, as_json, text)


def _see_through(client: Client, transfer: VolumeTransfer, detach: bool, as_json: bool) -> None:
    if detach:
        show(transfer, as_json, transfer.id)
        tell(_how_to_go_on(transfer))
        return
    transfer = _wait(client, transfer)
    if as_json or transfer.state == "succeeded":
        show(transfer, as_json, _summary(transfer))
    _require_success(transfer)
    if transfer.skipped_links:
        tell(f"S3 has no links, so these were left out: {transfer.skipped_links}.")


def _wait(client: Client, transfer: VolumeTransfer) -> VolumeTransfer:
    try:
        with progress_bars() as bars:
            return client.transfers.wait(transfer.id, on_progress=_shower(bars))
    except KeyboardInterrupt:
        tell(f"The {transfer.kind} goes on. {_how_to_go_on(transfer)}")
        raise typer.Exit(_INTERRUPTED) from None


def _shower(bars: Callable[[str, int, int], None]) -> Callable[[VolumeTransfer], None]:
    told: set[str] = set()

    def show_progress(transfer: VolumeTransfer) -> None:
        if transfer.files is not None:
            bars(_DOING[transfer.kind], transfer.done_bytes, transfer.size_bytes or 0)
        if transfer.reason and not transfer.finished_at and transfer.reason.message not in told:
            told.add(transfer.reason.message)
            tell(f"{transfer.reason.message} Trying again.")

    return show_progress


def _how_to_go_on(transfer: VolumeTransfer) -> str:
    return (
        f"Follow it with 'gardu volume transfer follow {transfer.id}', "
        f"or stop it with 'gardu volume transfer cancel {transfer.id}'."
    )


def _summary(transfer: VolumeTransfer) -> str:
    count = transfer.done_files - transfer.skipped_links
    return (
        f"{_DONE[transfer.kind]} {count} file{'s' * (count != 1)}, "
        f"{format_bytes(transfer.done_bytes)}, to {transfer.target}. "
        f"{format_bytes(transfer.moved_bytes)} had to be moved."
    )


def _require_success(transfer: VolumeTransfer) -> None:
    if transfer.state == "cancelled":
        raise ApiError(409, "cancelled", f"the {transfer.kind} was cancelled")
    if transfer.state == "failed" and (reason := transfer.reason):
        raise ApiError(_STATUS_OF_REASON.get(reason.code, 409), reason.code, reason.message)
