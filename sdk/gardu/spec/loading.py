"""Loads the spec of a job, an endpoint or a pool from a YAML or JSON file."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pydantic import ValidationError

from gardu.errors import InputError
from gardu.files.text import decode_text
from gardu.spec import command as spec_command
from gardu.spec import requirements
from gardu.spec.fields import Input, assignments, explain
from gardu.spec.job import JobSpec
from gardu.spec.yaml_tree import Folded, Null, Tree, read_tree
from gardu.units import format_bytes

if TYPE_CHECKING:
    from gardu.spec.endpoint import EndpointSpec
    from gardu.spec.pool import PoolSpec

MAX_SPEC_BYTES = 256 * 1024
_MOST_PACKAGES, _LONGEST_LINE = 500, 500  # What a spec has room for.
_KEPT_AS_TYPED = "env", "labels", "command", "engine_args"
_Spec = TypeVar("_Spec", bound=Input)


def load_spec(path: str | PathLike[str], **overrides: object) -> JobSpec:
    """Read a spec; keywords replace its fields. An `InputError` names the line and the field."""
    with _naming(path):
        tree = _read(path, "a job spec; it needs a line such as 'command: python run.py'")
        spec = _build(JobSpec, _workload(tree, overrides, Path(path)), tree)
        spec_command.require_one_meaning(spec.command)
        return spec


def load_endpoint(path: str | PathLike[str], **overrides: object) -> "EndpointSpec":
    """As `load_spec`, for an endpoint."""
    from gardu.spec.endpoint import EndpointSpec

    with _naming(path):
        tree = _read(path, "an endpoint; it needs lines such as 'name: chat' and 'model: debug'")
        return _build(EndpointSpec, _workload(tree, overrides, Path(path)), tree)


def build_endpoint(given: Mapping[str, object]) -> "EndpointSpec":
    from gardu.spec.endpoint import EndpointSpec

    return _build(EndpointSpec, given, None)


def load_pool(path: str | PathLike[str], **overrides: object) -> "PoolSpec":
    from gardu.spec.pool import PoolSpec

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
    for key, read in ("command", _unfolded), ("env", assignments), ("labels", assignments):
        try:
            if key in given:
                given[key] = read(given[key])
        except ValueError as error:
            raise _refusal(tree, key, error) from None
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(in_file := given.get(key), dict):
            given[key] = in_file | value
        else:
            given[key] = value
            tree.lines.pop((key,), None)
    return given


def _refusal(tree: Tree, key: str, error: ValueError) -> InputError:
    line = tree.line_of((key,))
    return InputError(": ".join([*([f"line {line}"] if line else []), key, str(error)]))


def _unfolded(command: object) -> object:
    if isinstance(command, Folded):
        return spec_command.unfolded(command.typed_lines, command)
    if isinstance(command, list):  # CI files nest lists, through their anchors.
        lines = [line for item in command for line in (item if isinstance(item, list) else [item])]
        return [line if isinstance(line, list) else _unfolded(line) for line in lines]
    return command


def _workload(tree: Tree, overrides: Mapping[str, object], path: Path) -> dict[str, object]:
    given = _given(tree, overrides, _KEPT_AS_TYPED)
    code = given.get("code")
    if isinstance(code, str):
        given["code"] = code = code.replace("\\", "/")
    code_folder = path.parent / os.path.expanduser(code if isinstance(code, str) else ".")
    lines: list[object] = []
    try:
        entries = requirements.entries(given.pop("requirements", None) or [])
        if not isinstance(entries, list):
            return given | {"requirements": entries}
        for entry in entries:
            lines += (
                _packages(entry, path.parent, code_folder) if isinstance(entry, str) else [entry]
            )
    except InputError as error:
        raise _refusal(tree, "requirements", error) from None
    return given | {"requirements": lines} if lines else given


def _packages(entry: str, beside: Path, code_folder: Path) -> list[str]:
    """A file of plain packages is read here, so it need not be in the code. pip reads any other."""
    requirements.require_readable([entry])
    named = requirements.file_of(entry)
    if named is None:
        return [entry]
    from gardu.spec import requirements_file

    path, extras = named
    if not (beside / path).exists():
        if not code_folder.is_dir():  # It was uploaded earlier.
            return [entry]
        beside = code_folder
    for_pip = requirements_file.lines_for_pip(entry, beside, is_confined=False)
    reading = requirements_file.read(for_pip, beside, is_confined=False)
    packages = [line.text for line in reading.lines]
    is_built = requirements.is_pyproject(path) and any(p.startswith("./") for p in packages)
    is_short = len(packages) <= _MOST_PACKAGES and all(len(p) <= _LONGEST_LINE for p in packages)
    needs_pip = reading.unread or reading.has_hashes or is_built or not is_short
    if not (needs_pip or any(line.has_options or line.is_constraint for line in reading.lines)):
        return packages
    if not code_folder.is_dir():
        return [entry]
    in_code = Path(os.path.relpath(beside / path, code_folder)).as_posix()
    entry = f"./{in_code}{extras}"
    for_pip = requirements_file.lines_for_pip(entry, code_folder, is_confined=True)
    requirements_file.read(for_pip, code_folder, is_confined=True)
    return [entry]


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
