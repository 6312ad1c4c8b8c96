"""Whole trees, with all that a volume is to keep of them."""

import os
import stat

from gardu_agent.storage import file_tree

# For each path: a file's content, a link's target, or None for a folder. Then its mode.
SAMPLE = {
    "empty folder": (None, 0o750),
    "a": (None, 0o755),
    "a.txt": (b"sorted before a/", 0o640),
    "a/run.sh": (b"#!/bin/sh", 0o755),
    "a/ñ": (None, 0o700),
    "a/ñ/read-only": (b"kept", 0o444),
    "a/ñ/empty": (b"", 0o600),
    "a/up": ("../a.txt", None),
    "latest": ("a/ñ", None),
    "broken": ("nothing", None),
}


def make_tree(root, entries):
    root.mkdir(exist_ok=True)
    for path, (content, mode) in entries.items():
        if isinstance(content, str):
            (root / path).symlink_to(content)
            continue
        (root / path).mkdir() if content is None else (root / path).write_bytes(content)
        (root / path).chmod(mode)
    for number, path in enumerate(entries):
        time_ns = 1_600_000_000_123_456_789 + number * 10**9
        os.utime(root / path, ns=(time_ns, time_ns), follow_symlinks=False)


def read_tree(root):
    found = {}
    for entry in file_tree.walk(root):
        status, content = entry.stat(follow_symlinks=False), None
        if entry.is_symlink():
            content = os.readlink(entry)
        elif entry.is_file():
            with open(entry, "rb") as file:
                content = file.read()
        found[os.path.relpath(entry, root)] = (
            content,
            stat.filemode(status.st_mode),
            status.st_mtime_ns,
        )
    return found
