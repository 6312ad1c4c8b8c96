"""Statements that every job passes through, compiled once and run on the driver's own cursor.

SQLAlchemy still writes the SQL and converts the values. Its work around each execution costs ten
times what the database's does, and a job takes about sixty. Anything else uses the session.
"""

from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import ClauseElement, Connection, Dialect, Select, Table, insert
from sqlalchemy.exc import DBAPIError
from sqlalchemy.sql import visitors
from sqlalchemy.sql.compiler import SQLCompiler

_Convert = Callable[[Any], Any] | None
_Values = Mapping[str, Any]


class _Slot(NamedTuple):
    """Stands for a parameter, or for one item of a list, while the statement is compiled."""

    name: str
    place: int | None = None


class _Plan:
    def __init__(self, statement: ClauseElement, dialect: Dialect, sample: _Values) -> None:
        is_insert = getattr(statement, "is_insert", False)
        compiled = statement.compile(dialect=dialect, column_keys=[*sample] if is_insert else None)
        assert isinstance(compiled, SQLCompiler)
        slots = {
            name: [_Slot(name, place) for place in range(len(value))]
            if compiled.binds[name].expanding
            else _Slot(name)
            for name, value in sample.items()
        }
        state = compiled.construct_expanded_state(slots, escape_names=False)
        origins = {new: old for old, news in state.parameter_expansion.items() for new in news}
        self.sql, self._is_positional = state.statement, dialect.positional
        self._names = list(state.positiontup or () if dialect.positional else state.parameters)
        self._sources: list[tuple[Any, _Convert]] = []
        for name in self._names:
            kind = compiled.binds[origins.get(name, name)].type.dialect_impl(dialect)
            self._sources.append((state.parameters[name], kind.bind_processor(dialect)))
        self.readers: list[tuple[int, Callable[[Any], Any]]] | None = None

    def arguments(self, values: _Values) -> Sequence[Any] | _Values:
        found = []
        for value, convert in self._sources:
            if type(value) is _Slot:
                value = values[value[0]] if value[1] is None else values[value[0]][value[1]]
            found.append(convert(value) if convert else value)
        return found if self._is_positional else dict(zip(self._names, found, strict=True))


class Quick:
    def __init__(self, statement: Any, *, is_steady: bool = False) -> None:
        """A steady query is read once in a transaction, and again only after that has taken a
        lock or written to one of the query's tables. Its answer must not be changed.
        """
        self.statement, self.is_steady = statement, is_steady
        parts: list[Any] = list(visitors.iterate(statement))
        tables = (
            part if isinstance(part, Table) else getattr(part, "table", None) for part in parts
        )
        self.tables = {table.name for table in tables if isinstance(table, Table)}
        self._lists = sorted({part.key for part in parts if getattr(part, "expanding", False)})
        self._plans: dict[tuple[object, ...], _Plan] = {}
        self._columns = list(statement.selected_columns) if isinstance(statement, Select) else []
        names = [column.key or "" for column in self._columns]
        self._row: Any = namedtuple("Row", names, rename=True)  # type: ignore[misc]

    def rows(self, connection: Connection, values: _Values) -> list[Any]:
        dialect, values = connection.dialect, self._padded(values)
        plan = self._plan(dialect, values)
        cursor, found = execute(connection, plan.sql, [plan.arguments(values)])
        if plan.readers is None:
            plan.readers = [
                (place, read)
                for place, (column, told) in enumerate(
                    zip(self._columns, cursor.description, strict=True)
                )
                if (read := column.type.dialect_impl(dialect).result_processor(dialect, told[1]))
            ]
        if plan.readers:
            found = [list(row) for row in found]
            for place, convert in plan.readers:
                for row in found:
                    row[place] = convert(row[place])
        return list(map(self._row._make, found))

    def run(self, connection: Connection, each: Sequence[_Values]) -> int:
        plan = self._plan(connection.dialect, each[0])
        return int(execute(connection, plan.sql, list(map(plan.arguments, each)))[0].rowcount)

    def _padded(self, values: _Values) -> _Values:
        """A list is filled up to a power of two with its last item, so that few plans serve all."""
        for name in self._lists:
            if items := list(values.get(name, ())):
                items += items[-1:] * ((1 << (len(items) - 1).bit_length()) - len(items))
                values = {**values, name: items}
        return values

    def _plan(self, dialect: Dialect, values: _Values) -> _Plan:
        key = dialect.name, *[len(values.get(name, ())) for name in self._lists]
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = _Plan(self.statement, dialect, values)
        return plan


@cache
def insertion(table: Any) -> Quick:
    return Quick(insert(table.__table__).inline())


def with_defaults(table: Any, values: _Values) -> dict[str, Any]:
    row = {**_defaults(table), **values}
    assert len(row) == len(_defaults(table)), "no such column"
    return row


@cache
def _defaults(table: Any) -> dict[str, Any]:
    defaults = {column.name: getattr(column.default, "arg", None) for column in table.__table__.c}
    return {name: value(None) if callable(value) else value for name, value in defaults.items()}


def execute(connection: Connection, sql: str, each: Sequence[Any] = ((),)) -> tuple[Any, list[Any]]:
    """The cursor and its rows. A failure is raised as SQLAlchemy would raise it."""
    dialect, driver = connection.dialect, connection.connection
    try:
        cursor = driver.cursor()
        if len(each) > 1:
            cursor.executemany(sql, each)
            return cursor, []
        cursor.execute(sql, each[0])
        return cursor, list(cursor.fetchall()) if sql.startswith("SELECT") else []
    except dialect.loaded_dbapi.Error as error:
        if is_gone := dialect.is_disconnect(error, driver, None):
            connection.invalidate(error)
        base = dialect.loaded_dbapi.Error
        raise DBAPIError.instance(sql, None, error, base, True, is_gone, dialect) from error
