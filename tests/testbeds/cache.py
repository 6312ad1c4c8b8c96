"""Folders that take long to fill, kept from one run to the next."""

import fcntl
import hashlib
import os
import shutil
import tempfile
from pathlib import Path

from tests.testbeds.commands import run

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gardu-testbeds"
_KEPT_VERSIONS = 3  # Some hold a gigabyte, and several checkouts may share the cache.


def cached(name, inputs, fill):
    folder = CACHE / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(prefix=f"{name}-", dir=CACHE) as scratch:
                draft = Path(scratch, name)
                draft.mkdir()
                fill(draft)
                draft.rename(folder)
        folder.touch()
        for stale in sorted(CACHE.glob(f"{name}-*"), key=os.path.getmtime)[:-_KEPT_VERSIONS]:
            shutil.rmtree(stale)
    return folder


def link_tree(source, target):
    """A quick copy of a folder whose files never change, such as an engine's layers."""
    links = ["--link"] if source.stat().st_dev == target.parent.stat().st_dev else []
    run("cp", "--archive", "--no-target-directory", *links, source, target)
