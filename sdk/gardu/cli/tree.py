"""The tree of commands."""

import os
from importlib import import_module
from typing import Annotated

import typer
from typer import Option

# These modules import only Typer until one of their commands runs, so they load without extras.
_SERVICE_COMMANDS = (
    "gardu_server.app.cli",
    "gardu_server.app.data_cli",
    "gardu_worker.cli",
    "gardu_agent.cli",
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"gardu {version('gardu')}")
        raise typer.Exit


def build(command: str | None = None) -> typer.Typer:
    """Given the command that is to run, it may leave out others, which take time to load."""
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)

    @app.callback()
    def gardu(
        version: Annotated[
            bool, Option("--version", callback=_show_version, help="Print the version.")
        ] = False,
    ) -> None:
        """Run GPU jobs and pay by the second, in Rupiah."""

    if command == "agent":  # It runs for months, and must not hold the server in memory.
        import_module("gardu_agent.cli").register(app, app)
    elif command in ("ps", "show", "logs", "cancel"):  # Scripts call these in loops.
        # Pydantic would read the metadata of every installed package to look for plugins.
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
        from gardu.cli import jobs

        app.add_typer(jobs.app)
    elif command in ("exec", "ssh", "ssh-proxy"):
        from gardu.cli import access

        app.add_typer(access.app)
    elif command == "run":
        from gardu.cli import run

        app.add_typer(run.app)
    else:
        _add_all(app)
        # Typer reads the signature of every command that it is given, before it runs one.
        groups = [group for group in app.registered_groups if command and group.name == command]
        if groups:
            app.registered_groups, app.registered_commands = groups, []
    return app


def _add_all(app: typer.Typer) -> None:
    from gardu.cli import (
        access,
        account,
        admin,
        billing,
        compare,
        dev,
        endpoints,
        finance,
        fleet,
        jobs,
        network,
        notebook,
        plan,
        recipes,
        reservations,
        run,
        schedules,
        secrets,
        stacks,
        storage,
        top,
        volumes,
        webhooks,
    )

    admin_app = typer.Typer(no_args_is_help=True, help="Operate the platform, with an admin key.")
    admin_app.add_typer(admin.app)
    admin_app.add_typer(finance.app)
    admin_app.add_typer(fleet.app)
    admin_app.add_typer(network.admin)
    admin_app.add_typer(storage.admin)
    admin_app.add_typer(reservations.admin, name="reservation")
    admin_app.add_typer(endpoints.admin, name="model")
    app.add_typer(reservations.app, name="reservation")
    app.add_typer(schedules.app, name="schedule")
    app.add_typer(billing.top_ups, name="top-up")
    app.add_typer(billing.app, name="billing")
    app.add_typer(billing.budgets, name="budget")
    app.add_typer(webhooks.app, name="webhook")
    app.add_typer(secrets.app, name="secret")
    app.add_typer(volumes.app, name="volume")
    app.add_typer(storage.app, name="storage")
    for commands in plan, run, dev, notebook, jobs, compare, access, stacks, top, recipes:
        app.add_typer(commands.app)
    app.add_typer(endpoints.top)
    app.add_typer(account.app)
    app.add_typer(network.app)
    for module in _SERVICE_COMMANDS:
        import_module(module).register(app, admin_app)
    app.add_typer(admin_app, name="admin")
