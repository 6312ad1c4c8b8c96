"""Rows as CSV: one form for Excel set to Indonesian, and one for programs."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice

Value = str | int | float | datetime | None
Table = Iterable[Sequence[Value]]
_ROWS_AT_ONCE = 1000
# Also after a separator, where a spreadsheet that expects the other one would begin a cell.
_FORMULA = re.compile(r"""(^|[,;\t\r\n])(?=[\s"\u200b\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")
# Excel would turn these into a number or a date, and drop zeros and digits.
_FIGURE = re.compile(r"[0-9][0-9 .,:/-]*([eE][+-]?[0-9]+|%)?")


class Plain(str):
    """Our own text, such as a date, which is written with no escaping."""


def _escape_formulas(text: str) -> str:
    return _FORMULA.sub(r"\1'", text)


def for_excel(rows: Table) -> Iterator[bytes]:
    yield "\ufeff".encode()
    yield from _encode(rows, _for_excel, ";")


def for_programs(rows: Table) -> Iterator[bytes]:
    return _encode(rows, _for_programs, ",")


def _for_excel(cell: Value) -> object:
    match cell:
        case Plain():
            return cell
        case str():
            return f"'{cell}" if _FIGURE.fullmatch(cell) else _escape_formulas(cell)
        case float():
            return f"{cell:.6f}".replace(".", ",")
        case datetime():
            return f"{cell:%Y-%m-%d %H:%M:%S}"
    return cell


def _for_programs(cell: Value) -> object:
    match cell:
        case Plain():
            return cell
        case str():
            return _escape_formulas(cell)
        case float():
            return f"{cell:.9f}".rstrip("0").rstrip(".")
        case datetime():
            return f"{cell.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
    return cell


def _encode(rows: Table, form: Callable[[Value], object], separator: str) -> Iterator[bytes]:
    remaining = iter(rows)
    while batch := list(islice(remaining, _ROWS_AT_ONCE)):
        text = io.StringIO()
        csv.writer(text, delimiter=separator).writerows(map(form, row) for row in batch)
        yield text.getvalue().encode()
