"""Runs a job's `setup`, or gives the job what the same one has left before."""

import asyncio
import os
import shlex
from contextlib import closing, suppress
from functools import partial
from importlib.resources import files
from pathlib import Path

from gardu.messages import Message, lines
from gardu_agent.attempts.software import code_changes, layers
from gardu_agent.attempts.software.cached_layer import Build, CachedLayer
from gardu_agent.context import AttemptContext, SetupResult, operator_variables
from gardu_agent.errors import Abandoned, AttemptError
from gardu_agent.runtimes.base import Mount
from gardu_agent.storage import file_tree
from gardu_agent.workloads.shell import variables
from gardu_agent.workloads.shell.scripts import Code, Script
from gardu_agent.workloads.shell.strict import strict
from gardu_agent.workloads.shell.syntax import line_at

_VARIABLE = "GARDU_SETUP_DIR"
_SCRATCH = ".gardu-setup"  # In TMPDIR, how strict.sh's files start.
_IN_THE_JOBS_SHELL = 'exec "$(command -v bash || echo /bin/sh)" -c "$0" setup'
# In a build's folder. Only the first is mounted, so that the others are as the agent wrote them.
_PREFIX, _HOME, _WORK = "prefix", "home", "work"
_MOST_SEARCHED_BYTES = 2**20
_LEAST_SECRET_LENGTH = 8  # A shorter one is found by chance.
_NO_ROOM = "the node has no room for it"


class _Setup(Build):
    # The paths are in hexadecimal, since JSON cannot hold every file's name.
    read: dict[str, str]  # With each file's digest, from before it ran.
    removed: list[str]
    added: list[str]


def _encoded(paths: list[str]) -> list[str]:
    return [os.fsencode(path).hex() for path in paths]


def _decoded(paths: list[str]) -> list[str]:
    return [os.fsdecode(bytes.fromhex(path)) for path in paths]


class Setup:
    def __init__(self, context: AttemptContext, first: str) -> None:
        """`first` is a shell line of Gardu's own. It lists the code, so call it in a thread."""
        job, workspace = context.assignment, context.workspace
        self._context, self._first, self._work = context, first, workspace.work
        text = (job.setup or "").removeprefix("\ufeff").replace("\r\n", "\n")
        self._script = Script.of_text(text)
        self._what = "The setup" if job.setup else "The project"
        code = Code(self._work)
        code.scripts_of(self._script)  # Which repairs them.
        if code.repaired and job.node_rank == 0:
            names = ", ".join(sorted(code.repaired)[:10])
            context.note(f"Removed Windows line ends or a byte order mark from {names}.")
        self._before = code_changes.listing(self._work)
        link = workspace.packages_link
        below = link.readlink().name if link.is_symlink() else None
        given = sorted(job.env.items()), sorted(job.secrets.items())
        depends_on = first, job.setup, given, code_changes.names_of(self._before), below
        # The agent reads these files outside the job's limits, and a package's build may have
        # left one that is terabytes of holes.
        is_small = sum(one.size_bytes for one in self._before.values()) <= job.max_unpacked_bytes
        self._is_cacheable = is_small and (bool(below) or "packages" not in context.mounts)
        self._layer = CachedLayer(
            context, workspace.setup_link, _Setup, depends_on if self._is_cacheable else None
        )

    async def provide(self) -> None:
        context, layer = self._context, self._layer
        async with layer.turn():
            build = await asyncio.to_thread(layer.take, self._suits)
            if build is None:
                if context.assignment.setup:  # Its output comes only when it has ended.
                    context.note("Running the setup.")
                await asyncio.to_thread(layer.begin)
                try:
                    await self._run_and_keep()
                except (Abandoned, AttemptError):
                    await asyncio.to_thread(layer.discard)
                    raise
        if build:
            await asyncio.to_thread(self._restore, build)
        context.note(f"{self._what} is {'cached' if build else 'done'}.")
        context.add_mount(layer.folder / _PREFIX, "setup", _VARIABLE, is_writable=False)

    def _suits(self, build: _Setup) -> bool:
        # A job that is restarted should go on with what it began with.
        is_current = build.is_fresh or self._context.assignment.attempt_number > 1
        found = (code_changes.digest(self._work / path) for path in _decoded([*build.read]))
        return is_current and list(found) == list(build.read.values())

    def _restore(self, build: _Setup) -> None:
        folder, home = self._layer.folder, self._context.workspace.home
        code_changes.remove(self._work, _decoded(build.removed))
        code_changes.copy(folder / _WORK, self._work, _decoded(build.added))
        code_changes.remove(home, file_tree.names_in(home))  # What a package's build has left.
        code_changes.copy(folder / _HOME, home, file_tree.names_in(folder / _HOME))

    async def _run_and_keep(self) -> None:
        if not self._is_cacheable:
            await self._run()
            return
        # The command may change a file that it has read, so all are read before it runs.
        digests = await asyncio.to_thread(code_changes.digests, self._work, self._before)
        watch = await asyncio.to_thread(code_changes.Watch, self._work, self._before)
        with closing(watch):
            await self._run()
            changes = await asyncio.to_thread(watch.changes)
        if why := await asyncio.to_thread(self._keep, changes, digests):
            self._context.note(f"{self._what} is not cached: {why}.")

    def _keep(self, changes: code_changes.Changes, digests: dict[str, str]) -> str | None:
        """Return why it is not kept, if it is not."""
        folder, home = self._layer.folder, self._context.workspace.home
        try:
            for name, source, paths in (
                (_WORK, self._work, changes.added),
                (_HOME, home, file_tree.names_in(home)),
            ):
                (folder / name).mkdir()
                code_changes.copy(source, folder / name, paths)
            why = self._why_private()
        except OSError:  # The job's disk is too small for a second copy.
            why = _NO_ROOM
        build = _Setup(
            read={os.fsencode(path).hex(): digests[path] for path in changes.read},
            removed=_encoded(changes.removed),
            added=_encoded(changes.added),
        )
        if why is None and self._layer.keep(build):
            return None
        for name in _WORK, _HOME:
            file_tree.remove(folder / name)
        return why or _NO_ROOM

    def _why_private(self) -> str | None:
        """A secret must not outlast the attempt on the node, and a path must suit the next one."""
        job, runtime = self._context.assignment, self._context.node.runtime
        secrets = {n: v.encode() for n, v in job.secrets.items() if len(v) >= _LEAST_SECRET_LENGTH}
        if runtime.has_own_files and not secrets:
            return None
        for entry in file_tree.walk(self._layer.folder):
            text = file_tree.read_from(Path(entry), 0, _MOST_SEARCHED_BYTES)
            if entry.is_symlink():
                text = os.fsencode(os.readlink(entry))
            for name, value in secrets.items():
                if value in text:
                    return f"it has written the secret {name} to a file"
            is_only_a_record = entry.name == "direct_url.json" or entry.name.endswith(".pyc")
            if not (runtime.has_own_files or is_only_a_record) and job.attempt_id.encode() in text:
                return "it has written this job's own paths to a file"
        return None

    async def _run(self) -> None:
        context, job = self._context, self._context.assignment
        prefix = self._layer.folder / _PREFIX
        mounts = {
            name: mount
            for name, mount in context.mounts.items()
            if name in ("work", "home", "/tmp", "packages") or name.startswith("interpreter:")
        }
        mounts |= {"setup": context.mount_of(prefix, "setup"), layers.TOOLS: layers.tools(context)}
        command = ["/bin/sh", "-c", _IN_THE_JOBS_SHELL, self._shell_line()]
        tmp = context.workspace.tmp
        in_tmp = set(file_tree.names_in(tmp))
        result = await context.run_setup(
            command, self._variables(mounts), job.install_timeout_seconds, mounts
        )
        if result.exit_code != 0:
            raise self._failure(result)
        # Or the job would work only when nothing is cached.
        await asyncio.to_thread(code_changes.remove, tmp, set(file_tree.names_in(tmp)) - in_tmp)
        for line in result.lines if job.node_rank == 0 else ():
            context.note(f"setup: {line}")

    def _shell_line(self) -> str:
        write = partial(layers.write_tool, self._context)
        text = (files("gardu_agent.workloads.shell") / "strict.sh").read_text(encoding="utf-8")
        functions = write("strict.sh", text)
        script = write("setup.sh", strict(self._script.text, self._script.statements))
        scratch = self._context.mounts["/tmp"].target / _SCRATCH
        return (
            f"{self._first or ':'} || exit; _gardu_files={shlex.quote(str(scratch))}; "
            f'. {shlex.quote(str(functions))}; eval "$(command -p cat {shlex.quote(str(script))})"'
        )

    def _variables(self, mounts: dict[str, Mount]) -> dict[str, str]:
        context, job = self._context, self._context.assignment
        inherited = context.node.runtime.inherited(context.command_spec("setup", [], mounts))
        work = str(mounts["work"].target)
        fixed = {"PWD": work, "GARDU_WORK_DIR": work, _VARIABLE: str(mounts["setup"].target)}
        fixed |= layers.begin_top(context, mounts, "setup")
        known = {"PATH": inherited.get("PATH", os.defpath)} | context.default_variables() | fixed
        defaults = operator_variables("HF_ENDPOINT$")
        defaults |= {"PIP_NO_CACHE_DIR": "1", "UV_NO_CACHE": "1"}  # Or HOME would keep a copy.
        return defaults | variables.expand_env(job.env, known, inherited) | job.secrets | fixed

    def _failure(self, result: SetupResult) -> AttemptError:
        context, output = self._context, result.tail
        if not context.assignment.setup:
            return AttemptError(
                "requirements_failed", Message("agent.install_failed", output=output)
            )
        parts = [Message("agent.setup_failed", exit_code=result.exit_code, output=output)]
        if result.exit_code is None:
            limit = context.assignment.install_timeout_seconds
            parts = [Message("agent.setup_timed_out", limit=limit, output=output)]
        noted = file_tree.read_from(context.workspace.tmp / f"{_SCRATCH}-line", 0, 20)
        with suppress(ValueError, IndexError):  # It has not reached its first line.
            number = int(noted.split()[0])
            text = line_at(context.masked(self._script.text), number)
            parts.append(Message("agent.failed_at_line", line=number, text=text))
        return AttemptError("setup_failed", lines(*parts))
