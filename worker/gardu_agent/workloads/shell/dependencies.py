"""Finds the programs, files and syntax that a command cannot run without."""

import os
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from gardu_agent.workloads.shell import launchers, scripts
from gardu_agent.workloads.shell.finding import Finding, Unrunnable
from gardu_agent.workloads.shell.scripts import Code, Script
from gardu_agent.workloads.shell.steps import Step
from gardu_agent.workloads.shell.syntax import Word, all_commands

_BUILTINS = {".", ":", "[", "cd", "exit", "export", "set", "source", "trap", "wait"}
_OF_SLURM = {"srun", "sbatch", "salloc", "scontrol"}
# No ordinary command before them would have installed these.
_OF_A_CLUSTER = {"module", "ml", "conda", "mamba", "mpirun", "mpiexec", "sudo"}
_WINDOWS_PYTHONS = {"py", "py.exe", "python.exe"}


@dataclass(frozen=True)
class Surroundings:
    code: Code
    is_isolated: bool
    functions: set[str]  # That any of the scripts defines.
    can_look_up: bool  # The job leaves PATH and HOME as they are.
    surely_has: Callable[[str], bool]  # A program. False means only that the job must be asked.


def of_step(step: Step, script: Script, around: Surroundings) -> Iterator[Finding]:
    program, position = step.command.program, step.command.start
    if not program or program in around.functions:
        return
    if program in _OF_SLURM and not step.is_asked and not _has_a_stand_in(program, script, around):
        cause = Unrunnable(
            f"There is no {program}, since Slurm does not run this job. "
            "The command runs once on each node, and torchrun starts one process for each GPU."
        )
        yield Finding(cause, script, position, exit_code=127)
    if program.startswith("--"):
        cause = Unrunnable(
            "It starts with an option. End the line above with a backslash, and no space."
        )
        yield Finding(cause, script, position, exit_code=127)
    if not step.is_fatal:
        return
    if program == "sudo" and around.is_isolated:
        cause = Unrunnable("A job cannot become root. Use 'requirements', or an 'image'.")
        yield Finding(cause, script, position)
    if step.knows_programs and around.can_look_up and not step.command.assignments:
        yield from _program(program, step, script, around)
    if step.folder is not None:
        yield from _files(step, step.folder, script, around)


def _has_a_stand_in(program: str, script: Script, around: Surroundings) -> bool:
    is_a_file = any(PurePosixPath(name).name == program for name in around.code.names)
    return is_a_file or f"alias {program}=" in script.text


def _program(program: str, step: Step, script: Script, around: Surroundings) -> Iterator[Finding]:
    position = step.command.start
    if program == "conda" and [word.text for word in step.command.argv[1:2]] == ["activate"]:
        cause = Unrunnable(
            "'conda activate' needs an image that has conda, and before it the line "
            "eval \"$(conda shell.bash hook)\". Or list the packages in 'requirements'."
        )
        yield Finding(cause, script, position, 'test "$(command -v conda)" = conda')
    is_certain = step.folder is not None or program in _OF_A_CLUSTER
    is_builtin = program in _BUILTINS and not script.is_argv
    if is_certain and "/" not in program and not is_builtin and not around.surely_has(program):
        cause = _no_program(program, around.code)
        yield Finding(cause, script, position, f"command -v -- {shlex.quote(program)}", 127)


def _no_program(program: str, code: Code) -> Unrunnable:
    if code.find(program):
        return Unrunnable(f"Cannot run {program!r}: not found. Write ./{program}.")
    if program in _WINDOWS_PYTHONS:
        return Unrunnable(f"Cannot run {program!r}: not found. Write python.")
    if program == "python":
        return Unrunnable(f"Cannot run {program!r}: not found. The image may have python3.")
    return Unrunnable(f"Cannot run {program!r}: not found. Use 'requirements', or an 'image'.")


def _files(step: Step, folder: str, script: Script, around: Surroundings) -> Iterator[Finding]:
    command = step.command
    launch = launchers.launch_of(command)
    word, exit_code = scripts.script_word(command), 127
    if launch and launch.script:
        word, exit_code = launch.script, 2
    elif command.program == "cd" and len(command.argv) == 2 and command.argv[1].text != "-":
        word, exit_code = command.argv[1], 1
    if word is None:
        return
    if re.fullmatch(r"~/[\w./-]+", word.text) and around.can_look_up:
        cause = Unrunnable(f"There is no {word.text}. A job's home starts empty.")
        yield Finding(cause, script, command.start, f"test -e {word.text}", exit_code)
    if word.value is None:
        return
    name = os.path.join(folder, word.value)
    if around.code.find(name) is None:
        # A shell also looks for a script on PATH.
        test = f"test -e {shlex.quote(name)} || command -v -- {shlex.quote(word.value)}"
        yield Finding(_no_file(word, name, around.code), script, command.start, test, exit_code)
    elif word is command.argv[0]:
        yield from _interpreter(name, script, command.start, around)


def _no_file(word: Word, name: str, code: Code) -> Unrunnable:
    typed = word.text if "\\" in word.text else name
    # Windows and macOS take a name in any case.
    last_part = PurePosixPath(typed.replace("\\", "/")).name.lower()
    near = (found for found in code.names if found.rpartition("/")[2].lower() == last_part)
    if meant := min(near, key=len, default=None):
        return Unrunnable(f"The job's folder has no {typed!r}. Did you mean {meant!r}?")
    return Unrunnable(f"There is no {typed!r}. A job has only the folder that was uploaded.")


def _interpreter(
    name: str, script: Script, position: int, around: Surroundings
) -> Iterator[Finding]:
    words = scripts.interpreter_of(around.code.text_of(name) or "")
    if not words and name.endswith(".py"):
        cause = Unrunnable(f"{name!r} has no #! line. Write python before it.")
        yield Finding(cause, script, position)
    if words and around.can_look_up and not around.surely_has(words[0]):
        cause = Unrunnable(f"The #! line of {name!r} names {words[0]!r}, which is not there.")
        yield Finding(cause, script, position, f"command -v -- {shlex.quote(words[0])}", 127)


def of_bash(script: Script) -> Iterator[Finding]:
    """What a plain sh takes for something else, where it is no syntax error."""
    cause = Unrunnable("It needs bash, which the image does not have.")
    for command in all_commands(script.statements):
        if script.text.startswith("[[", command.start):
            yield Finding(cause, script, command.start, "eval '[[ 1 ]]'")
        elif command.kind == "test":
            yield Finding(cause, script, command.start, "eval '((1))'")
        if any(operator.startswith("&") for operator, _ in command.redirections):
            yield Finding(cause, script, command.start, 'test -z "$(eval "echo 1 &>/dev/null")"')
