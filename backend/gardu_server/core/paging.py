"""Keyset paging."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from sqlalchemy import Row, Select
from sqlalchemy.orm import InstrumentedAttribute

from gardu.messages import Message
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Platform, Tx

BATCH_ROWS = 2000
AnyRow = Row[*tuple[Any, ...]]
_Row = TypeVar("_Row")


class PageRequest(NamedTuple):
    limit: int = 50
    cursor: str | None = None


class Rows(NamedTuple, Generic[_Row]):
    items: Sequence[_Row]
    next_cursor: str | None


def paginate(
    tx: Tx,
    query: Select[_Row],
    key: InstrumentedAttribute[str] | InstrumentedAttribute[int],
    paging: PageRequest,
    *,
    newest_first: bool = False,
) -> Rows[_Row]:
    if paging.cursor:
        is_numeric = key.type.python_type is int
        pattern = r"after\.([0-9]{1,18})" if is_numeric else r"(?s)after\.(.{1,1024})"
        cursor = re.fullmatch(pattern, paging.cursor)
        if cursor is None:
            raise Invalid("cursor", Message("core.bad_cursor"))
        last = int(cursor[1]) if is_numeric else cursor[1]
        query = query.where(key < last if newest_first else key > last)
    ordered = query.order_by(key.desc() if newest_first else key)
    rows = tx.scalars(ordered.limit(paging.limit + 1)).all()
    items = rows[: paging.limit]
    return Rows(items, f"after.{getattr(items[-1], key.key)}" if len(rows) > len(items) else None)


def slice_of(items: Sequence[_Row], paging: PageRequest) -> Rows[_Row]:
    """For a list that is ranked in memory, and so has no key to page by."""
    cursor = re.fullmatch(r"after\.([0-9]{1,18})", paging.cursor or "after.0")
    if cursor is None:
        raise Invalid("cursor", Message("core.bad_cursor"))
    start, end = int(cursor[1]), int(cursor[1]) + paging.limit
    return Rows(items[start:end], f"after.{end}" if end < len(items) else None)


def in_batches(
    platform: Platform, query_after: Callable[[AnyRow | None, int], Select[*tuple[Any, ...]]]
) -> Iterator[AnyRow]:
    """For exports, so that no transaction stays open while a slow client reads.

    `query_after(last, limit)` selects the rows that follow `last`.
    """
    last = None
    while True:
        with platform.read() as tx:
            rows = tx.execute(query_after(last, BATCH_ROWS)).all()
        yield from rows
        if len(rows) < BATCH_ROWS:
            return
        last = rows[-1]
