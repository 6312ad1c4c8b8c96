"""The server's commands. Each imports what it needs only when it runs."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gardu.cli import extras
from gardu.cli.output import AsJson, print_json
from gardu.cli.views import show_new_key
from gardu.client.customer import Client
from gardu.errors import InputError
from gardu.terminal import tell
from gardu_server.core.process import idle_until, stop_requests, tune_the_interpreter
from gardu_server.jobs.scheduling.simulator.cli import simulate

if TYPE_CHECKING:
    from gardu.models import BooksReport
    from gardu_server.core.platform import Platform

PANEL, ON_DATABASE = "Run the platform", "On the database"
DataDir = Annotated[Path | None, typer.Option(help="Holds uploads, outputs and SQLite.")]
DatabaseUrl = Annotated[str | None, typer.Option(help="PostgreSQL, in place of SQLite.")]
RedisUrl = Annotated[str | None, typer.Option(help="Carries tasks and wake-ups.")]


def register(app: typer.Typer, admin: typer.Typer) -> None:
    for service in (api, metering):
        app.command(rich_help_panel=PANEL)(service)
    for command in (migrate, bootstrap, sign_in_link, check_books):
        admin.command(rich_help_panel=ON_DATABASE)(command)
    admin.command(rich_help_panel="With no server")(simulate)


@contextmanager
def open_for_command(
    *, migrate: bool = False, needs_redis: bool = False, is_service: bool = False, **flags: object
) -> Iterator["Platform"]:
    extras.require("server")
    tune_the_interpreter()
    from gardu import service_log
    from gardu_server.core.settings import load_settings
    from gardu_server.ops.schema import open_platform

    settings = load_settings(**flags)
    if needs_redis and not settings.redis_url:
        raise InputError("separate processes need Redis; set GARDU_REDIS_URL, or use 'gardu up'")
    service_log.configure(
        settings.log_level, settings.log_format or (None if is_service else "text")
    )
    with closing(open_platform(settings, migrate=migrate)) as platform:
        yield platform


def api(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8470,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
    redis_url: RedisUrl = None,
) -> None:
    """Serve the REST API and the agents' connections."""
    with open_for_command(
        needs_redis=True,
        is_service=True,
        data_dir=data_dir,
        database_url=database_url,
        redis_url=redis_url,
    ) as platform:
        from gardu_server.app.server import listen, running_api
        from gardu_server.ops.backup import recovery
        from gardu_server.ops.monitoring import Gauges, listening
        from gardu_server.ops.schema import prepare_data_dir

        prepare_data_dir(platform.settings.data_dir)
        with (
            stop_requests() as stop,
            recovery.watching(platform),
            listen(host, port) as listener,
            running_api(platform, listener),
            listening(platform.settings, Gauges(platform)),
        ):
            idle_until(stop, f"the API is listening on {host}:{listener.getsockname()[1]}")


def metering(
    data_dir: DataDir = None, database_url: DatabaseUrl = None, redis_url: RedisUrl = None
) -> None:
    """Record and charge running jobs, and stop those that reach a limit."""
    with open_for_command(
        is_service=True, data_dir=data_dir, database_url=database_url, redis_url=redis_url
    ) as platform:
        from gardu_server.app import accounting as service
        from gardu_server.ops.backup import recovery
        from gardu_server.ops.monitoring import listening

        with (
            stop_requests() as stop,
            recovery.watching(platform, needs_store=False),
            service.running(platform),
            listening(platform.settings),
        ):
            idle_until(stop, "metering is running")


def migrate(data_dir: DataDir = None, database_url: DatabaseUrl = None) -> None:
    """Make the schema, or bring it up to date."""
    with open_for_command(migrate=True, data_dir=data_dir, database_url=database_url):
        tell("The schema is up to date.")


def bootstrap(
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
    force: Annotated[bool, typer.Option("--force", help="Even if an admin exists.")] = False,
    as_json: AsJson = False,
) -> None:
    """Make the first platform admin, and print its key."""
    with open_for_command(migrate=True, data_dir=data_dir, database_url=database_url) as platform:
        from gardu_server.identity import keys

        with platform.write() as tx:
            key = keys.bootstrap(tx, force=force)
    show_new_key(key, as_json)


def sign_in_link(
    email: Annotated[str, typer.Argument(help="The person's email address.")],
    admin: Annotated[bool, typer.Option("--admin", help="Make them a platform admin.")] = False,
    drop_totp: Annotated[bool, typer.Option("--drop-totp", help="For a lost phone.")] = False,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Print a link that signs this person in to the dashboard, once, within an hour."""
    with open_for_command(data_dir=data_dir, database_url=database_url) as platform:
        from gardu_server.identity.login import links, sign_in

        with platform.write() as tx:
            token = sign_in.operators_link_by_email(tx, email, as_admin=admin, drops_totp=drop_totp)
        site = platform.settings.public_url
        print(links.url_of(platform.settings, token) if site else f"/link/{token}")
        if not site:
            tell("GARDU_PUBLIC_URL is not set, so put the server's address before it.")


def check_books(
    data_dir: DataDir = None, database_url: DatabaseUrl = None, as_json: AsJson = False
) -> None:
    """Recompute every balance and charge from the records; exit 1 on a difference.

    It reads the database if one is named, here or in the environment, and else asks the API.
    """
    if data_dir or database_url or any(map(os.getenv, ("GARDU_DATA_DIR", "GARDU_DATABASE_URL"))):
        with open_for_command(data_dir=data_dir, database_url=database_url) as platform:
            from gardu_server.identity.permissions import SYSTEM
            from gardu_server.ops import reconciliation

            with platform.read() as tx:
                report = reconciliation.check(tx, SYSTEM)
    else:
        with Client() as client:
            report = client.admin.check_books()
    show_reconciliation(report, as_json)


def show_reconciliation(report: "BooksReport", as_json: bool) -> None:
    if as_json:
        print_json(report)
    else:
        verdict = f"{len(report.differences)} differences" if report.differences else "all add up"
        checked = f"{report.wallets} wallets, {report.entries} entries, {report.attempts} attempts"
        print(*report.differences, f"Checked {checked}: {verdict}.", sep="\n")
    raise typer.Exit(1 if report.differences else 0)
