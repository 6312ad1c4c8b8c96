"""A job that changes its files as a test tells it. The test does the same in a plain folder."""

import hashlib
import json
import os
import random
import shutil
import time
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path

CHUNK_BYTES = 16 * 2**20


class Folder:
    def __init__(self, root):
        self.root, self._open, self._known = Path(root), {}, {}

    def write(self, path, seed, size_bytes, how):
        """It is written "in place", "renamed" from a draft, or "held" open when half is written."""
        file, data = self.root / path, random.Random(seed).randbytes(size_bytes)
        file.parent.mkdir(parents=True, exist_ok=True)
        if how == "held":
            self._open[path] = file.open("wb", 0), data[size_bytes // 2 :]
            self._open[path][0].write(data[: size_bytes // 2])
        elif how == "renamed":
            file.with_suffix(".draft").write_bytes(data)
            file.with_suffix(".draft").rename(file)
        else:
            file.write_bytes(data)

    def finish(self, path):
        file, rest = self._open.pop(path)
        with file:
            file.write(rest)

    def log(self, path, number):
        """It stays open. No line crosses a page, so a reader sees each one whole or not at all."""
        if path not in self._open:
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            self._open[path] = (self.root / path).open("ab", 0), b""
        self._open[path][0].write(b"%63d\n" % number)

    def rename(self, path, new_path):
        (self.root / new_path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).rename(self.root / new_path)

    def remove(self, path):
        file = self.root / path
        shutil.rmtree(file) if file.is_dir() else file.unlink()

    def read(self, top):
        """Each file's content, as its size and the checksum of each chunk."""
        found = {}
        for folder, _, names in os.walk(self.root / top):
            for name in filterfalse(is_passing, names):
                with suppress(FileNotFoundError), open(f"{folder}/{name}", "rb") as file:
                    found[os.path.relpath(file.name, self.root)] = self._content_of(file)
        return found

    def _content_of(self, file):
        status = os.fstat(file.fileno())
        key = file.name, status.st_ino, status.st_size, status.st_ctime_ns
        if key not in self._known or status.st_size < CHUNK_BYTES:
            chunks = list(iter(lambda: file.read(CHUNK_BYTES), b""))
            checksums = [hashlib.sha256(chunk).hexdigest() for chunk in chunks]
            self._known[key] = content(sum(map(len, chunks)), checksums)
        return self._known[key]

    def close(self):
        for file, _ in self._open.values():
            file.close()


def is_passing(name):
    """It lives for a moment, in which it may or may not be seen."""
    return name.endswith(".draft") or name.startswith(".fuse_hidden")


def content(size_bytes, checksums):
    return " ".join([str(size_bytes), *(checksum[:12] for checksum in checksums)])


def main():
    home = Path.home()
    roots = {"volume": os.environ["GARDU_VOLUME_DATA"], "outputs": os.environ["GARDU_OUTPUT_DIR"]}
    folders = {name: Folder(root) for name, root in roots.items()}
    (home / "ready").touch()
    while True:
        if not (home / "order").exists():
            time.sleep(0.02)
            continue
        place, verb, *arguments = json.loads((home / "order").read_text())
        (home / "order").unlink()
        (home / "draft").write_text(json.dumps([getattr(folders[place], verb)(*arguments)]))
        (home / "draft").rename(home / "answer")


if __name__ == "__main__":
    main()
