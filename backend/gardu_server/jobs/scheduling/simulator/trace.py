"""Reads a trace, also as a spreadsheet has saved it."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path

from gardu.errors import InputError
from gardu.files.text import decode_text
from gardu.units import format_bytes
from gardu_server.jobs.scheduling.simulator.replay import TraceJob

COLUMNS = ("job_id", "tenant", "submit_s", "gpus", "duration_s")
MAX_TRACE_BYTES = 256 * 2**20
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 50
_LARGEST = 10**12
_GROUPED = re.compile(
    r"([1-9][0-9]{0,2}(?:([., '])[0-9]{3})(?:\2[0-9]{3})*)(?:(?!\2)[.,]([0-9]+))?"
)
_PLAIN = re.compile(r"\+?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]{1,2})?", re.IGNORECASE)
_EITHER_WAY = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_Row = tuple[int, list[str]]  # Its number in a spreadsheet, and its cells in the order of COLUMNS.


def read_trace(path: Path) -> list[TraceJob]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TRACE_BYTES + 1)
        if len(data) > MAX_TRACE_BYTES:
            raise InputError(f"is larger than the limit of {format_bytes(MAX_TRACE_BYTES)}")
        if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InputError("is a workbook; save it as CSV")
        return _jobs(list(_rows(decode_text(data))))
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _reader(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    number = 0
    try:
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for number, cells in enumerate(rows, 1):
            yield number, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"row {number + 1}: {error}; look for an unclosed quote") from None


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[^a-z0-9]+", "_", cell.lower()).strip("_") for cell in cells]


def _header(text: str) -> tuple[str, int, list[str]]:
    """The delimiter, and the header's row and names. A title may stand above it."""
    candidates = [
        (delimiter, number, _names(cells))
        for delimiter in _DELIMITERS
        for number, cells in islice(_reader(text[:65536], delimiter), _HEADER_WITHIN_ROWS)
    ]
    best = max(candidates, key=lambda found: len({*found[2]} & {*COLUMNS}), default=(",", 1, []))
    _, number, names = best
    if not {*names} & {*COLUMNS}:
        raise InputError(f"has no header; its first row must name the columns {','.join(COLUMNS)}")
    for name in COLUMNS:
        if names.count(name) != 1:
            problem = "twice" if name in names else "nowhere"
            raise InputError(f"row {number}: the header has the column '{name}' {problem}")
    return best


def _rows(text: str) -> Iterator[_Row]:
    delimiter, header_number, names = _header(text)
    places = [names.index(name) for name in COLUMNS]
    for number, cells in islice(_reader(text, delimiter), header_number, None):
        if any(cells[len(names) :]):
            raise InputError(
                f"row {number}: has more cells than the header; quote a value that holds "
                f"{delimiter!r}"
            )
        if len(cells) < len(names) and cells and "\n" in cells[-1]:
            raise InputError(f"row {number}: has a quote that is not closed")
        row = [cells[place] if place < len(cells) else "" for place in places]
        is_header_again = row[0][:1] in "jJ" and _names(row) == list(COLUMNS)
        if any(row) and not is_header_again:
            yield number, row


def _jobs(rows: list[_Row]) -> list[TraceJob]:
    if not rows:
        raise InputError("has no jobs below its header")
    decimal_mark = _decimal_mark([[row[place] for _, row in rows] for place in (2, 3, 4)])
    jobs, row_of = [], dict[str, int]()
    for number, row in rows:
        try:
            job = _job(row, decimal_mark)
            if row_of.setdefault(job.job_id, number) != number:
                raise InputError(f"job_id: {job.job_id[:40]!r} is in row {row_of[job.job_id]} too")
        except InputError as error:
            raise InputError(f"row {number}: {error}") from None
        jobs.append(job)
    return jobs


def _job(row: list[str], decimal_mark: str | None) -> TraceJob:
    if "" in row:
        raise InputError(f"{COLUMNS[row.index('')]}: is empty")
    submit_s, gpus, duration_s = (
        _number(name, text, decimal_mark) for name, text in zip(COLUMNS[2:], row[2:], strict=True)
    )
    if not isinstance(gpus, int) or gpus < 1:
        raise InputError(f"gpus: must be a whole number from 1, not {row[3]!r}")
    return TraceJob(row[0], row[1], submit_s, gpus, duration_s)


def _decimal_mark(columns: list[list[str]]) -> str | None:
    """What the file's numbers say about `1.234`, if they agree."""
    marks = set()
    for column in columns:
        marked = [text for text in column if not text.isdigit()]
        for text in marked:
            grouped = _GROUPED.fullmatch(text)
            # Decimals that end in 0 come from a fixed format, which leaves no number bare.
            if _EITHER_WAY.fullmatch(text) and (text[-1] != "0" or len(marked) == len(column)):
                continue
            if grouped:
                marks |= {",", "."} - {grouped[2]} if grouped[2] in ",." else set()
            elif _PLAIN.fullmatch(text):
                marks |= {",", "."} & {*text}
    return marks.pop() if len(marks) == 1 else None


def _number(name: str, text: str, decimal_mark: str | None) -> int | float:
    tidy = unicodedata.normalize("NFKC", text)
    if _EITHER_WAY.fullmatch(tidy) and decimal_mark is None:
        raise InputError(
            f"{name}: {text!r} has two readings; save the numbers with no thousands separator, "
            "and with fewer than three decimals"
        )
    is_decimal = _EITHER_WAY.fullmatch(tidy) and decimal_mark == tidy[-4]
    if not is_decimal and (grouped := _GROUPED.fullmatch(tidy)):
        tidy = f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}"
    if not _PLAIN.fullmatch(tidy) or (value := Decimal(tidy.replace(",", "."))) > _LARGEST:
        raise InputError(f"{name}: must be a number from 0 to 10^12, not {text[:40]!r}")
    return int(value) if value == int(value) else float(value)
