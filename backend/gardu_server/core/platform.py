"""The handle that every service gets: settings, the clock and transactions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from itertools import chain
from typing import Any, TypeVar

from anyio import to_thread
from sqlalchemy import Connection, Engine, Executable
from sqlalchemy.orm import Session

from gardu_server.core import quick
from gardu_server.core.bus import Bus, RedisBus
from gardu_server.core.engines import open_engines
from gardu_server.core.quick import Quick
from gardu_server.core.settings import Settings
from gardu_server.core.tables import Table, depth

Clock = Callable[[], datetime]
_Answer = TypeVar("_Answer")


class Tx(Session):
    """One transaction. What it wakes or sends happens only after it has committed."""

    def __init__(self, platform: "Platform", engine: Engine) -> None:
        super().__init__(engine, expire_on_commit=False)
        self.platform = platform
        self.settings = platform.settings
        self.locked_orgs: set[str] = set()
        self.topics: set[str] = set()
        self.tasks: list[tuple[str, str]] = []
        self.afterwards: list[Callable[[], object]] = []  # Log lines, counts and the journal.
        self._appended: dict[type[Table], list[dict[str, Any]]] = {}
        self._kept: list[object] = []
        self._known: dict[tuple[Quick, str], list[Any]] = {}
        self._connection: Connection | None = None

    @property
    def now(self) -> datetime:
        return self.platform.clock()

    def wake(self, *topics: str) -> None:
        self.topics.update(topics)

    def change(self, statement: Executable, values: dict[str, Any] | None = None) -> int:
        """Run an UPDATE, INSERT or DELETE, and return how many rows it touched."""
        self.flush()
        self.forget()
        options = {"preserve_rowcount": True}
        return self.connection().execute(statement, values, execution_options=options).rowcount

    def insert_if_absent(self, table: type[Table], **values: Any) -> bool:
        """The unique index settles a race; reading first would not."""
        statement = self.platform.engines.insert_if_absent(table)
        if table.__table__.foreign_keys:
            self.flush()
        return self.run(statement, **quick.with_defaults(table, values)) == 1

    def rows(self, query: Quick, **values: Any) -> list[Any]:
        """Named tuples."""
        connection = self._ready_for(query)
        if not query.is_steady:
            return query.rows(connection, values)
        # The time moves on between two askings, though not so as to matter.
        key = query, repr([value for value in values.values() if type(value) is not datetime])
        if key not in self._known:
            self._known[key] = query.rows(connection, values)
        return self._known[key]

    def run(self, change: Quick, **values: Any) -> int:
        connection = self._ready_for(change)
        self.forget(change.tables)
        return change.run(connection, [values])

    def load(self, query: Quick, **values: Any) -> Sequence[Any]:
        """Objects, which the session then keeps, so that `get` need not read them again."""
        self._ready_for(query)
        with self.no_autoflush:
            found = self.scalars(query.statement, values).unique().all()
        self._kept += found
        return found

    def append(self, table: type[Table], **values: Any) -> None:
        """Insert a row that needs no object. It is written after the rows that it refers to."""
        self._appended.setdefault(table, []).append(quick.with_defaults(table, values))

    def append_copy(self, row: Table) -> None:
        """Insert an object as it is now. The session never holds it, so later changes are lost."""
        self.append(type(row), **{k: value for k, value in vars(row).items() if k[0] != "_"})

    def flush(self, objects: Sequence[Any] | None = None) -> None:
        self.forget(self._pending_tables())
        super().flush(objects)
        appended, self._appended = self._appended, {}
        for table in sorted(appended, key=lambda kind: depth(kind.__table__)):
            quick.insertion(table).run(self.connection(), appended[table])

    def forget(self, tables: set[str] | None = None) -> None:
        """Steady queries of these tables, or of all, are to be read again."""
        for key in [key for key in self._known if tables is None or key[0].tables & tables]:
            del self._known[key]

    def _ready_for(self, statement: Quick) -> Connection:
        """Write what is pending only if the statement could tell, so that changes go together."""
        if statement.tables & self._pending_tables():
            self.flush()
        if self._connection is None or self._connection.closed:
            self._connection = self.connection()
        return self._connection

    def _pending_tables(self) -> set[str]:
        # What `new`, `deleted` and `dirty` hold, without the cost of building them.
        states = chain(self._new, self._deleted, self.identity_map._modified)
        return {kind.__tablename__ for kind in chain(self._appended, [s.class_ for s in states])}


class Platform:
    def __init__(self, settings: Settings, clock: Clock = lambda: datetime.now(UTC)) -> None:
        self.settings = settings
        self.clock = clock
        self.engines = open_engines(settings)
        self.bus = RedisBus(settings.redis_url) if settings.redis_url else Bus()
        self._figures: dict[str, tuple[datetime, float]] = {}
        # Set in a process that has Celery. Elsewhere, tasks wait in the outbox for the reconciler.
        self.send_task: Callable[[str, str], None] | None = None
        # False while this process cannot tell from its store that the database is the latest.
        self.has_journal = True

    def remembered(self, name: str, lifetime: timedelta, compute: Callable[[], float]) -> float:
        """A figure that is slow to work out and may be a little old."""
        now = self.clock()
        if name not in self._figures or self._figures[name][0] <= now:
            self._figures[name] = (now + lifetime, compute())
        return self._figures[name][1]

    @contextmanager
    def read(self) -> Iterator[Tx]:
        with Tx(self, self.engines.reader) as tx:
            yield tx
            # After a rollback psycopg forgets what it has prepared. That transaction is read-only.
            if self.engines.reader.name == "postgresql" and tx.in_transaction() and tx.is_active:
                tx.connection().commit()

    @contextmanager
    def write(self) -> Iterator[Tx]:
        with self.engines.write_turn, Tx(self, self.engines.writer) as tx:
            yield tx
            tx.flush()
            tx.commit()
        if self.send_task:
            for task, subject_id in tx.tasks:
                self.send_task(task, subject_id)
        if tx.topics:
            self.bus.publish(tx.topics)
        for note in tx.afterwards:
            note()

    async def ask(self, query: Callable[..., _Answer], *arguments: object) -> _Answer:
        """Read from a coroutine."""

        def run() -> _Answer:
            with self.read() as tx:
                return query(tx, *arguments)

        return await to_thread.run_sync(run)

    def close(self) -> None:
        self.bus.close()
        self.engines.writer.dispose()
        self.engines.reader.dispose()
