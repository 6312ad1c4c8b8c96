"""Prepares an attempt's command, and afterwards says at which line it failed."""

import asyncio
import os
import re
import shlex
import stat
from collections.abc import Callable
from contextlib import suppress
from importlib.resources import files
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from gardu_agent import context
from gardu_agent.attempts import launch
from gardu_agent.runtimes.base import Mount
from gardu_agent.storage import file_tree
from gardu_agent.storage.workspace import Workspace
from gardu_agent.supervisor.client import masks_of
from gardu_agent.supervisor.masking import Masker
from gardu_agent.workloads.shell import checks, launchers, scripts
from gardu_agent.workloads.shell.finding import Finding
from gardu_agent.workloads.shell.scripts import Code, Script
from gardu_agent.workloads.shell.strict import strict
from gardu_agent.workloads.shell.syntax import line_at

_FOLDER = "command"  # In the workspace. The job may read it.
_MASKED_COPY = "command.txt"  # In the control folder. An agent that takes over has no secrets.
_SCRATCH = ".gardu"  # In TMPDIR, how strict.sh's files start.
_LAUNCHERS = ("torchrun", "accelerate", "accelerate-launch")
_NAMES_A_LAUNCHER = re.compile(r"(?<!which )\b(torchrun|accelerate|torch\.distributed\.run)\b")
_NAMES_A_MODULE = re.compile(r"-m +(accelerate\.commands\.|torch\.distributed\.run\b)")
_RUN_FILE = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"


class JobCommand(NamedTuple):
    command: str | list[str]
    shims: Path | None = None  # The folder to put first on PATH.


async def prepare(
    helper: context.Chores, mounts: dict[str, Mount], note: Callable[[str], None]
) -> JobCommand:
    """Adds the mount of what it writes. Raises `StagingError` if the command cannot work."""
    job = helper.assignment
    if job.recipe or job.is_notebook:
        return JobCommand(job.command)
    preparer = _Preparer(helper, mounts, note)
    # A thread costs a bare job a part of its start.
    is_slight = not job.code_id and len(str(job.command)) < 1000
    prepared, found = preparer.run() if is_slight else await asyncio.to_thread(preparer.run)
    await checks.require_none(helper, found, mounts)
    if preparer.is_unreadable:
        note("This command's syntax is new to Gardu. It runs with set -e -o pipefail alone.")
    return prepared


class _Preparer:
    def __init__(
        self, helper: context.Chores, mounts: dict[str, Mount], note: Callable[[str], None]
    ) -> None:
        self._helper, self._job, self._workspace = helper, helper.assignment, helper.workspace
        self._mounts, self._note = mounts, note
        self._folder = launch.mount(
            helper.node, helper.workspace.root / _FOLDER, _FOLDER, is_writable=False
        )
        self.is_unreadable = False

    def run(self) -> tuple[JobCommand, list[Finding]]:
        command = self._as_typed()
        own = Script.of_argv(command) if isinstance(command, list) else Script.of_text(command)
        code = Code(self._workspace.work)
        code.mend_shell_scripts(data=self._inputs(code))
        found = [own, *code.scripts_of(own)]
        if code.mended and self._job.node_rank == 0:
            names = ", ".join(sorted(code.mended)[:10])
            self._note(f"Removed Windows line ends or a byte order mark from {names}.")
        gang = self._gang(found, code)
        shims = self._write_shims(found, gang)
        # An environment that a script activates comes first on PATH, but not before a function.
        exports = f". {shlex.quote(str(self._folder.target / 'functions.sh'))}; " * bool(shims)
        if isinstance(command, str):
            self.is_unreadable = own.trouble is not None
            if not _is_one_program(own):
                command = exports + self._strict_line(own)
            elif found[1:]:
                command = exports + command
        elif exports and found[1:] and _is_bash(command, found[1]):
            command = ["bash", "-c", f'{exports}exec "$@"', "bash", *command]
        source = str(self._folder.target / "typed")
        results = checks.findings(self._helper, found, code, gang, source)
        if any(source in (finding.unless or "") for finding in results):
            self._write("typed", own.text)
        return JobCommand(command, shims), results

    def _as_typed(self) -> str | list[str]:
        if isinstance(self._job.command, list):
            return self._job.command
        text = self._job.command.removeprefix("\ufeff").replace("\r\n", "\n")
        if scripts.is_for_a_shell(text):
            return text
        interpreter = scripts.interpreter_of(text)
        if PurePosixPath(interpreter[0]).name.startswith("python"):
            # So that it imports from the job's folder.
            return [*interpreter, "-c", _RUN_FILE, str(self._write("script", text))]
        return [*interpreter, str(self._write("script", text))]

    def _inputs(self, code: Code) -> set[str]:
        pattern = PurePosixPath(self._job.inputs or "").parts
        names = code.names if pattern else ()
        return {name for name in names if file_tree.matches(PurePosixPath(name).parts, pattern)}

    def _gang(self, found: list[Script], code: Code) -> launchers.Gang:
        node, job = self._helper.node, self._job
        has_all_gpus = len(job.devices) == node.inventory.count
        return launchers.Gang(
            job.nodes,
            may_work_apart=job.nodes > 1
            and launchers.may_work_apart(found, job.env, code, job.nodes),
            shares_gpus=bool(node.inventory.gpus)
            and not (node.runtime.is_isolated or has_all_gpus),
        )

    def _write_shims(self, found: list[Script], gang: launchers.Gang) -> Path | None:
        text = "\n".join(script.text for script in found)
        if gang.nodes == 1 and not _NAMES_A_LAUNCHER.search(text):
            return None
        names = [*_LAUNCHERS]
        names += ["python", "python3"] if _NAMES_A_MODULE.search(text) else []
        names += ["deepspeed"] if gang.nodes > 1 and "deepspeed" in text else []
        functions = []
        for name in names:
            shim = self._write(f"bin/{name}", _own_file("shim.sh"))
            functions.append(f'{name}() {{ {shlex.quote(str(shim))} "$@"; }}; export -f {name}')
        definitions = shlex.quote("\n".join(functions))
        self._write("functions.sh", f'[ -z "${{BASH-}}" ] || eval {definitions}\n')
        self._write("launch_in_job.py", _own_file("launch_in_job.py"))
        if gang.may_work_apart:
            self._write("may-work-apart", "")
        return self._folder.target / "bin"

    def _strict_line(self, script: Script) -> str:
        masked = Masker(masks_of(self._job)).whole(script.text.encode())
        (self._workspace.control / _MASKED_COPY).write_bytes(masked)
        scratch = shlex.quote(str(self._mounts["/tmp"].target / _SCRATCH))
        functions = self._write("strict.sh", _own_file("strict.sh"))
        # In a file, since with its insertions it may be too long for an argument.
        edited = self._write("script", strict(script.text, script.statements))
        return (
            f"_gardu_files={scratch}; . {shlex.quote(str(functions))}; "
            f'eval "$(command -p cat {shlex.quote(str(edited))})"'
        )

    def _write(self, name: str, text: str) -> Path:
        """Return where the job finds it."""
        self._mounts[_FOLDER] = self._folder
        path = self._folder.source / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        for made in (path, path.parent, self._folder.source):
            made.chmod(0o755)
        return self._folder.target / name


def _own_file(name: str) -> str:
    return (files("gardu_agent.workloads.shell") / name).read_text(encoding="utf-8")


def _is_one_program(script: Script) -> bool:
    """Then the shell gives way to it, and its status is the job's."""
    commands = [command for statement in script.statements for command in statement.commands]
    if len(commands) != 1:
        return False
    return commands[0].kind == "simple" and commands[0].program not in (*scripts.SOURCES, "eval")


def _is_bash(argv: list[str], script: Script) -> bool:
    return any(word.endswith("bash") for word in (argv[0], *scripts.interpreter_of(script.text)))


def failed_lines(workspace: Workspace) -> list[tuple[int, str]]:
    """The line that the script had reached, and then, in a function, the line that called it."""
    with suppress(OSError, ValueError):
        text = (workspace.control / _MASKED_COPY).read_text(encoding="utf-8", errors="replace")
        # The job could have put anything in its place.
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(workspace.tmp / f"{_SCRATCH}-line", flags), "rb") as file:
            is_plain = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            numbers = map(int, file.read(20).split()[:2] if is_plain else ())
        return [(number, line_at(text, number)) for number in dict.fromkeys(numbers) if number > 0]
    return []
