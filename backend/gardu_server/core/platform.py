"""The handle that every service gets: settings, the clock and transactions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from anyio import to_thread
from sqlalchemy import Connection, CursorResult, Engine, Executable
from sqlalchemy.orm import Session

from gardu_server.core.bus import Bus, RedisBus
from gardu_server.core.engines import insert_if_absent, open_engines
from gardu_server.core.settings import Settings
from gardu_server.core.tables import Table

Clock = Callable[[], datetime]
_Row = dict[str, Any]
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
        self.after_commit: list[Callable[[], object]] = []  # Log lines, counts and the journal.
        self._kept: list[Table] = []

    @property
    def now(self) -> datetime:
        return self.platform.clock()

    def wake(self, *topics: str) -> None:
        self.topics.update(topics)

    def keep(self, rows: Iterable[Table]) -> None:
        """The session holds objects only weakly. `get` finds these again without a query."""
        self._kept += rows

    def rows(self, query: Executable, values: _Row | None = None) -> CursorResult[*tuple[Any, ...]]:
        """Run a SELECT of columns with Core, which takes half as long as through the ORM."""
        return self._flushed_for(query).execute(query, values)

    def change(self, statement: Executable, values: _Row | Sequence[_Row] | None = None) -> int:
        """Run an UPDATE, INSERT or DELETE, and return how many rows it touched."""
        connection, options = self._flushed_for(statement), {"preserve_rowcount": True}
        return connection.execute(statement, values, execution_options=options).rowcount

    def insert_if_absent(self, table: type[Table], **values: Any) -> bool:
        """The unique index settles a race; reading first would not."""
        statement = insert_if_absent(self.platform.engines.writer.name, table)
        return self.change(statement, values) == 1

    def _flushed_for(self, statement: Executable) -> Connection:
        if statement.get_execution_options().get("autoflush", True):
            self.flush()
        return self.connection()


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

    def cached(self, name: str, lifetime: timedelta, compute: Callable[[], float]) -> float:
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
            tx.commit()
        if self.send_task:
            for task, subject_id in tx.tasks:
                self.send_task(task, subject_id)
        if tx.topics:
            self.bus.publish(tx.topics)
        for note in tx.after_commit:
            note()

    async def read_async(self, query: Callable[..., _Answer], *arguments: object) -> _Answer:
        """Read from a coroutine."""

        def run() -> _Answer:
            with self.read() as tx:
                return query(tx, *arguments)

        return await to_thread.run_sync(run)

    def close(self) -> None:
        self.bus.close()
        self.engines.writer.dispose()
        self.engines.reader.dispose()
