"""The customer's own command: checked first, and made to stop at its first failure."""

import asyncio
import re
import shlex
from contextlib import suppress
from importlib.resources import files
from pathlib import Path, PurePosixPath

from gardu_agent.context import AttemptContext
from gardu_agent.storage import file_tree
from gardu_agent.storage.file_tree import read_from
from gardu_agent.workloads import gang_tools, slurm
from gardu_agent.workloads.base import Program, Workload
from gardu_agent.workloads.shell import checks, launchers, scripts
from gardu_agent.workloads.shell.scripts import Code, Finding, Script
from gardu_agent.workloads.shell.strict import strict
from gardu_agent.workloads.shell.syntax import line_at

_FOLDER = "command"  # In the workspace. The job may read it.
_MASKED_COPY = "command.txt"  # In the control folder. An agent that takes over has no secrets.
_SCRATCH = ".gardu"  # In TMPDIR, how strict.sh's files start.
_LAUNCHERS = ("torchrun", "accelerate", "accelerate-launch")
_NAMES_A_LAUNCHER = re.compile(r"(?<!which )\b(torchrun|accelerate|torch\.distributed\.run)\b")
_NAMES_A_MODULE = re.compile(r"-m +(accelerate\.commands\.|torch\.distributed\.run\b)")
_RUN_FILE = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"


class Command(Workload):
    async def prepare(self) -> Program:
        job = self._context.assignment
        builder = _ProgramBuilder(self._context)
        if not job.code_id and len(str(job.command)) < 1000:  # A thread would delay its start.
            program, findings = builder.build()
        else:
            program, findings = await asyncio.to_thread(builder.build)
        await checks.require_none(self._context, findings)
        if builder.is_unreadable:
            self._context.note(
                "This command's syntax is new to Gardu. It runs with set -e -o pipefail alone."
            )
        return program

    def failed_lines(self) -> list[tuple[int, str]]:
        workspace = self._context.workspace
        with suppress(OSError, ValueError):
            text = (workspace.control / _MASKED_COPY).read_text(encoding="utf-8", errors="replace")
            numbers = map(int, read_from(workspace.tmp / f"{_SCRATCH}-line", 0, 20).split()[:2])
            return [(n, line_at(text, n)) for n in dict.fromkeys(numbers) if n > 0]
        return []


class _ProgramBuilder:
    def __init__(self, context: AttemptContext) -> None:
        self._context, self._job, self._workspace = context, context.assignment, context.workspace
        self._folder = context.mount_of(
            context.workspace.root / _FOLDER, _FOLDER, is_writable=False
        )
        self.is_unreadable = False

    def build(self) -> tuple[Program, list[Finding]]:
        command = self._as_typed()
        own = Script.of_argv(command) if isinstance(command, list) else Script.of_text(command)
        code = Code(self._workspace.work)
        code.repair_shell_scripts(data=self._inputs(code))
        found = [own, *code.scripts_of(own)]
        if code.repaired and self._job.node_rank == 0:
            names = ", ".join(sorted(code.repaired)[:10])
            self._context.note(f"Removed Windows line ends or a byte order mark from {names}.")
        gang = self._gang(found, code)
        shims = self._write_shims(found, gang)
        if gang.has_head and self._job.node_rank:
            return Program(gang_tools.WAIT_FOR_HEAD, shims, has_slurm=gang.has_slurm), []
        # An environment that a script activates comes first on PATH, but not before a function.
        exports = f". {shlex.quote(str(self._folder.target / 'functions.sh'))}; " if shims else ""
        if isinstance(command, str):
            self.is_unreadable = own.trouble is not None
            if not _is_one_program(own):
                command = exports + self._strict_line(own)
            elif found[1:]:
                command = exports + command
        elif exports and found[1:] and _is_bash(command, found[1]):
            command = ["bash", "-c", f'{exports}exec "$@"', "bash", *command]
        source = str(self._folder.target / "typed")
        results = checks.findings(self._context, found, code, gang, source)
        if any(source in (finding.unless or "") for finding in results):
            self._write("typed", own.text)
        return Program(command, shims, expands_variables=True, has_slurm=gang.has_slurm), results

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
        node, job = self._context.node, self._job
        has_all_gpus = len(job.devices) == node.inventory.count
        has_head = job.launch == "head"
        if has_head:
            may_work_apart = launchers.reaches_other_nodes(found)
        else:
            may_work_apart = job.nodes > 1 and launchers.may_work_apart(
                found, job.env, code, job.nodes
            )
        shares_gpus = bool(node.inventory.gpus) and not (node.runtime.is_isolated or has_all_gpus)
        tools = {"ssh", "scp", "pdsh"} if has_head or job.nodes > 1 else set()
        if slurm.is_wanted(job, found):
            tools |= slurm.TOOLS
        return launchers.Gang(job.nodes, may_work_apart, shares_gpus, has_head, tools)

    def _write_shims(self, found: list[Script], gang: launchers.Gang) -> Path | None:
        text = "\n".join(script.text for script in found)
        if not gang.tools and not _NAMES_A_LAUNCHER.search(text):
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
        if gang.may_work_apart or gang.has_head:
            self._write("may-work-apart", "")
        if gang.has_head:
            self._write("has-head", "")
        for tool in gang.tools:
            self._write(f"bin/{tool}", gang_tools.shim(self._context, tool))
        return self._folder.target / "bin"

    def _strict_line(self, script: Script) -> str:
        masked = self._context.masked(script.text)
        (self._workspace.control / _MASKED_COPY).write_text(masked, encoding="utf-8")
        scratch = shlex.quote(str(self._context.mounts["/tmp"].target / _SCRATCH))
        functions = self._write("strict.sh", _own_file("strict.sh"))
        # In a file, since with its insertions it may be too long for an argument.
        edited = self._write("script", strict(script.text, script.statements))
        return (
            f"_gardu_files={scratch}; . {shlex.quote(str(functions))}; "
            f'eval "$(command -p cat {shlex.quote(str(edited))})"'
        )

    def _write(self, name: str, text: str) -> Path:
        """Return where the job finds it."""
        self._context.mounts[_FOLDER] = self._folder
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
