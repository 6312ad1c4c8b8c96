"""The commands that work on the data as a whole. Each imports what it needs only when it runs."""

import os
from pathlib import Path
from typing import Annotated

import typer

from gardu.cli import extras
from gardu.cli.output import AsJson, show
from gardu.errors import InputError
from gardu.money import format_idr
from gardu.terminal import plain, tell
from gardu_server.app.cli import (
    ON_DATABASE,
    DatabaseUrl,
    DataDir,
    open_for_command,
    show_reconciliation,
)

OrgId = Annotated[str, typer.Argument(metavar="ORG", help="The organisation's id.")]


def register(app: typer.Typer, admin: typer.Typer) -> None:
    for command in (backup, restore, take_over, confirm, rotate_key, export_org, erase_org):
        admin.command(rich_help_panel=ON_DATABASE)(command)


def backup(
    folder: Annotated[Path, typer.Argument(help="A new one, or an earlier backup to refresh.")],
    files: Annotated[bool, typer.Option(help="Code, outputs, logs and volumes too.")] = True,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Copy the database as of one moment, and the files that it names. Jobs may go on."""
    with open_for_command(data_dir=data_dir, database_url=database_url) as platform:
        from gardu_server.ops.backup import backups

        made = backups.back_up(platform, folder.absolute(), with_files=files)
    show(made, as_json, f"Backed up {made.rows} rows and {made.files or 0} files to {folder}.")


def restore(
    folder: Annotated[Path, typer.Argument(help="A backup of this release or an earlier one.")],
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Fill a new database, SQLite or PostgreSQL, from a backup, and check its ledger."""
    extras.require("server")
    from gardu_server.ops.backup import access_holds, backups, recovery

    manifest = backups.read_manifest(folder)
    with open_for_command(migrate=True, data_dir=data_dir, database_url=database_url) as platform:
        report = backups.restore(platform, folder, manifest)
        warnings = recovery.warnings(platform)
        with platform.read() as tx:
            is_on_hold = bool(access_holds.listed(tx))
    tell(f"Restored the backup of {manifest.taken_at:%Y-%m-%d %H:%M:%S} UTC.")
    if manifest.files is None:
        tell("It has no files, so the servers need the store that it was made beside.")
    for warning in warnings:
        tell(warning)
    if is_on_hold:
        tell(
            "If the original's data folder has only been renamed, give it its name back and "
            "restore again, into another folder. Then nothing is on hold."
        )
    show_reconciliation(report, as_json)


def take_over(data_dir: DataDir = None, database_url: DatabaseUrl = None) -> None:
    """Put a restored, moved or promoted database in charge of machines, mail and files.

    Stop the original first. Machines that it started after the copy was made are ended.
    """
    with open_for_command(data_dir=data_dir, database_url=database_url) as platform:
        from gardu_server.core.recovery import timelines
        from gardu_server.ops.backup import recovery

        with platform.read() as tx:
            place = timelines.address(tx) or platform.settings.data_dir.resolve()
        recovery.take_over(platform)
        print(f"The database at {place} is in charge.")
        for warning in recovery.warnings(platform):
            tell(warning)


def confirm(
    ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ID]...", help="From the list. An organisation's means all of it."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Everything on hold.")] = False,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """List the keys, people and nodes that a restore has put on hold, or lift that hold."""
    if ids and everything:
        raise InputError("name ids or pass --all, not both")
    with open_for_command(data_dir=data_dir, database_url=database_url) as platform:
        from gardu_server.identity import accounts
        from gardu_server.ops.backup import access_holds, recovery

        recovery.check(platform, needs_store=False)
        with platform.write() as tx:
            if ids or everything:
                print(f"Confirmed {access_holds.confirm(tx, ids or None)}.")
            held = access_holds.listed(tx)
            org_names = accounts.org_names(tx, {one.org_id for one in held})
    for one in held:
        owner = f"{one.org_id} ({plain(org_names[one.org_id])})" if one.org_id else "platform"
        print(one.id, one.kind, owner, plain(one.name), sep="\t")
    if held:
        tell(f"{len(held)} on hold. Revoke and erase again what you had, then add ids or --all.")
    else:
        tell("Nothing is on hold.")


def rotate_key(data_dir: DataDir = None, database_url: DatabaseUrl = None) -> None:
    """Encrypt every secret again: with GARDU_ENCRYPTION_KEY's first key, or else a new one."""
    with open_for_command(data_dir=data_dir, database_url=database_url) as platform:
        from gardu_server.ops import key_rotation

        count = key_rotation.rotate_key(platform)
        print(f"Encrypted {count} values again.")
        if platform.settings.encryption_key:
            print("Only the first key is needed now. Keep the others with your older backups.")


def export_org(
    org_id: OrgId,
    file: Annotated[Path, typer.Argument(help="A zip file to make.")],
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Save all that is held about an organisation and its people, with its jobs' logs."""
    if file.exists():
        raise InputError(f"{file} exists; name a new file")
    with open_for_command(data_dir=data_dir, database_url=database_url) as platform:
        from gardu_server.ops import org_data

        with os.fdopen(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as made:
            try:
                rows = org_data.export(platform, org_id, made)
            except BaseException:
                file.unlink()
                raise
    print(f"Exported {rows} rows to {file}.")


def erase_org(
    org_id: OrgId,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Erase an organisation's personal data and files for good. Its accounting records stay."""
    with open_for_command(data_dir=data_dir, database_url=database_url) as platform:
        from gardu_server.identity import accounts
        from gardu_server.identity.permissions import SYSTEM, org_for_admin
        from gardu_server.ops import org_data

        with platform.read() as tx:
            name = accounts.org_name(tx, org_for_admin(tx, SYSTEM, org_id))
        if not yes:
            typer.confirm(f"Erase {plain(name)}? It cannot be undone", abort=True, err=True)
        balance_idr = org_data.erase(platform, org_id)
    print(f"Erased {org_id}. Its wallet still has {format_idr(balance_idr)}.")
