"""Opens SQLite or PostgreSQL. The two differ here and nowhere else."""

import select
import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

from sqlalchemy import Connection, Engine, Insert, create_engine, event
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DisconnectionError

from gardu_server.core.settings import Settings


@dataclass(frozen=True)
class Engines:
    writer: Engine
    reader: Engine  # Sees one snapshot for its whole transaction.
    write_turn: AbstractContextManager[Any]


@cache
def insert_if_absent(database: str, table: Any) -> Insert:
    insert = sqlite.insert if database == "sqlite" else postgresql.insert
    return insert(table.__table__).inline().on_conflict_do_nothing()


def open_engines(settings: Settings) -> Engines:
    url = settings.database_url or f"sqlite:///{settings.data_dir.resolve() / 'gardu.db'}"
    if url.startswith("sqlite"):
        return _open_sqlite(url)
    return Engines(_pool(url, reads_only=False), _pool(url, reads_only=True), nullcontext())


def _pool(url: str, *, reads_only: bool) -> Engine:
    engine = create_engine(
        url,
        pool_size=8,
        max_overflow=4,
        pool_use_lifo=True,
        isolation_level="REPEATABLE READ" if reads_only else "READ COMMITTED",
        hide_parameters=True,
        connect_args={"connect_timeout": 5, "keepalives_idle": 30, "tcp_user_timeout": 60_000},
    )

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        # Compiling a report's query takes as long as running it on a million rows.
        connection.execute("SET jit = off")
        connection.commit()
        connection.read_only = reads_only

    @event.listens_for(engine, "checkout")
    def require_open(connection: Any, *_: object) -> None:
        """An idle connection has nothing to read unless it was closed. A ping costs a trip."""
        poll = select.poll()
        poll.register(connection.fileno(), select.POLLIN)
        if poll.poll(0):
            raise DisconnectionError

    return engine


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
