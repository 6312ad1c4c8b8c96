"""The `amd-smi` program's JSON, whose shape changes from one release of ROCm to the next."""

import json
import re
import shutil
from collections.abc import Iterator
from typing import Any

from gardu.messages import Message
from gardu_agent.hardware import child

Row = dict[str, Any]

_TIMEOUT_SECONDS = 20
_DOCUMENT_START = re.compile(r"^[\[{]", re.MULTILINE)


def program() -> str | None:
    return shutil.which("amd-smi") or shutil.which("amd-smi", path="/opt/rocm/bin")


def rows(*arguments: str) -> dict[int, Row]:
    """What a command says of each GPU, by amd-smi's own number for it."""
    text = child.output_of([program() or "amd-smi", *arguments, "--json"], _TIMEOUT_SECONDS)
    found: dict[int, Row] = {}
    for row in _rows_in(list(_documents(text))):
        found.setdefault(row["gpu"], {}).update(row)
    if not found:
        raise child.ChildFailed(Message("agent.amd_smi_lists_nothing", command=arguments[0]))
    return found


def field(row: object, *path: str) -> Any:
    """None where there is none, which amd-smi writes as "N/A" at any depth."""
    for key in path:
        row = row.get(key) if isinstance(row, dict) else None
    return None if row == "N/A" else row


def number(row: object, *path: str) -> float | None:
    """A count is bare; a quantity is `{"value": 750, "unit": "W"}`."""
    found = field(row, *path)
    if isinstance(found, dict):
        found = found.get("value")
    return found if isinstance(found, int | float) else None


def whole(row: object, *path: str) -> int | None:
    found = number(row, *path)
    return None if found is None else round(found)


def _documents(text: str) -> Iterator[object]:
    """Warnings may come before the JSON, and a command may print more than one document."""
    position = 0
    while start := _DOCUMENT_START.search(text, position):
        try:
            document, position = json.JSONDecoder().raw_decode(text, start.start())
        except ValueError:
            position = start.end()
        else:
            yield document


def _rows_in(value: object) -> Iterator[Row]:
    """ROCm 6 prints a list of rows. ROCm 7 puts most lists under a key, such as `gpu_data`."""
    if isinstance(value, dict) and isinstance(value.get("gpu"), int):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _rows_in(inner)
