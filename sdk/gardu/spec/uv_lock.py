"""Finds the uv project that a job's `requirements` name, and what its install depends on."""

import hashlib
import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from gardu.errors import InputError
from gardu.files.text import decode_text
from gardu.messages import Message, message_of
from gardu.spec import requirements
from gardu.spec.job import python_version
from gardu.spec.requirements_file import is_remote

_MOST_BYTES = 32 * 2**20
_FOLDER_SOURCES = "editable", "virtual", "directory"


class Lock(NamedTuple):
    folder: str  # In the code.
    extras: list[str]
    digest: str  # Of the lock, and of the files that could make it stale.
    reads_other_files: bool  # Such as wheels in the code.
    python: str | None  # What `.python-version` asks for, as it is written there.


def is_named(entry: str, code: Path) -> bool:
    """By its own name, or by the pyproject.toml beside it."""
    path = (requirements.file_of(entry) or ("", ""))[0]
    if requirements.is_pyproject(path):
        return os.path.lexists((code / path).with_name(requirements.UV_LOCK))
    return is_named_itself(entry)


def is_named_itself(entry: str) -> bool:
    path = (requirements.file_of(entry) or ("", ""))[0]
    return PurePosixPath(path).name == requirements.UV_LOCK


def take_from(entries: Sequence[str], code: Path) -> tuple[Lock | None, list[str]]:
    """The lock, and the entries that are left for pip."""
    others, folders, extras = [], set(), set()
    for entry in entries:
        named = requirements.file_of(entry)
        if named and is_named(entry, code):
            folders.add(os.path.normpath(PurePosixPath(named[0]).parent))
            extras |= set(re.findall(r"[\w.-]+", named[1]))
        else:
            others.append(entry)
    if len(folders) > 1:
        raise InputError(Message("spec.several_locks"))
    return _read(code, folders.pop(), sorted(extras)) if folders else None, others


def _read(code: Path, folder: str, extras: list[str]) -> Lock:
    path = PurePosixPath(folder, requirements.UV_LOCK)
    content = _bytes_of(code, path)
    whole = hashlib.sha256(content + _bytes_of(code, path.with_name("pyproject.toml")))
    try:
        packages = tomllib.loads(content.decode("utf-8-sig")).get("package", [])
        sources = [item for package in packages for item in package["source"].items()]
        beside = {f"{place}/pyproject.toml" for kind, place in sources if kind in _FOLDER_SOURCES}
        registries = [place for kind, place in sources if kind == "registry"]
        reads_other_files = not all(map(is_remote, registries))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        problem = Message("spec.file_unreadable", path=str(path), error=message_of(error))
        raise InputError(problem) from None
    for name in sorted({"uv.toml", *beside}):
        if os.path.lexists(code / folder / name):
            whole.update(hashlib.sha256(_bytes_of(code, path.parent / name)).digest())
    return Lock(folder, extras, whole.hexdigest(), reads_other_files, _python(code, path))


def _python(code: Path, lock: PurePosixPath) -> str | None:
    path = lock.with_name(".python-version")
    if not os.path.lexists(code / path):
        return None
    lines = map(str.strip, decode_text(_bytes_of(code, path), "replace").splitlines())
    return next((line for line in lines if line and not line.startswith("#")), None)


def python_of(lock: Lock) -> str | None:
    """For a spec that has no `python` of its own."""
    try:
        return lock.python and python_version(lock.python)
    except ValueError:
        raise InputError(Message("spec.python_version_file", text=str(lock.python)[:60])) from None


def _bytes_of(code: Path, path: PurePosixPath) -> bytes:
    if not Path(os.path.realpath(code / path)).is_relative_to(code.resolve()):
        raise InputError(Message("spec.outside_code", path=str(path)))
    try:
        with (code / path).open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        problem = Message("spec.file_unreadable", path=str(path), error=error.strerror)
        raise InputError(problem) from None
    if len(data) > _MOST_BYTES:
        raise InputError(Message("spec.requirements_too_large", path=str(path)))
    return data
