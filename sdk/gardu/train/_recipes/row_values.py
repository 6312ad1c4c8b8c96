"""A value in a row, as text or as the JSON that a table's cell holds."""

import ast
import json
from contextlib import suppress
from typing import Any


class RowProblem(Exception):
    """What is wrong with a row, which `blaming` completes with where it is."""


def is_filled(value: object) -> bool:
    is_nan = isinstance(value, float) and value != value  # As pandas writes an empty cell.
    return not (value is None or is_nan or (isinstance(value, str) and not value.strip()))


def as_text(value: object, what: str) -> str:
    if isinstance(value, dict | list):
        raise RowProblem(f"{what} must be text, not a {type(value).__name__}")
    return value.replace("\r\n", "\n").strip() if isinstance(value, str) else json.dumps(value)


def decoded(value: Any) -> Any:
    """A list or an object may be held as JSON, or as pandas prints it. Other text is unchanged."""
    for parse in (json.loads, ast.literal_eval) if isinstance(value, str) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(parsed := parse(value), dict | list):
                return parsed
    return value
