"""What a mirror's folder held when it last agreed with the volume, and what is yet to be fetched.

It is a SQLite file. On a shared mount every node opens the same one, and its lock orders them.
"""

import json
import secrets
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from gardu.files import tree
from gardu.models import Entry
from gardu_agent.errors import Abandoned
from gardu_agent.storage import transfers

_TABLES = (
    """CREATE TABLE IF NOT EXISTS saved (
        number INTEGER PRIMARY KEY AUTOINCREMENT, folder TEXT, name TEXT, is_folder INTEGER,
        signature TEXT, is_partial INTEGER, entry TEXT, UNIQUE (folder, name))""",
    "CREATE TABLE IF NOT EXISTS incoming (path TEXT PRIMARY KEY, lane TEXT, entry TEXT)",
    "CREATE INDEX IF NOT EXISTS incoming_by_lane ON incoming (lane, path)",
    "CREATE TABLE IF NOT EXISTS state (writer TEXT, timeline TEXT, version INTEGER)",
)
_PATH = "CASE folder WHEN '' THEN name ELSE folder || '/' || name END"
_IS_BELOW = "(folder = :path OR (folder > :path || '/' AND folder < :path || '0'))"
# A large file never holds up a small one, since each lane has its own thread and lock.
REMOVALS, SMALL, LARGE = "removals", "small", "large"
_LARGE_BYTES = 64 * 2**20


def lane_of(size_bytes: int) -> str:
    return LARGE if size_bytes > _LARGE_BYTES else SMALL


class Saved(NamedTuple):
    entry: Entry
    signature: str  # Of the local file that had this content.
    is_partial: bool = False  # It was saved while it was open, and never whole.


class State(NamedTuple):
    writer: str  # The mirror's id at the server.
    timeline: str | None
    version: int  # Of the volume, up to which every change is either applied or `incoming`.


class Index:
    def __init__(self, folder: Path, give_up: threading.Event) -> None:
        self._folder, self._give_up = folder, give_up
        self._file = folder / "index.sqlite"
        self._database: sqlite3.Connection | None = None
        self._turn = threading.RLock()

    def close(self) -> None:
        with self._turn:
            if self._database:
                self._database.close()
            self._database = None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Every exchange with the server that the index must agree with happens inside one."""
        with self._turn:
            self._run("BEGIN IMMEDIATE")
            try:
                yield
                self._run("COMMIT")
            except BaseException:
                self._connection().rollback()
                raise

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """So that two nodes of a mount do not move the same bytes."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        with (self._folder / f"{name}.lock").open("a") as file:
            transfers.wait_for_lock(file.fileno(), self._give_up)
            yield

    def state(self) -> State:
        if not (rows := self._run("SELECT * FROM state")):
            self.set_state(State(secrets.token_hex(8), None, 0))
            return self.state()
        return State(*rows[0])

    def timeline(self) -> str | None:
        """Unlike `state`, it makes no index."""
        rows = self._read("SELECT timeline FROM state")
        return rows[0][0] if rows else None

    def set_state(self, state: State) -> None:
        self._run(
            "INSERT OR REPLACE INTO state (rowid, writer, timeline, version) VALUES (1, ?, ?, ?)",
            state,
        )

    def forget_everything(self) -> None:
        for table in "saved", "incoming", "state":
            self._run(f"DELETE FROM {table}")

    def get(self, path: str) -> Saved | None:
        query = "SELECT entry, signature, is_partial FROM saved WHERE folder = ? AND name = ?"
        for entry, signature, is_partial in self._read(query, _split(path)):
            return Saved(Entry(*json.loads(entry)), signature, bool(is_partial))
        return None

    def signatures_in(self, folder: str, names: Sequence[str]) -> dict[str, str]:
        """That of a partial file matches nothing, since it has yet to be seen closed."""
        query = "SELECT name, CASE WHEN is_partial THEN '' ELSE signature END FROM saved "
        query += f"WHERE folder = ? AND name IN ({','.join('?' * len(names))})"
        return dict(self._read(query, [folder, *names]))

    def count_in(self, folder: str) -> int:
        rows = self._read("SELECT count(*) FROM saved WHERE folder = ?", [folder])
        return rows[0][0] if rows else 0

    def names_in(self, folder: str) -> Iterator[str]:
        query, last = (
            "SELECT name FROM saved WHERE folder = ? AND name > ? ORDER BY name LIMIT 1000",
            "",
        )
        while rows := self._read(query, [folder, last]):
            yield from (name for (name,) in rows)
            last = rows[-1][0]

    def deepest_below(self, path: str, limit: int) -> list[Entry]:
        """What a folder holds comes before the folder."""
        query = (
            "SELECT entry FROM saved WHERE folder > ? AND folder < ? ORDER BY folder DESC LIMIT ?"
        )
        rows = self._read(query, [f"{path}/", f"{path}0", limit])
        rows = rows or self._read("SELECT entry FROM saved WHERE folder = ? LIMIT ?", [path, limit])
        return [Entry(*json.loads(entry)) for (entry,) in rows]

    def folders_after(self, number: int | None) -> tuple[list[str], int]:
        """Those that have been recorded since, and the number to ask with next."""
        rows = self._read("SELECT coalesce(max(number), 0) FROM saved")
        last = rows[0][0] if rows else 0
        query = f"SELECT {_PATH} FROM saved WHERE number > ? AND number <= ? AND is_folder"
        return [
            path for (path,) in self._read(query, [last if number is None else number, last])
        ], last

    def record(self, saved: Saved) -> None:
        entry = saved.entry
        facts = entry.kind == tree.FOLDER, saved.signature, saved.is_partial, json.dumps(entry)
        statement = "INSERT OR REPLACE INTO saved VALUES (NULL, ?, ?, ?, ?, ?, ?)"
        self._run(statement, [*_split(entry.path), *facts])

    def forget(self, path: str) -> None:
        """With all that is below it."""
        self._run("DELETE FROM saved WHERE folder = ? AND name = ?", _split(path))
        self._run(f"DELETE FROM saved WHERE {_IS_BELOW}", {"path": path})

    def expect(self, path: str, entry: Entry | None) -> None:
        """None is a removal."""
        facts = (lane_of(entry.size_bytes), json.dumps(entry)) if entry else (REMOVALS, None)
        self._run("INSERT OR REPLACE INTO incoming VALUES (?, ?, ?)", [path, *facts])

    def expect_removal_of_all(self, within: str) -> None:
        """Before a whole listing, which then brings back those that are still there."""
        self._run("DELETE FROM incoming")
        statement = f"INSERT INTO incoming SELECT {_PATH}, :lane, NULL FROM saved"
        statement += f" WHERE {_IS_BELOW}" if within else ""
        self._run(statement, {"lane": REMOVALS, "path": within})

    def stop_expecting(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._run("DELETE FROM incoming WHERE path = ?", [path])

    def incoming(self, lane: str, limit: int) -> list[tuple[str, Entry | None]]:
        """In an order in which they can be applied."""
        order = "DESC" if lane == REMOVALS else "ASC"
        query = f"SELECT path, entry FROM incoming WHERE lane = ? ORDER BY path {order} LIMIT ?"
        rows = self._read(query, [lane, limit])
        return [(path, entry and Entry(*json.loads(entry))) for path, entry in rows]

    def is_expected(self, path: str, entry: Entry | None) -> bool:
        rows = self._run("SELECT entry FROM incoming WHERE path = ?", [path])
        return rows == [(entry and json.dumps(entry),)]

    def _read(self, query: str, values: Any = ()) -> list[Any]:
        """Most jobs write no file, and need no index."""
        return self._run(query, values) if self._database or self._file.exists() else []

    def _run(self, statement: str, values: Any = ()) -> list[Any]:
        with self._turn:
            return self._patiently(self._connection(), statement, values)

    def _patiently(
        self, database: sqlite3.Connection, statement: str, values: Any = ()
    ) -> list[Any]:
        while True:
            try:
                return database.execute(statement, values).fetchall()
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise OSError(0, f"the node's record of the files: {error}") from None
            if self._give_up.is_set():
                raise Abandoned

    def _connection(self) -> sqlite3.Connection:
        if self._database is None:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            database = sqlite3.connect(self._file, 1, isolation_level=None, check_same_thread=False)
            if not self._patiently(database, "SELECT 1 FROM sqlite_master WHERE name = 'state'"):
                for statement in "BEGIN IMMEDIATE", *_TABLES, "COMMIT":
                    self._patiently(database, statement)
            self._database = database
        return self._database


def _split(path: str) -> tuple[str, str]:
    folder, _, name = path.rpartition("/")
    return folder, name
