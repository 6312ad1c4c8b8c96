"""Loads a job spec from a YAML or JSON file."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from pydantic import ValidationError

from gardu.errors import InputError
from gardu.fields import explain
from gardu.spec import JobSpec
from gardu.text_files import decode_text
from gardu.units import format_bytes
from gardu.yaml_tree import Null, Tree, read_tree

MAX_SPEC_BYTES = 256 * 1024
_KEPT_AS_TYPED = ("env", "labels", "command")


def load_spec(path: str | PathLike[str], **overrides: object) -> JobSpec:
    """Read a spec; keywords replace its fields. An `InputError` names the line and the field."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_SPEC_BYTES + 1)
        if len(data) > MAX_SPEC_BYTES:
            raise InputError(f"is larger than the limit of {format_bytes(MAX_SPEC_BYTES)}")
        tree = read_tree(decode_text(data))
        if not isinstance(tree.root, dict):
            raise InputError("is not a job spec; it needs a line such as 'command: python run.py'")
        given = {key: _resolve_nulls(key, value) for key, value in tree.root.items()}
        for key, value in overrides.items():
            if isinstance(value, dict) and isinstance(in_file := given.get(key), dict):
                given[key] = in_file | value
            else:
                given[key] = value
                tree.lines.pop((key,), None)
        return build_spec(given, tree)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    except InputError as error:
        raise InputError("\n".join(f"{path}: {line}" for line in str(error).split("\n"))) from None


def build_spec(given: Mapping[str, object], source: Tree | None = None) -> JobSpec:
    try:
        return JobSpec.model_validate(dict(given))
    except ValidationError as error:
        problems = []
        for path, message in map(explain, error.errors()):
            line = source.line_of(path) if source else None
            problems.append(f"{f'line {line}: ' if line else ''}{'.'.join(path)}: {message}")
        raise InputError("\n".join(problems)) from None


def _resolve_nulls(key: str, value: object) -> object:
    if isinstance(value, Null):
        return None
    if key in _KEPT_AS_TYPED:
        return value
    if isinstance(value, dict):
        return {name: _resolve_nulls(key, item) for name, item in value.items()}
    return [_resolve_nulls(key, item) for item in value] if isinstance(value, list) else value
