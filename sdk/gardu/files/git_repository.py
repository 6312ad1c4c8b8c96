"""What a repository tracks, read from its own files, so that git need not be installed."""

import io
import os
import re
import stat
import struct
import unicodedata
from collections.abc import Callable
from functools import cached_property
from pathlib import Path, PurePosixPath

from gardu.errors import InputError
from gardu.messages import Message

ReadFile = Callable[[Path], bytes | None]  # None where there is no such file.
_SUBMODULE_MODE = 0o160000


class Repository:
    def __init__(self, top: Path, read: ReadFile) -> None:
        self.top, self._read = top, read
        # In a submodule or a second work tree, `.git` is a file that names the folder.
        self._own = _named_in(top / ".git", top, read) or top / ".git"
        shared = _named_in(self._own / "commondir", self._own, read) or self._own
        self.exclude_file, self.config_file = shared / "info/exclude", shared / "config"
        self._config = read(self.config_file) or b""
        self.ignores_case = self._has_setting("ignorecase", "true")

    def tracks(self, path: Path) -> bool:
        """A file, or anything below a folder."""
        return self._key(path) in self._modes

    def is_submodule(self, path: Path) -> bool:
        return self._modes.get(self._key(path)) == _SUBMODULE_MODE

    def has_link_as_text(self, path: Path) -> bool:
        """Where git cannot make links, as on Windows, it writes the target's name in a file."""
        return not self._makes_links and self._modes.get(self._key(path)) == stat.S_IFLNK

    @cached_property
    def _makes_links(self) -> bool:
        return not self._has_setting("symlinks", "false")

    def _has_setting(self, name: str, value: str) -> bool:
        return bool(re.search(rf"(?im)^\s*{name}\s*=\s*{value}\b".encode(), self._config))

    def _key(self, path: Path) -> str:
        return self._folded(path.relative_to(self.top).as_posix())

    def _folded(self, name: str) -> str:
        name = unicodedata.normalize("NFC", name)
        return name.lower() if self.ignores_case else name

    @cached_property
    def _modes(self) -> dict[str, int]:
        index = self._read(self._own / "index")
        if index is None:
            return {}
        modes: dict[str, int] = {}
        for name, mode in self._entries(index):
            path = PurePosixPath(self._folded(os.fsdecode(name)))
            modes[str(path)] = mode
            for folder in path.parents:
                if str(folder) in modes:
                    break
                modes[str(folder)] = stat.S_IFDIR
        return modes

    def _entries(self, index: bytes) -> list[tuple[bytes, int]]:
        # Imported here, since it takes as long as the rest of a short command.
        from dulwich.index import UnsupportedIndexFormat, read_index
        from dulwich.object_format import SHA1, SHA256

        file = io.BytesIO(index)
        object_format = SHA256 if self._has_setting("objectformat", "sha256") else SHA1
        try:
            entries = [(entry.name, entry.mode) for entry in read_index(file, object_format)]
        except (AssertionError, IndexError, ValueError, struct.error, UnsupportedIndexFormat):
            raise InputError(Message("files.git_index_damaged")) from None
        if file.read(4) == b"link":  # Most of its entries are in another file.
            raise InputError(Message("files.git_index_split"))
        return entries


def _named_in(file: Path, beside: Path, read: ReadFile) -> Path | None:
    name = os.fsdecode(read(file) or b"").removeprefix("gitdir:").strip()
    return Path(os.path.normpath(beside / name)) if name and "\0" not in name else None
