"""A job's pip packages."""

import re
from pathlib import Path

from gardu.errors import InputError
from gardu.text_files import decode_text

_MOST_BYTES = 256 * 1024


def checked(line: str) -> str:
    if not line:
        raise ValueError("is empty; name a package")
    if line.startswith("-"):
        raise ValueError(
            f"{line[:40]!r} is one of pip's options; list only packages, and set options in "
            "env, such as PIP_EXTRA_INDEX_URL"
        )
    if is_file_name(line):
        raise ValueError(f"{line[:40]!r} is a file; list its packages, or let 'gardu run' read it")
    return line


def is_file_name(text: str) -> bool:
    return bool(re.fullmatch(r"[^:@]+\.(txt|in)", text.strip(), re.IGNORECASE))


def read_file(path: Path) -> list[str]:
    """The packages in a requirements file, less its comments and hashes."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"requirements: {path} cannot be read: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise InputError(f"requirements: {path} is too large to be a list of packages")
    packages, pending = [], ""
    for number, line in enumerate([*decode_text(data).split("\n"), ""], 1):
        line = " ".join(re.sub(r"(^|\s)(#.*|--hash[= ]\S+)", "", line).split())
        pending += line.removesuffix("\\")
        if pending.strip() and not line.endswith("\\"):
            try:
                packages.append(checked(pending.strip()))
            except ValueError as error:
                raise InputError(f"requirements: {path}: line {number}: {error}") from None
            pending = ""
    return packages
