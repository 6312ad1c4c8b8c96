"""Finds the programs, files and syntax that a command cannot run without."""

import os
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from gardu.messages import Message
from gardu_agent.workloads.shell import launchers, scripts
from gardu_agent.workloads.shell.scripts import Code, Finding, Script
from gardu_agent.workloads.shell.steps import Step
from gardu_agent.workloads.shell.syntax import Word, all_commands

_BUILTINS = {".", ":", "[", "cd", "exit", "export", "set", "source", "trap", "wait"}
_OF_SLURM = {"srun", "sbatch", "salloc", "scontrol"}
# No ordinary command before them would have installed these.
_OF_A_CLUSTER = {"module", "ml", "conda", "mamba", "mpirun", "mpiexec", "sudo"}
_WINDOWS_PYTHONS = {"py", "py.exe", "python.exe"}


@dataclass(frozen=True)
class JobEnvironment:
    code: Code
    is_isolated: bool
    functions: set[str]  # That any of the scripts defines, and the tools that Gardu supplies.
    can_look_up: bool  # The job leaves PATH and HOME as they are.
    surely_has: Callable[[str], bool]  # A program. False means only that the job must be asked.


def of_step(step: Step, script: Script, env: JobEnvironment) -> Iterator[Finding]:
    program, position = step.command.program, step.command.start
    if not program or program in env.functions:
        return
    if program in _OF_SLURM and not step.may_fail and not _has_a_stand_in(program, script, env):
        cause = Message("agent.slurm_program", program=program)
        yield Finding(cause, script, position, exit_code=127)
    if program.startswith("--"):
        cause = Message("agent.starts_with_option")
        yield Finding(cause, script, position, exit_code=127)
    if not step.is_fatal:
        return
    if program == "sudo" and env.is_isolated:
        cause = Message("agent.no_root")
        yield Finding(cause, script, position)
    if step.knows_programs and env.can_look_up and not step.command.assignments:
        yield from _program(program, step, script, env)
    if step.folder is not None:
        yield from _files(step, step.folder, script, env)


def _has_a_stand_in(program: str, script: Script, env: JobEnvironment) -> bool:
    is_a_file = any(PurePosixPath(name).name == program for name in env.code.names)
    return is_a_file or f"alias {program}=" in script.text


def _program(program: str, step: Step, script: Script, env: JobEnvironment) -> Iterator[Finding]:
    position = step.command.start
    if program == "conda" and [word.text for word in step.command.argv[1:2]] == ["activate"]:
        cause = Message("agent.conda_activate")
        yield Finding(cause, script, position, 'test "$(command -v conda)" = conda')
    is_certain = step.folder is not None or program in _OF_A_CLUSTER
    is_builtin = program in _BUILTINS and not script.is_argv
    if is_certain and "/" not in program and not is_builtin and not env.surely_has(program):
        cause = _no_program(program, env.code)
        yield Finding(cause, script, position, f"command -v -- {shlex.quote(program)}", 127)


def _no_program(program: str, code: Code) -> Message:
    if code.find(program):
        return Message("agent.program_in_folder", program=program)
    if program in _WINDOWS_PYTHONS:
        return Message("agent.program_of_windows", program=program)
    if program in ("module", "ml"):
        return Message("agent.program_of_modules", program=program)
    if program == "python":
        return Message("agent.program_may_be_python3", program=program)
    return Message("agent.program_missing", program=program)


def _files(step: Step, folder: str, script: Script, env: JobEnvironment) -> Iterator[Finding]:
    command = step.command
    launch = launchers.launch_of(command)
    word, exit_code = scripts.script_word(command), 127
    if launch and launch.script:
        word, exit_code = launch.script, 2
    elif command.program == "cd" and len(command.argv) == 2 and command.argv[1].text != "-":
        word, exit_code = command.argv[1], 1
    if word is None:
        return
    if re.fullmatch(r"~/[\w./-]+", word.text) and env.can_look_up:
        cause = Message("agent.home_is_empty", path=word.text)
        yield Finding(cause, script, command.start, f"test -e {word.text}", exit_code)
    if word.value is None:
        return
    name = os.path.join(folder, word.value)
    if env.code.find(name) is None:
        # A shell also looks for a script on PATH.
        test = f"test -e {shlex.quote(name)} || command -v -- {shlex.quote(word.value)}"
        yield Finding(_no_file(word, name, env.code), script, command.start, test, exit_code)
    elif word is command.argv[0]:
        yield from _interpreter(name, script, command.start, env)


def _no_file(word: Word, name: str, code: Code) -> Message:
    typed = word.text if "\\" in word.text else name
    # Windows and macOS take a name in any case.
    last_part = PurePosixPath(typed.replace("\\", "/")).name.lower()
    near = (found for found in code.names if found.rpartition("/")[2].lower() == last_part)
    if meant := min(near, key=len, default=None):
        return Message("agent.file_misspelt", typed=typed, meant=meant)
    return Message("agent.file_missing", typed=typed)


def _interpreter(
    name: str, script: Script, position: int, env: JobEnvironment
) -> Iterator[Finding]:
    words = scripts.interpreter_of(env.code.text_of(name) or "")
    if not words and name.endswith(".py"):
        cause = Message("agent.no_shebang", name=name)
        yield Finding(cause, script, position)
    if words and env.can_look_up and not env.surely_has(words[0]):
        cause = Message("agent.no_interpreter", name=name, program=words[0])
        yield Finding(cause, script, position, f"command -v -- {shlex.quote(words[0])}", 127)


def of_bash(script: Script) -> Iterator[Finding]:
    """What a plain sh takes for something else, where it is no syntax error."""
    cause = Message("agent.needs_bash")
    for command in all_commands(script.statements):
        if script.text.startswith("[[", command.start):
            yield Finding(cause, script, command.start, "eval '[[ 1 ]]'")
        elif command.kind == "test":
            yield Finding(cause, script, command.start, "eval '((1))'")
        if any(operator.startswith("&") for operator, _ in command.redirections):
            yield Finding(cause, script, command.start, 'test -z "$(eval "echo 1 &>/dev/null")"')
