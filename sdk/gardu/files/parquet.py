"""A Parquet file's rows, as the values that the same data gives in JSONL. It needs pyarrow."""

import json
from collections.abc import Iterator
from datetime import date, time
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gardu.errors import InputError
from gardu.messages import Message

_BATCH_ROWS = 256
_BUFFER_BYTES = 2**20


def read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    rows_read = 0
    try:
        # Without a buffer's size, pyarrow reads a row group whole, and that may be the whole file.
        with pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            names = file.schema_arrow.names
            if twice := next((name for name in names if names.count(name) > 1), None):
                raise InputError(Message("recipes.column_twice", name=twice))
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                types = {field.name: field.type for field in batch.schema}
                for row in batch.to_pylist():
                    rows_read += 1
                    yield _row(row, types, rows_read)
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        if rows_read:
            problem = Message("recipes.parquet_broken_after", row=rows_read, error=str(error))
            raise InputError(problem) from None
        raise InputError(Message("recipes.parquet_broken", error=str(error))) from None


def _row(row: dict[str, Any], types: dict[str, Any], number: int) -> dict[str, Any]:
    fields = {}
    for name, value in row.items():
        try:
            if value is not None:
                fields[name] = _plain(value, types[name])
        except ValueError:
            raise InputError(Message("recipes.parquet_column", row=number, name=name)) from None
    return fields


def _plain(value: Any, kind: Any) -> Any:
    if value is None:
        return None
    if isinstance(kind, pa.BaseExtensionType):
        is_json = kind.extension_name == "arrow.json"
        return json.loads(value) if is_json else _plain(value, kind.storage_type)
    if pa.types.is_struct(kind):
        # A struct has every key that any row uses, with null where this row had none.
        present = (field for field in kind if value[field.name] is not None)
        return {field.name: _plain(value[field.name], field.type) for field in present}
    if pa.types.is_map(kind):
        return {str(key): _plain(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_plain(item, kind.value_type) for item in value]
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return value.decode()  # Some writers store text with no mark that it is text.
    if isinstance(value, Decimal):
        return json.loads(str(value))
    return value.isoformat() if isinstance(value, date | time) else str(value)
