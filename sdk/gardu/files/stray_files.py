"""Files that are not what their owner meant to send."""

import re

LFS_POINTER_BYTES = 1024  # A pointer is smaller than this.
_CLUTTER = (".DS_Store", "__MACOSX", "Thumbs.db", "desktop.ini")


def is_clutter(name: str) -> bool:
    """What macOS and Windows put beside a user's files. A glob such as `*.jpg` finds `._a.jpg`."""
    return name in _CLUTTER or name.startswith("._") or name.endswith(":Zone.Identifier")


def is_lfs_pointer(content: bytes) -> bool:
    """Git LFS leaves one in a file's place where the file has not been fetched."""
    form = rb"version https://git-lfs\.github\.com/spec/v1\s.*oid sha256:\w{64}\s+size \d+\s*"
    return bool(re.fullmatch(form, content, re.DOTALL))
