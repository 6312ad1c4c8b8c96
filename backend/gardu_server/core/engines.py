"""Opens SQLite or PostgreSQL. The two differ here and nowhere else."""

import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Engine, create_engine, event
from sqlalchemy.dialects import postgresql, sqlite

from gardu_server.core.settings import Settings
from gardu_server.core.tables import Table


@dataclass(frozen=True)
class Engines:
    writer: Engine
    reader: Engine  # Sees one snapshot for its whole transaction.
    write_turn: AbstractContextManager[Any]

    def insert_if_absent(self, table: type[Table]) -> postgresql.Insert | sqlite.Insert:
        if self.writer.name == "sqlite":
            return sqlite.insert(table).on_conflict_do_nothing()
        return postgresql.insert(table).on_conflict_do_nothing()


def open_engines(settings: Settings) -> Engines:
    url = settings.database_url or f"sqlite:///{settings.data_dir.resolve() / 'gardu.db'}"
    return _open_sqlite(url) if url.startswith("sqlite") else _open_postgresql(url)


def _open_postgresql(url: str) -> Engines:
    engine = create_engine(
        url,
        pool_size=10,
        max_overflow=10,
        pool_pre_ping=True,
        hide_parameters=True,
        connect_args={"connect_timeout": 5},
    )

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        # Compiling a report's query takes as long as running it on a million rows.
        connection.execute("SET jit = off")
        connection.commit()

    reader = engine.execution_options(isolation_level="REPEATABLE READ")
    return Engines(engine, reader, nullcontext())


def _open_sqlite(url: str) -> Engines:
    engine = create_engine(
        url, pool_size=16, max_overflow=-1, hide_parameters=True, connect_args={"timeout": 30}
    )

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.isolation_level = None
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
            connection.execute(f"PRAGMA {pragma}")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        reads_only = connection.get_execution_options().get("reads_only")
        connection.exec_driver_sql("BEGIN" if reads_only else "BEGIN IMMEDIATE")

    # SQLite's own wait for its write lock polls with sleeps; a mutex hands over at once.
    return Engines(engine, engine.execution_options(reads_only=True), threading.Lock())
