"""A data file's rows, one at a time, however the file was saved."""

import ast
import csv
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count, dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple

from gardu.errors import FieldError, InputError
from gardu.files.stray_files import LFS_POINTER_BYTES, is_lfs_pointer
from gardu.files.text import NotText, read_lines
from gardu.messages import Message, message_of
from gardu.train._recipes.prepared import shown

_LONGEST_CELL_CHARACTERS = 2**27  # Also how far a quote that is never closed is followed.
_LARGEST_ARRAY_BYTES = 2**29
_ARRAY_GAP, _ARRAY_END = re.compile(r"[\s,]+"), re.compile(r"[\s,]*\]\s*\Z")
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_TITLE_LINES = 10
_USUAL_COLUMNS = {"text", "prompt", "messages", "instruction", "question", "input"}
_BROKEN = re.compile("[\ud800-\udfff]")


class Row(NamedTuple):
    line: int
    fields: dict[str, Any]


class _ItemLine(int):
    """The line of an array's item, which may share it with all the others."""

    item = 0

    def __format__(self, _: str) -> str:
        return f"{int(self)} (item {self.item})"


class _Line(NamedTuple):
    number: int
    text: str


def read_rows(path: Path) -> Iterator[Row]:
    """A table's columns are named as by `column_name`. A `.txt` file has one `text` a line.

    A Parquet row's `line` is its number, from 1.
    """
    suffix = path.suffix.lower()
    if path.is_dir():
        raise InputError(Message("recipes.data_is_folder", file=path.name))
    _refuse_lfs_pointer(path)
    if suffix == ".parquet":
        return _parquet_rows(path)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _json_rows(path)
    if suffix in (".csv", ".tsv"):
        return _table_rows(path)
    if suffix == ".txt":
        return (Row(n, {"text": text.rstrip()}) for n, text in _lines(path) if text.strip())
    raise InputError(Message("recipes.data_suffix", file=path.name))


def bad_row(path: Path, line: int, problem: Message) -> InputError:
    unit = "row" if path.suffix.lower() == ".parquet" else "line"
    # Formatted here, since an array's line also names its item.
    return InputError(
        Message(f"recipes.at_{unit}", file=shown(path), number=f"{line}", problem=problem)
    )


@contextmanager
def locating_problems(path: Path, row: Row) -> Iterator[None]:
    try:
        yield
    except RowProblem as problem:
        raise bad_row(path, row.line, message_of(problem)) from None


def column_name(heading: str) -> str:
    return "_".join(heading.lower().split())


def _refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if is_lfs_pointer(file.read(LFS_POINTER_BYTES)):
            raise InputError(Message("recipes.lfs_pointer", file=shown(path)))


def _parquet_rows(path: Path) -> Iterator[Row]:
    from gardu.files.parquet import read_parquet  # pyarrow is slow to import.

    try:
        for number, fields in enumerate(read_parquet(path), 1):
            yield Row(number, fields)
    except InputError as error:
        raise FieldError(shown(path), message_of(error)) from None


def _lines(path: Path) -> Iterator[_Line]:
    try:
        for number, text in enumerate(read_lines(path), 1):
            if "\0" in text:
                raise bad_row(path, number, Message("recipes.binary_file"))
            # Files that were joined may each have a BOM.
            yield _Line(number, text.lstrip("\ufeff").removesuffix("\x1a"))
    except NotText as error:
        raise bad_row(path, error.line, error.problem) from None


def _json_rows(path: Path) -> Iterator[Row]:
    lines: Iterator[_Line] = dropwhile(lambda line: not line.text.strip(), _lines(path))
    if first := next(lines, None):
        lines = chain([first], lines)
        if path.suffix.lower() == ".json" and first.text.lstrip().startswith("["):
            lines = _array_items(path, first.number, lines)
        yield from (_json_row(path, line) for line in lines if line.text.strip())


def _array_items(path: Path, number: int, lines: Iterable[_Line]) -> Iterator[_Line]:
    """Each with the line that it starts on. Unlike any other file, an array is read whole."""
    if path.stat().st_size > _LARGEST_ARRAY_BYTES:
        raise InputError(Message("recipes.array_too_large", file=path.name))
    text, decoder = "".join(line.text for line in lines), json.JSONDecoder(strict=False)
    counted_to, end, items = 0, text.index("[") + 1, count(1)
    while not _ARRAY_END.match(text, end):
        gap = _ARRAY_GAP.match(text, end)
        start = gap.end() if gap else end
        number, counted_to = number + text.count("\n", counted_to, start), start
        line = _ItemLine(number)
        line.item = next(items)
        try:
            end = decoder.raw_decode(text, start)[1]
        except (RecursionError, ValueError):
            raise bad_row(path, line, Message("recipes.array_broken")) from None
        yield _Line(line, text[start:end])


def _json_row(path: Path, line: _Line) -> Row:
    text = line.text.strip()
    try:
        fields = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        problem = Message("recipes.row_not_json", cause=cause, column=error.colno)
        raise bad_row(path, line.number, problem) from None
    except (RecursionError, ValueError):
        raise bad_row(path, line.number, Message("recipes.row_too_deep")) from None
    if not isinstance(fields, dict):
        raise bad_row(path, line.number, Message("recipes.row_not_an_object"))
    if re.search(r"\\u[dD]", text) and _BROKEN.search(json.dumps(fields, ensure_ascii=False)):
        raise bad_row(path, line.number, Message("recipes.half_a_character"))
    return Row(line.number, fields)


def _table_rows(path: Path) -> Iterator[Row]:
    lines = dropwhile(lambda line: not line.text.strip(_SEPARATORS + '" \n'), _lines(path))
    top = list(islice(lines, _TITLE_LINES))
    separators = _SEPARATORS
    if top and (declared := re.match(r'"?sep=(.)', top[0].text, re.IGNORECASE)):
        separators, top = declared[1], top[1:]
    if not top:
        return
    top = top[_header_index(top, separators) :]
    separator = _separator_of(top[0].text, separators)
    records = _records(path, chain(top, lines), separator, top[0].number)
    header_line, headings = next(records, (0, []))
    names = [column_name(heading) for heading in headings]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise bad_row(path, header_line, Message("recipes.column_twice", name=twice))
    width = max((index + 1 for index, name in enumerate(names) if name), default=0)
    for line, cells in records:
        if any(cells[width:]):
            problem = Message(
                "recipes.too_many_cells", cells=len(cells), width=width, mark=separator
            )
            raise bad_row(path, line, problem)
        if cells != headings:  # Files that were joined repeat it.
            cells += [""] * (width - len(cells))
            yield Row(line, {name: cell for name, cell in zip(names, cells, strict=False) if name})


def _headings(text: str, separator: str) -> list[str]:
    return next(csv.reader([text[:10_000]], delimiter=separator, skipinitialspace=True), [])


def _separator_of(header: str, separators: str) -> str:
    best = max(separators, key=lambda separator: len(_headings(header, separator)))
    # A spreadsheet quotes only its own separator, and one column does not show which that is.
    return best if len(_headings(header, best)) > 1 else _NO_SEPARATOR


def _header_index(top: list[_Line], separators: str) -> int:
    """Lines of one cell are a title only if a header that we know follows them."""
    for index, (_, text) in enumerate(top):
        names = {column_name(cell) for cell in _headings(text, _separator_of(text, separators))}
        if names & _USUAL_COLUMNS:
            return index
        if len(names - {""}) > 1 and not text.startswith("#"):
            break
    return 0


def _records(
    path: Path, lines: Iterable[_Line], separator: str, first_line: int
) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, each with the line that it starts on."""
    csv.field_size_limit(_LONGEST_CELL_CHARACTERS)
    texts = (line.text for line in lines)
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error:
        raise bad_row(path, line, Message("recipes.cell_not_closed")) from None


class RowProblem(Exception):
    """What is wrong with a row, which `locating_problems` completes with where it is."""


def is_filled(value: object) -> bool:
    is_nan = isinstance(value, float) and value != value  # As pandas writes an empty cell.
    return not (value is None or is_nan or (isinstance(value, str) and not value.strip()))


def as_text(value: object, what: Message) -> str:
    if isinstance(value, dict | list):
        raise RowProblem(Message("recipes.not_text", what=what, kind=type(value).__name__))
    return value.replace("\r\n", "\n").strip() if isinstance(value, str) else json.dumps(value)


def decoded(value: Any) -> Any:
    """A list or an object may be held as JSON, or as pandas prints it. Other text is unchanged."""
    for parse in (json.loads, ast.literal_eval) if isinstance(value, str) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(parsed := parse(value), dict | list):
                return parsed
    return value
