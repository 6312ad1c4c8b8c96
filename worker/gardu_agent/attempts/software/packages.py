"""Installs a job's `python` and `requirements`, and keeps them for its organisation."""

import asyncio
import json
import re
import shlex
from functools import partial
from pathlib import Path

from pydantic import BaseModel, ValidationError

from gardu.errors import InputError
from gardu.messages import Message, message_of
from gardu.protocol.agent import Software, Version, Versions
from gardu.spec import uv_lock
from gardu.spec.requirements_file import is_remote
from gardu_agent.attempts.software import interpreters, layers, pip_plan, versions
from gardu_agent.attempts.software.cached_layer import Build, CachedLayer
from gardu_agent.attempts.software.in_job import install
from gardu_agent.context import AttemptContext, SetupResult, operator_variables
from gardu_agent.errors import Abandoned, AttemptError
from gardu_agent.storage import file_tree

_PLACES = ("INDEX_URL", "EXTRA_INDEX_URL", "FIND_LINKS")
_PIP_OPTIONS = (*_PLACES, "NO_INDEX", "TRUSTED_HOST", "PRE", "NO_BUILD_ISOLATION")
_JOBS_VARIABLES = [f"PIP_{name}" for name in _PIP_OPTIONS]
# Not an index, since uv takes a lock that names another for a stale one.
_OPERATORS_VARIABLES = "PIP_|UV_(PYTHON_|HTTP_|NATIVE_TLS|SYSTEM_CERTS|OFFLINE)"


class _Result(BaseModel):
    """What `in_job/install.py` says."""

    python: Version
    inherited: Versions
    resolved: Versions  # By pip, from an index.
    projects: list[str]


class _Packages(Build, _Result):
    installed: Versions

    def has(self, pins: dict[str, str]) -> bool:
        found = self.inherited | self.installed
        return all(found.get(name, version) == version for name, version in pins.items())


class Packages:
    def __init__(self, context: AttemptContext, *, has_engine: bool) -> None:
        """It reads the code's requirements files, so call it in a thread."""
        node, job, workspace = context.node, context.assignment, context.workspace
        self._context = context
        self._mounts = {name: context.mounts[name] for name in ("work", "home", "/tmp")}
        # Where the GPUs cannot be taken away, nothing of the customer's may run.
        self._only_wheels = not node.runtime.hides_gpus
        try:
            self._lock, entries = uv_lock.take_from(job.requirements, workspace.work)
            if self._lock and self._only_wheels:
                if any(map(uv_lock.is_named_itself, job.requirements)):
                    raise pip_plan.not_on_the_index("uv.lock")
                context.note("uv.lock is not used on Kubernetes. pip reads pyproject.toml.")
                self._lock, entries = None, job.requirements
            self._python = job.python or (uv_lock.python_of(self._lock) if self._lock else None)
            self._plan = pip_plan.plan(
                entries,
                workspace.work,
                self._mounts["work"].target,
                only_index=self._only_wheels,
                has_engine=has_engine,
            )
        except InputError as error:
            message = Message("agent.requirements_unusable", cause=message_of(error))
            raise AttemptError("requirements_failed", message) from None
        self._has_entries, self._has_engine = bool(entries), has_engine
        given = {} if self._only_wheels else job.env | job.secrets
        names = [*_JOBS_VARIABLES, *sorted(self._plan.variables)]
        names += sorted(name for name in given if name.startswith("UV_"))
        self._env = {name: given[name] for name in names if name in given}
        self._interpreters = []
        if self._python and not context.image:
            self._interpreters = interpreters.of_version(self._python)
        self._layer = CachedLayer(context, workspace.packages_link, _Packages, self._depends_on())

    async def provide(self) -> list[str]:
        """Return the requirements for a uv.lock's own projects, which are yet to be installed."""
        context = self._context
        context.mounts |= interpreters.mounts(self._interpreters)
        build = await self._take_or_install(context.assignment.pinned_packages)
        context.pinned_packages = build.resolved
        context.on_change()
        # Of a gang's nodes, the first that the server hears from decides for all.
        while context.assignment.nodes > 1 and context.assignment.pinned_packages is None:
            if context.stopping.is_set():
                raise Abandoned
            await asyncio.sleep(0.01)
        if not build.has(context.assignment.pinned_packages or {}):
            build = await self._take_or_install(context.assignment.pinned_packages)
        context.add_mount(self._layer.folder, "packages", is_writable=False)
        context.has_uv_lock = self._lock is not None
        context.software = Software(
            python=build.python, inherited=build.inherited, installed=build.installed
        )
        return build.projects

    async def _take_or_install(self, pins: dict[str, str] | None) -> _Packages:
        layer, note = self._layer, self._context.note
        what = "The requirements are" if self._context.assignment.requirements else "Python is"
        async with layer.turn():
            if build := await asyncio.to_thread(layer.take, partial(self._suits, pins)):
                note(f"{what} cached.")
                return build
            await asyncio.to_thread(layer.begin)
            try:
                build = await self._install(pins or {})
            except (Abandoned, AttemptError) as error:
                await asyncio.to_thread(layer.discard)
                # An index that is down must not stop a job that ran yesterday.
                may_be_old = isinstance(error, AttemptError) and pins is None
                if may_be_old and (build := await asyncio.to_thread(layer.take, lambda _: True)):
                    note("The requirements could not be resolved again, so they are as cached.")
                    return build
                raise
            if pins:  # They may be old, and so are no answer for another job.
                build.made_at = 0
            if not await asyncio.to_thread(layer.keep, build):
                note("The node's cache cannot take the requirements.")
        note(f"{what} installed.")
        return build

    def _suits(self, pins: dict[str, str] | None, build: _Packages) -> bool:
        if pins is not None:
            return build.has(pins)
        lines = [line for line in self._plan.lines if line.requirement or line.options.editable]
        has_url = any(not (line.is_on_an_index or line.reads_local_files) for line in lines)
        exact = {line.name for line in lines if re.search(r"^[^;]*==[^*;]*(;|$)", line.requirement)}
        # An engine's own dependencies are gigabytes, for which a replica's requests would wait.
        names = {line.name for line in lines} if self._has_engine else build.resolved.keys()
        return build.is_fresh or (names <= exact and not has_url)

    def _depends_on(self) -> object | None:
        job, plan, lock = self._context.assignment, self._plan, self._lock
        if plan.is_editable or plan.reads_other_files:
            return None
        places = [p for name in _PLACES for p in self._env.get(f"PIP_{name}", "").split()]
        uses_code = any(line.reads_local_files for line in plan.lines)
        uses_code |= not all(map(is_remote, places)) or bool(lock and lock.reads_other_files)
        wanted = job.requirements, [(line.text, line.is_constraint) for line in plan.lines], lock
        return wanted, self._env, uses_code and job.code_id, self._python, self._interpreters

    async def _install(self, pins: dict[str, str]) -> _Packages:
        context, folder = self._context, self._layer.folder
        mounts = self._mounts | interpreters.mounts(self._interpreters)
        mounts[layers.TOOLS] = layers.tools(context)
        # Under another name than the layer's, which is not to be on PATH while it is made.
        mounts["new packages"] = new = context.mount_of(folder, "packages")
        plan_file = layers.write_tool(context, "plan.json", self._plan_as_json(new.target, pins))
        command = layers.install_command(context, "main", plan_file)
        env = operator_variables(_OPERATORS_VARIABLES) | self._env
        limit = context.assignment.install_timeout_seconds
        result = await context.run_setup(command, env, limit, mounts)
        if result.exit_code != 0:
            raise self._failure(result)
        said = file_tree.read_from(folder / install.RESULT_FILE, 0, versions.MOST_FILE_BYTES)
        try:
            installed = versions.bounded(versions.in_layer(folder))
            return _Packages(**dict(_Result.model_validate_json(said)), installed=installed)
        except ValidationError:  # A package's build can write anything there.
            raise self._failure(result) from None

    def _plan_as_json(self, folder: Path, pins: dict[str, str]) -> str:
        runs = []
        for number, run in enumerate(self._plan.runs if self._has_entries else [], 1):
            options = ["--only-binary=:all:"] if self._only_wheels else []
            for flag, name, lines in (
                ("-r", f"requirements-{number}.txt", run.requirements),
                ("-c", f"constraints-{number}.txt", run.constraints),
            ):
                text = "".join(f"{line}\n" for line in lines)
                options += [flag, str(layers.write_tool(self._context, name, text))]
            runs.append({"options": options, "has_hashes": run.has_hashes})
        uv_options = []
        if self._lock:
            uv_options = [f"--directory=./{self._lock.folder}"]
            uv_options += [f"--extra={extra}" for extra in self._lock.extras]
        return json.dumps(
            {
                "folder": str(folder),
                "python": self._python,
                "interpreters": list(map(str, self._interpreters)),
                "uv_options": uv_options,
                "pip_runs": runs,
                "pins": pins,
            }
        )

    def install_projects_line(self, projects: list[str]) -> str:
        """For a shell in the job's folder. uv gives their paths from the lock's folder."""
        folder = shlex.quote(f"./{self._lock.folder if self._lock else ''}")
        lines = shlex.join(projects)
        pip = "python -m pip install --no-deps --no-input --disable-pip-version-check --quiet"
        return f"(cd {folder} && printf '%s\\n' {lines} | {pip} -r /dev/stdin)"

    def _failure(self, result: SetupResult) -> AttemptError:
        job, output = self._context.assignment, result.tail
        if result.exit_code == install.NO_INTERPRETER_EXIT_CODE:
            message = Message("agent.no_such_python", version=self._python, output=output)
            return AttemptError("python_unavailable", message)
        message = Message("agent.install_failed", output=output)
        if result.exit_code is None:
            limit = job.install_timeout_seconds
            message = Message("agent.install_timed_out", limit=limit, output=output)
        return AttemptError("requirements_failed", message)
