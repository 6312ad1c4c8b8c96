"""Installs a job's `requirements` before the meter starts, and keeps them for its organisation."""

import asyncio
import hashlib
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

from gardu.errors import InputError
from gardu.messages import Message, message_of
from gardu.spec.requirements_file import is_remote
from gardu_agent.attempts.software import pip_plan
from gardu_agent.context import AttemptContext, operator_variables
from gardu_agent.errors import Abandoned, AttemptError
from gardu_agent.storage import file_tree, package_cache
from gardu_agent.storage.workspace import Workspace, make_own, make_passable

_PLACES = ("INDEX_URL", "EXTRA_INDEX_URL", "FIND_LINKS")
_PIP_OPTIONS = (*_PLACES, "NO_INDEX", "TRUSTED_HOST", "PRE", "NO_BUILD_ISOLATION")
_JOBS_VARIABLES = [f"PIP_{name}" for name in _PIP_OPTIONS]
# An environment on top of the job's own Python, so that pip leaves its torch alone.
_LINK = """
import glob, os, site, sys
[own] = glob.glob(sys.argv[1] + "/lib/python*/site-packages")
with open(own + "/base.pth", "w") as file:
    file.write("import site; list(map(site.addsitedir, %r))" % site.getsitepackages())
os.symlink(os.path.relpath(own, sys.argv[1]), sys.argv[1] + "/site")
"""
# A bare `torchrun` finds the packages by PYTHONPATH, where Python reads no path files, and an
# editable project is nothing but one. It then runs the module of this name that it hides.
_SITECUSTOMIZE = """
import importlib.machinery, importlib.util, os, site, sys
own = os.path.realpath(os.path.dirname(__file__))
site.addsitedir(own)
others = [folder for folder in sys.path if os.path.realpath(folder) != own]
hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
if hidden and hidden.loader:
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
"""
_INSTALL = """set -e
python=$(command -v python || command -v python3) || { echo 'There is no Python here.'; exit 127; }
link=$1 sitecustomize=$2 options=$3; shift 3
"$python" -I -m venv --without-pip "$0"
"$python" -I -c "$link" "$0"
for run; do
  "$0/bin/python" -I -m pip install --no-input --no-cache-dir --disable-pip-version-check \\
    $options -r "$run.txt" -c "$run.constraints.txt"
done
[ -z "$sitecustomize" ] || printf %s "$sitecustomize" >"$0/site/sitecustomize.py"
"""


class Packages:
    def __init__(self, context: AttemptContext, *, has_engine: bool) -> None:
        """It reads the code's requirements files, so call it in a thread."""
        node, assignment, workspace = context.node, context.assignment, context.workspace
        self._context, self._node, self._assignment = context, node, assignment
        self._mounts = {name: context.mounts[name] for name in ("work", "home", "/tmp")}
        # Where the GPUs cannot be taken away, nothing of the customer's may run.
        self._only_wheels = not node.runtime.hides_gpus
        try:
            self._plan = pip_plan.plan(
                assignment.requirements,
                workspace.work,
                self._mounts["work"].target,
                only_index=self._only_wheels,
                has_engine=has_engine,
            )
        except InputError as error:
            message = Message("agent.requirements_unusable", cause=message_of(error))
            raise AttemptError("requirements_failed", message) from None
        given = {} if self._only_wheels else assignment.env | assignment.secrets
        names = [*_JOBS_VARIABLES, *sorted(self._plan.variables)]
        self._pip_env = {name: given[name] for name in names if name in given}
        self._is_cacheable = not (self._plan.is_editable or self._plan.reads_other_files)
        self._folder = workspace.files / "packages"  # Until they are in the cache.
        self._record = node.packages.root / assignment.org_id / f"{self._key()}.lock"

    async def provide(self) -> None:
        was_cached = False
        if self._is_cacheable:
            self._context.workspace.packages_link.symlink_to(self._record)
            was_cached = await self._install_unless_cached()
        else:
            await self._install()
        self._context.note(f"The requirements are {'cached' if was_cached else 'installed'}.")
        self._context.add_mount(self._folder, "packages", is_writable=False)

    async def _install_unless_cached(self) -> bool:
        workspace, cached = self._context.workspace, self._record.with_suffix("")
        make_passable(cached.parent)
        package_cache.lease_of(self._record, workspace.root.name).touch()
        while not self._context.stopping.is_set():
            with suppress(BlockingIOError), package_cache.locked(self._record) as descriptor:
                if package_cache.is_done(descriptor) and cached.is_dir():
                    os.utime(descriptor)
                    self._folder = cached
                    return True
                os.ftruncate(descriptor, 0)
                if not workspace.disk.exists():
                    self._folder = cached
                await self._install()
                await asyncio.to_thread(self._add_to_cache, cached, descriptor)
                return False
            await asyncio.sleep(0.2)  # Another of its jobs is installing the same.
        raise Abandoned

    def _add_to_cache(self, cached: Path, descriptor: int) -> None:
        """They were installed within the job's limit, and stay there if the cache has no room."""
        size_bytes = file_tree.size_bytes(self._folder)
        has_room = self._node.packages.make_room(size_bytes)
        if self._folder != cached:
            file_tree.remove(cached)
            if not (has_room and file_tree.copy(self._folder, cached)):
                self._context.note("The node's cache cannot take the requirements.")
                return
            file_tree.remove(self._folder)
            self._folder = cached
        package_cache.mark_as_done(descriptor, size_bytes)

    def _key(self) -> str:
        job, lines = self._assignment, self._plan.lines
        places = [p for name in _PLACES for p in self._pip_env.get(f"PIP_{name}", "").split()]
        uses_code = any(line.reads_local_files for line in lines) or not all(map(is_remote, places))
        wanted = job.requirements, [(line.text, line.is_constraint) for line in lines]
        software = self._context.image or (sys.prefix, sys.version)
        facts = wanted, self._pip_env, uses_code and job.code_id, software
        place = platform.machine(), self._node.runtime.has_own_files
        return hashlib.sha256(repr((facts, place)).encode()).hexdigest()[:32]

    async def _install(self) -> None:
        node, limit = self._node, self._assignment.install_timeout_seconds
        mounts = self._mounts | {"packages": self._context.mount_of(self._folder, "packages")}
        is_editable = any(line.options.editable for line in self._plan.lines)
        command = ["/bin/sh", "-c", _INSTALL, str(mounts["packages"].target), _LINK]
        command.append(_SITECUSTOMIZE if is_editable else "")
        command.append("--only-binary=:all:" if self._only_wheels else "")
        command += self._write_runs()
        env = operator_variables("PIP_") | self._pip_env
        await asyncio.to_thread(file_tree.remove, self._folder)
        make_own(self._folder, node.runtime.job_user)
        try:
            result = await self._context.run_setup(command, env, limit, mounts)
            if result.exit_code != 0:
                message = Message("agent.install_failed", output=result.tail)
                if result.exit_code is None:
                    message = Message("agent.install_timed_out", limit=limit, output=result.tail)
                raise AttemptError("requirements_failed", message)
        except (Abandoned, AttemptError):
            await asyncio.to_thread(file_tree.remove, self._folder)
            raise

    def _write_runs(self) -> list[str]:
        """Two files for each run of pip. Return their paths as pip sees them, less the suffix."""
        scratch, paths = self._mounts["/tmp"], []
        for number, run in enumerate(self._plan.runs, 1):
            name = f"requirements-{number}"
            for suffix, lines in (".txt", run.requirements), (".constraints.txt", run.constraints):
                file = scratch.source / f"{name}{suffix}"
                file.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
                file.chmod(0o644)
            paths.append(str(scratch.target / name))
        return paths


def mark_as_used(workspace: Workspace) -> None:
    """Or cached packages would be removed under the job."""
    with suppress(OSError):
        os.utime(workspace.packages_link)
        package_cache.lease_of(workspace.packages_link.readlink(), workspace.root.name).touch()
