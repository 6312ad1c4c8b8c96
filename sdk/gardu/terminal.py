"""Text for a terminal."""

import re
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime


def plain(text: str) -> str:
    """Keep other people's text from steering the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def tell(message: str) -> None:
    print(plain(message), file=sys.stderr, flush=True)


def local_time(moment: datetime | None) -> str:
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S") if moment else "-"


def print_rows(rows: Iterable[Sequence[object]]) -> None:
    for line in format_rows(rows):
        print(line)


def format_rows(rows: Iterable[Sequence[object]]) -> list[str]:
    """Aligned columns that never wrap or cut a value, so ids survive a copy or a pipe."""
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _cell(value: object) -> str:
    return local_time(value) if value is None or isinstance(value, datetime) else plain(str(value))
