"""Loads the spec of a job, an endpoint or a pool from a YAML or JSON file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pydantic import ValidationError

from gardu import requirements
from gardu.errors import InputError
from gardu.fields import Input, explain, listed
from gardu.spec import JobSpec
from gardu.text_files import decode_text
from gardu.units import format_bytes
from gardu.yaml_tree import Null, Tree, read_tree

if TYPE_CHECKING:
    from gardu.endpoint_spec import EndpointSpec
    from gardu.pool_spec import PoolSpec

MAX_SPEC_BYTES = 256 * 1024
_KEPT_AS_TYPED = "env", "labels", "command", "engine_args"
_Spec = TypeVar("_Spec", bound=Input)


def load_spec(path: str | PathLike[str], **overrides: object) -> JobSpec:
    """Read a spec; keywords replace its fields. An `InputError` names the line and the field."""
    with _naming(path):
        tree = _read(path, "a job spec; it needs a line such as 'command: python run.py'")
        return _build(JobSpec, _workload(tree, overrides, Path(path)), tree)


def load_endpoint(path: str | PathLike[str], **overrides: object) -> "EndpointSpec":
    """As `load_spec`, for an endpoint."""
    from gardu.endpoint_spec import EndpointSpec

    with _naming(path):
        tree = _read(path, "an endpoint; it needs lines such as 'name: chat' and 'model: debug'")
        return _build(EndpointSpec, _workload(tree, overrides, Path(path)), tree)


def build_endpoint(given: Mapping[str, object]) -> "EndpointSpec":
    from gardu.endpoint_spec import EndpointSpec

    return _build(EndpointSpec, given, None)


def load_pool(path: str | PathLike[str], **overrides: object) -> "PoolSpec":
    from gardu.pool_spec import PoolSpec

    with _naming(path):
        tree = _read(path, "a pool; it needs lines such as 'name: rack-a' and 'provider: ssh'")
        return _build(PoolSpec, _given(tree, overrides, kept_as_typed=("credentials",)), tree)


def given_in(text: str) -> dict[str, object]:
    """The keys of any kind of spec, from text that has no folder beside it."""
    tree = read_tree(text)
    if not isinstance(tree.root, dict):
        raise InputError("must be a set of 'key: value' pairs")
    return _given(tree, {}, kept_as_typed=(*_KEPT_AS_TYPED, "credentials"))


def build_spec(given: Mapping[str, object]) -> JobSpec:
    return _build(JobSpec, given, None)


@contextmanager
def _naming(path: str | PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    except InputError as error:
        raise InputError("\n".join(f"{path}: {line}" for line in str(error).split("\n"))) from None


def _read(path: str | PathLike[str], expected: str) -> Tree:
    with Path(path).open("rb") as file:
        data = file.read(MAX_SPEC_BYTES + 1)
    if len(data) > MAX_SPEC_BYTES:
        raise InputError(f"is larger than the limit of {format_bytes(MAX_SPEC_BYTES)}")
    tree = read_tree(decode_text(data))
    if not isinstance(tree.root, dict):
        raise InputError(f"is not {expected}")
    return tree


def _given(
    tree: Tree, overrides: Mapping[str, object], kept_as_typed: tuple[str, ...]
) -> dict[str, object]:
    given = {
        key: value if key in kept_as_typed and not isinstance(value, Null) else resolved(value)
        for key, value in (tree.root.items() if isinstance(tree.root, dict) else ())
    }
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(in_file := given.get(key), dict):
            given[key] = in_file | value
        else:
            given[key] = value
            tree.lines.pop((key,), None)
    return given


def _workload(tree: Tree, overrides: Mapping[str, object], path: Path) -> dict[str, object]:
    given = _given(tree, overrides, _KEPT_AS_TYPED)
    if isinstance(lines := listed(given.get("requirements") or []), list):
        given["requirements"] = [p for line in lines for p in _packages(line, path)]
        if not lines:
            del given["requirements"]
    return given


def _packages(line: object, spec_file: Path) -> list[object]:
    if isinstance(line, str) and requirements.is_file_name(line):
        return [*requirements.read_file(spec_file.parent / line.strip().replace("\\", "/"))]
    return [line]


def _build(model: type[_Spec], given: Mapping[str, object], source: Tree | None) -> _Spec:
    try:
        return model.model_validate(dict(given))
    except ValidationError as error:
        problems = []
        for path, message in map(explain, error.errors()):
            line = source.line_of(path) if source else None
            problems.append(f"{f'line {line}: ' if line else ''}{'.'.join(path)}: {message}")
        raise InputError("\n".join(problems)) from None


def resolved(value: object) -> object:
    if isinstance(value, Null):
        return None
    if isinstance(value, dict):
        return {name: resolved(item) for name, item in value.items()}
    return [resolved(item) for item in value] if isinstance(value, list) else value
