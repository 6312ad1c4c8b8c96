"""The handle that every service gets: settings, the clock and transactions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, TypeVar, cast

from anyio import to_thread
from sqlalchemy import Connection, CursorResult, Engine, Executable, insert
from sqlalchemy.orm import Session

from gardu_server.core.bus import Bus, RedisBus
from gardu_server.core.engines import insert_if_absent, open_engines
from gardu_server.core.settings import Settings
from gardu_server.core.tables import Table

Clock = Callable[[], datetime]
_Row = dict[str, Any]
_Answer = TypeVar("_Answer")
_insert_into = cache(insert)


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
        self._appended: dict[type[Table], list[_Row]] = {}
        self._answers: dict[object, object] = {}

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

    def append(self, table: type[Table], **values: Any) -> None:
        """Add a row that never changes, and so needs no object. The next flush writes it last."""
        self._appended.setdefault(table, []).append(values)

    def once(self, query: Callable[["Tx", str], _Answer], subject_id: str) -> _Answer:
        """For what each job of a batch asks, and the transaction itself does not change."""
        if (query, subject_id) not in self._answers:
            self._answers[query, subject_id] = query(self, subject_id)
        return cast(_Answer, self._answers[query, subject_id])

    def flush(self, objects: Sequence[Any] | None = None) -> None:
        super().flush(objects)
        while self._appended:
            table, rows = self._appended.popitem()
            self.connection().execute(_insert_into(table), rows)

    def commit(self) -> None:
        self.flush()  # The session would not, if it has no object to write.
        super().commit()

    def rollback(self) -> None:
        self._appended.clear()
        self._answers.clear()
        super().rollback()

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

    async def write_async(self, change: Callable[..., _Answer], *arguments: object) -> _Answer:
        """Write from a coroutine."""

        def run() -> _Answer:
            with self.write() as tx:
                return change(tx, *arguments)

        return await to_thread.run_sync(run)

    def close(self) -> None:
        self.bus.close()
        self.engines.writer.dispose()
        self.engines.reader.dispose()
