"""How commands print. Results go to standard output, and everything else to standard error."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Annotated, Any, TypeVar

import typer
from pydantic import BaseModel

from gardu.money import format_idr
from gardu.terminal import plain, print_rows
from gardu.units import format_bytes

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_Item = TypeVar("_Item", bound=BaseModel)


def print_json(result: BaseModel | Iterable[BaseModel]) -> None:
    if isinstance(result, BaseModel):
        print(result.model_dump_json(indent=2))
    else:
        print(json.dumps([item.model_dump(mode="json") for item in result], indent=2))


def show(result: BaseModel, as_json: bool, text: str) -> None:
    if as_json:
        print_json(result)
    else:
        print(plain(text))


def show_rows(
    result: BaseModel | Iterable[BaseModel], as_json: bool, rows: Iterable[Sequence[object]]
) -> None:
    if as_json:
        print_json(result)
    else:
        print_rows(rows)


def show_list(
    items: Iterable[_Item], as_json: bool, columns: str, /, **computed: Callable[[_Item], object]
) -> None:
    """A column is a field of the items, or one of `computed`. Write `HEADING=field` to rename it.

    The ending `_idr` or `_bytes` says how to print it. Like `_at` and `_id`, it is not shown.
    """
    named = [column.split("=") for column in columns.split()]
    header = [re.sub("_(idr|bytes|at|id)$", "", names[0]).replace("_", "-") for names in named]

    def cell(item: _Item, field: str) -> object:
        value: Any = computed[field](item) if field in computed else getattr(item, field)
        if value is not None and "_idr" in field:
            return format_idr(value)
        return format_bytes(value) if field.endswith("_bytes") else value

    items = list(items)
    rows = ([cell(item, names[-1]) for names in named] for item in items)
    show_rows(items, as_json, chain([[heading.upper() for heading in header]], rows))


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """One bar for each stage of a transfer, shown only on a terminal."""
    from rich import console, progress

    terminal = console.Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    tasks: dict[str, progress.TaskID] = {}
    with progress.Progress(*columns, console=terminal, disable=not terminal.is_terminal) as bars:

        def advance(stage: str, done_bytes: int, total_bytes: int) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(stage.capitalize(), total=total_bytes or None)
            bars.update(tasks[stage], completed=done_bytes)

        yield advance
