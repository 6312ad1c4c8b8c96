"""Opens and migrates the database and its data folder, and knows every table."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, MetaData, Table
from sqlalchemy.exc import OperationalError

import gardu_migrations
import gardu_server
from gardu.errors import GarduError
from gardu_server.core import tables
from gardu_server.core.platform import Platform
from gardu_server.core.settings import Settings
from gardu_server.ops.journal_store import JournalingPlatform

_OTHER_TABLE_MODULES = (
    "core.leases",
    "core.outbox",
    "core.recovery.journal",
    "core.recovery.timelines",
    "core.recovery.unconfirmed",
    "identity.idempotency",
)
_MIGRATION_LOCK = 0x6761726475


@cache
def metadata() -> MetaData:
    """Every table: those in each package's `models.py`, and a few that stand beside their code."""
    root = Path(gardu_server.__file__).parent
    found = [path.relative_to(root).with_suffix("").parts for path in root.rglob("models.py")]
    for module in (*map(".".join, found), *_OTHER_TABLE_MODULES):
        import_module(f"gardu_server.{module}")
    return tables.Table.metadata


def table(name: str) -> Table:
    return metadata().tables[name]


def alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection, "metadata": metadata()})
    folder = str(Path(gardu_migrations.__file__).parent)
    config.set_main_option("script_location", folder.replace("%", "%%"))
    return config


def open_platform(settings: Settings, *, migrate: bool = False) -> Platform:
    """Connect, and make sure that the database has this version's schema."""
    if migrate and not settings.database_url:
        prepare_data_dir(settings.data_dir)
    elif not settings.database_url and not (settings.data_dir / "gardu.db").exists():
        raise GarduError(
            f"there is no database in {settings.data_dir}; name one with --data-dir or "
            "--database-url, or make one with 'gardu admin migrate'"
        )
    platform = JournalingPlatform(settings)
    try:
        with platform.write() as tx:
            _check_version(tx.connection(), migrate)
    except OperationalError as error:
        platform.close()
        raise GarduError(f"cannot open the database: {error.orig}") from None
    return platform


def prepare_data_dir(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    # Keeps keys out of git, and out of the upload of a job that is run from the folder above.
    if not any(folder.iterdir()):
        (folder / ".gitignore").write_text("*\n")


@contextmanager
def locked_folder(folder: Path, refusal: str) -> Iterator[None]:
    """Keep other processes out of it, or raise at once if one has it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise GarduError(refusal) from None
    else:
        yield
    finally:
        os.close(descriptor)


def _check_version(connection: Connection, migrate: bool) -> None:
    if migrate and connection.dialect.name == "postgresql":
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
    config = alembic_config(connection)
    scripts = ScriptDirectory.from_config(config)
    current = MigrationContext.configure(connection).get_current_revision()
    if current == scripts.get_current_head():
        return
    if current and current not in {script.revision for script in scripts.walk_revisions()}:
        raise GarduError("the database was written by a newer Gardu; upgrade this one")
    if not migrate:
        raise GarduError("the database's schema is out of date; run 'gardu admin migrate'")
    command.upgrade(config, "head")
