"""How commands print. Results go to standard output, and everything else to standard error."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, TypeVar

import typer
from pydantic import BaseModel

from gardu.terminal import plain, print_rows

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
    items: Iterable[_Item], as_json: bool, header: str, row: Callable[[_Item], Sequence[object]]
) -> None:
    if as_json:
        print_json(items)
    else:
        print_rows([header.upper().split(), *map(row, items)])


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
