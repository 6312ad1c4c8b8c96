"""Loads the spec of a job, an endpoint or a pool from a YAML or JSON file."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from gardu.errors import FieldError, InputError
from gardu.files.text import decode_text
from gardu.messages import Message, lines, message_of
from gardu.spec import command as spec_command
from gardu.spec import requirements, requirements_file, uv_lock
from gardu.spec.endpoint import EndpointSpec
from gardu.spec.fields import Input, assignments, comma_separated, explain
from gardu.spec.job import JobSpec
from gardu.spec.pool import PoolSpec
from gardu.spec.yaml_tree import Folded, Null, Tree, read_tree

MAX_SPEC_BYTES = 256 * 1024
_MOST_PACKAGES, _LONGEST_LINE = 500, 500  # What a spec has room for.
_KEPT_AS_TYPED = "env", "labels", "command", "engine_args"
_Spec = TypeVar("_Spec", bound=Input)


class Added(list[str]):
    """As a keyword of `load_spec`: names to add to the file's list, which a plain list replaces."""


def load_spec(path: str | PathLike[str], **overrides: object) -> JobSpec:
    """Read a spec; keywords replace its fields. An `InputError` names the line and the field."""
    tree = _read(path, Message("spec.not_a_job"))
    with _naming(path):
        spec = _build(JobSpec, _with_packages(tree, overrides, Path(path)), tree)
        spec_command.require_one_meaning(spec.command)
        return spec


def load_endpoint(path: str | PathLike[str], **overrides: object) -> EndpointSpec:
    """As `load_spec`, for an endpoint."""
    tree = _read(path, Message("spec.not_an_endpoint"))
    with _naming(path):
        return _build(EndpointSpec, _with_packages(tree, overrides, Path(path)), tree)


def build_endpoint(given: Mapping[str, object]) -> EndpointSpec:
    return _build(EndpointSpec, given, None)


def load_pool(path: str | PathLike[str], **overrides: object) -> PoolSpec:
    tree = _read(path, Message("spec.not_a_pool"))
    with _naming(path):
        return _build(PoolSpec, _given(tree, overrides, kept_as_typed=("credentials",)), tree)


def given_in(text: str) -> dict[str, object]:
    """The keys of any kind of spec, from text that has no folder beside it."""
    tree = read_tree(text)
    if not isinstance(tree.root, dict):
        raise InputError(Message("spec.not_a_mapping"))
    return _given(tree, {}, kept_as_typed=(*_KEPT_AS_TYPED, "credentials"))


def build_spec(given: Mapping[str, object]) -> JobSpec:
    return _build(JobSpec, given, None)


class _Problems(InputError):
    """Several at once, each shown on a line of its own."""

    def __init__(self, problems: list[Message]) -> None:
        super().__init__(lines(*problems))
        self.problems = problems


@contextmanager
def _naming(path: str | PathLike[str]) -> Iterator[None]:
    """Put the file's name before each problem."""
    try:
        yield
    except OSError as error:
        raise FieldError(str(path), Message("spec.unreadable", error=error.strerror)) from None
    except InputError as error:
        problems = error.problems if isinstance(error, _Problems) else [message_of(error)]
        raise _Problems([_located(None, str(path), problem) for problem in problems]) from None


def read_bounded(path: str | PathLike[str], most_bytes: int) -> bytes:
    with _naming(path), Path(path).open("rb") as file:
        data = file.read(most_bytes + 1)
        if len(data) > most_bytes:
            raise InputError(Message("spec.file_too_large", most_bytes=most_bytes))
    return data


def _read(path: str | PathLike[str], if_not_a_mapping: Message) -> Tree:
    data = read_bounded(path, MAX_SPEC_BYTES)
    with _naming(path):
        tree = read_tree(decode_text(data))
        if not isinstance(tree.root, dict):
            raise InputError(if_not_a_mapping)
    return tree


def _given(
    tree: Tree, overrides: Mapping[str, object], kept_as_typed: tuple[str, ...]
) -> dict[str, object]:
    given = {
        key: value if key in kept_as_typed and not isinstance(value, Null) else resolved(value)
        for key, value in (tree.root.items() if isinstance(tree.root, dict) else ())
    }
    readers = {"command": _unfolded, "setup": _unfolded, "env": assignments, "labels": assignments}
    for key, read in readers.items():
        try:
            if key in given:
                given[key] = read(given[key])
        except ValueError as error:
            raise _refusal(tree, key, error) from None
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(in_file := given.get(key), dict):
            given[key] = in_file | value
        elif isinstance(value, Added) and given.get(key):
            names = comma_separated(given[key])
            if isinstance(names, list):  # Anything else is refused, with its line.
                given[key] = names + [name for name in value if name not in names]
                tree.lines.pop((key,), None)
        else:
            given[key] = value
            tree.lines.pop((key,), None)
    return given


def _located(line: int | None, field: str, problem: Message) -> Message:
    named = Message("common.field_problem", field=field, problem=problem)
    return Message("files.on_line", line=line, problem=named) if line else named


def _refusal(tree: Tree, key: str, error: ValueError) -> InputError:
    return InputError(_located(tree.line_of((key,)), key, message_of(error)))


def _unfolded(command: object) -> object:
    if isinstance(command, Folded):
        return spec_command.unfolded(command.typed_lines, command)
    if isinstance(command, list):  # CI files nest lists, through their anchors.
        items: list[object] = []
        for item in command:
            items += item if isinstance(item, list) else [item]
        return [item if isinstance(item, list) else _unfolded(item) for item in items]
    return command


def _with_packages(tree: Tree, overrides: Mapping[str, object], path: Path) -> dict[str, object]:
    given = _given(tree, overrides, _KEPT_AS_TYPED)
    code = given.get("code")
    if isinstance(code, str):
        given["code"] = code = code.replace("\\", "/")
    code_folder = path.parent / os.path.expanduser(code if isinstance(code, str) else ".")
    packages: list[object] = []
    try:
        entries = requirements.entries(given.pop("requirements", None) or [])
        if not isinstance(entries, list):
            return given | {"requirements": entries}
        for entry in entries:
            is_text = isinstance(entry, str)
            packages += _packages(entry, path.parent, code_folder) if is_text else [entry]
    except InputError as error:
        raise _refusal(tree, "requirements", error) from None
    return given | {"requirements": packages} if packages else given


def _packages(entry: str, beside: Path, code_folder: Path) -> list[str]:
    """A file of plain packages is read here, so it need not be in the code. pip reads any other."""
    requirements.require_readable([entry])
    named = requirements.file_of(entry)
    if named is None:
        return [entry]
    path, extras = named
    if not (beside / path).exists():
        if not code_folder.is_dir():  # It was uploaded earlier.
            return [entry]
        beside = code_folder
    in_code = f"./{Path(os.path.relpath(beside / path, code_folder)).as_posix()}{extras}"
    # A node cannot see a lock that is outside the code, but its project's list can be read here.
    is_list_only = requirements.is_pyproject(path) and in_code.startswith("./../")
    if uv_lock.is_named(entry, beside) and not is_list_only:
        if not code_folder.is_dir():
            return [entry]
        uv_lock.take_from([in_code], code_folder)
        return [in_code]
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
    for_pip = requirements_file.lines_for_pip(in_code, code_folder, is_confined=True)
    requirements_file.read(for_pip, code_folder, is_confined=True)
    return [in_code]


def _build(model: type[_Spec], given: Mapping[str, object], source: Tree | None) -> _Spec:
    try:
        return model.model_validate(dict(given))
    except ValidationError as error:
        problems = []
        for path, message in map(explain, error.errors()):
            line = source.line_of(path) if source else None
            problems.append(_located(line, ".".join(path), message))
        raise _Problems(problems) from None


def resolved(value: object) -> object:
    if isinstance(value, Null):
        return None
    if isinstance(value, dict):
        return {name: resolved(item) for name, item in value.items()}
    return [resolved(item) for item in value] if isinstance(value, list) else value
