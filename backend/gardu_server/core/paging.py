"""Keyset paging."""

import re
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from sqlalchemy import Select
from sqlalchemy.orm import InstrumentedAttribute

from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx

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
        numeric = key.type.python_type is int
        if not re.fullmatch(
            r"after\.[0-9]{1,18}" if numeric else r"(?s)after\..{1,1024}", paging.cursor
        ):
            raise Invalid("cursor", "is not the next_cursor of this list")
        text = paging.cursor.removeprefix("after.")
        last = int(text) if numeric else text
        query = query.where(key < last if newest_first else key > last)
    ordered = query.order_by(key.desc() if newest_first else key)
    rows = tx.scalars(ordered.limit(paging.limit + 1)).all()
    items = rows[: paging.limit]
    return Rows(items, f"after.{getattr(items[-1], key.key)}" if len(rows) > len(items) else None)
