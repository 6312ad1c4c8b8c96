"""Installs a job's `requirements` before the meter starts, and keeps them for its organisation."""

import asyncio
import fcntl
import hashlib
import os
import platform
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gardu.units import format_seconds
from gardu_agent import chores, environment, trees
from gardu_agent.staging import Abandoned, StagingError
from gardu_agent.workspace import make_own, make_passable

_UNUSED_SECONDS = 30 * 86400
_UNUSED_SECONDS_WHEN_SHORT, _SHORT_DISK_FRACTION = 600, 0.1
_PIP_OPTIONS = ("INDEX_URL", "EXTRA_INDEX_URL", "FIND_LINKS", "NO_INDEX", "TRUSTED_HOST", "PRE")
_JOBS_VARIABLES = [f"PIP_{name}" for name in (*_PIP_OPTIONS, "NO_BUILD_ISOLATION")]
# An environment on top of the job's own Python, so that pip leaves its torch alone.
_LINK = """
import glob, os, site, sys
[own] = glob.glob(sys.argv[1] + "/lib/python*/site-packages")
with open(own + "/base.pth", "w") as file:
    file.write("import site; list(map(site.addsitedir, %r))" % site.getsitepackages())
os.symlink(os.path.relpath(own, sys.argv[1]), sys.argv[1] + "/site")
"""
_INSTALL = """set -e
python=$(command -v python || command -v python3) || { echo 'There is no Python here.'; exit 127; }
link=$1; shift
"$python" -I -m venv --without-pip "$0"
"$python" -I -c "$link" "$0"
exec "$0/bin/python" -I -m pip install --no-input --no-cache-dir --disable-pip-version-check "$@"
"""


class Packages:
    def __init__(self, helper: chores.Chores) -> None:
        node, assignment = helper.node, helper.assignment
        self._helper, self._node, self._assignment = helper, node, assignment
        given = assignment.env | assignment.secrets if node.runtime.hides_gpus else {}
        self._pip_env = {name: given[name] for name in _JOBS_VARIABLES if name in given}
        self.folder = node.packages_dir / assignment.org_id / self._key()
        self.record = self.folder.with_suffix(".lock")  # It holds `done`; its time is its last use.

    async def provide(self) -> str:
        """Return a remark for the log."""
        make_passable(self.folder.parent)
        await asyncio.to_thread(_remove_unused, self._node.packages_dir)
        while not self._helper.give_up.is_set():
            with suppress(BlockingIOError), _locked(self.record) as descriptor:
                is_cached = os.pread(descriptor, 4, 0) == b"done" and self.folder.is_dir()
                if not is_cached:
                    os.ftruncate(descriptor, 0)
                    await self._install()
                os.pwrite(descriptor, b"done", 0)
                return f"The requirements {'are cached' if is_cached else 'are installed'}."
            await asyncio.sleep(0.2)  # Another of its jobs is installing the same.
        raise Abandoned

    def _key(self) -> str:
        job = self._assignment
        sources = [*job.requirements, self._pip_env.get("PIP_FIND_LINKS", "https://")]
        uses_code = any(re.search(r"^[./]|file:|^[^:]*(/|\.whl$|\.gz$|\.zip$)", s) for s in sources)
        uses_code = uses_code or "://" not in sources[-1]
        software = self._helper.image or (sys.prefix, sys.version)
        facts = job.requirements, self._pip_env, uses_code and job.code_id, software
        place = platform.machine(), self._node.runtime.has_own_files
        return hashlib.sha256(repr((facts, place)).encode()).hexdigest()[:32]

    async def _install(self) -> None:
        node, job = self._node, self._assignment
        mounts = environment.scratch_mounts(node, self._helper.workspace)
        mounts["packages"] = environment.mount(node, self.folder, "packages")
        command = ["/bin/sh", "-c", _INSTALL, str(mounts["packages"].target), _LINK]
        command += [*self._only_wheels(), "--", *job.requirements]
        env = chores.operators_variables("PIP_") | self._pip_env
        await asyncio.to_thread(trees.remove, self.folder)
        make_own(self.folder, node.runtime.job_user)
        try:
            result = await self._helper.run(command, mounts, env, job.install_timeout_seconds)
            if result.exit_code != 0:
                limit = format_seconds(job.install_timeout_seconds)
                problem = "failed" if result.exit_code else f"took more than {limit}"
                message = f"installing the requirements {problem}.{result.tail}"
                raise StagingError("requirements_failed", message)
        except (Abandoned, StagingError):
            await asyncio.to_thread(trees.remove, self.folder)
            raise

    def _only_wheels(self) -> list[str]:
        """Where the GPUs cannot be taken away, nothing of the customer's may run."""
        if self._node.runtime.hides_gpus:
            return []
        for line in self._assignment.requirements:
            if re.search(r"^\.|[@/:]|\.(whl|zip|tar|t?gz|t?bz2?|t?xz|t?lz|lzma)\b", line, re.I):
                message = f"requirements must be names on the index here, and {line!r} is not."
                raise StagingError("requirements_failed", message)
        return ["--only-binary=:all:"]


@contextmanager
def _locked(record: Path) -> Iterator[int]:
    descriptor = os.open(record, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield descriptor
    finally:
        os.close(descriptor)


def _remove_unused(packages_dir: Path) -> None:
    disk = shutil.disk_usage(packages_dir)
    is_short = disk.free < disk.total * _SHORT_DISK_FRACTION
    unused_seconds = _UNUSED_SECONDS_WHEN_SHORT if is_short else _UNUSED_SECONDS
    for record in packages_dir.glob("*/*.lock"):
        with suppress(OSError):
            status = record.lstat()
            if status.st_size and status.st_mtime < time.time() - unused_seconds:
                with _locked(record) as descriptor:
                    os.ftruncate(descriptor, 0)
                    trees.remove(record.with_suffix(""))
