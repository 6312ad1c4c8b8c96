"""Finds what a shell would misread without failing: syntax from Windows, documents and Slurm."""

import re
from collections.abc import Container, Iterator

from gardu.messages import Message
from gardu_agent.workloads.shell import syntax
from gardu_agent.workloads.shell.scripts import Code, Finding, Script
from gardu_agent.workloads.shell.steps import Step
from gardu_agent.workloads.shell.syntax import (
    ASSIGNMENT,
    Command,
    Statement,
    Word,
)

_PRINTS = {"echo", "printf"}
_LONG_DASH = re.compile(r"-?[\u2010-\u2015\u2212]-?[A-Za-z][\w-]*(=.*)?")
_CURLY_QUOTE = re.compile(r"([\w-]+=)?[\u2018\u201c\u201e][\w$./]")
_WINDOWS_VARIABLE = re.compile(r"%([A-Za-z_]\w+)%|\$env:(\w+)")
_SLURM_VARIABLE = re.compile(r"(?:-[\w-]+=)?\$\{?(SLURM_\w+)\}?")
_OPERATORS = {"&&", "||", "|", ">", ">>", "2>&1"}
_HEADER = re.compile(r"(?:(?:#.*|(?:BASH_ARGV0=|set -- ).*|[ \t]*)\n)*")  # All that sbatch reads.
_DIRECTIVE = re.compile(r"(?m)^#SBATCH[ \t]+(-\w|--[\w-]+)[= \t]*(\S*)")


def in_env(env: dict[str, str], names: Container[str]) -> Iterator[Message]:
    for name, value in env.items():
        for found in _WINDOWS_VARIABLE.finditer(value):
            meant = found[1] or found[2]
            if meant == name or (meant.startswith("GARDU_") and meant in names):
                yield Message("agent.windows_variable", typed=found[0], name=meant)


def in_step(step: Step, script: Script, names: Container[str], code: Code) -> Iterator[Message]:
    """`names` are the job's variables."""
    command = step.command
    if command.program in _PRINTS or step.may_fail:
        return
    sets = command.program == "set" and command.argv[1:] and ASSIGNMENT.match(command.argv[1].text)
    if sets and not re.search(r"\$\{?[1@*]", script.text):
        yield Message("agent.windows_set")
    previous = ""
    for word in [*command.assignments, *command.words]:
        if _LONG_DASH.fullmatch(word.text):
            yield Message("agent.typographic_dash", word=word.text)
        if script.is_argv and word.text in _OPERATORS and not previous.startswith("-"):
            yield Message("agent.operator_in_list", word=word.text)
        if not script.is_argv and _CURLY_QUOTE.match(word.text):
            yield Message("agent.typographic_quote", word=word.text)
        if not script.is_argv and step.knows_programs:
            yield from _slurm_variable(word, script, names)
        yield from _windows_names(word, script, names, code)
        previous = word.text


def _slurm_variable(word: Word, script: Script, names: Container[str]) -> Iterator[Message]:
    """Unset and unquoted, it leaves an argument out."""
    slurm = _SLURM_VARIABLE.fullmatch(word.text)
    if slurm and slurm[1] not in names and not re.search(rf"\b{slurm[1]}:?=", script.text):
        yield Message("agent.slurm_variable", name=slurm[1])


def _windows_names(
    word: Word, script: Script, names: Container[str], code: Code
) -> Iterator[Message]:
    if "'" in word.text:
        return
    typed = word.text.rpartition("=")[2].strip('"')
    if found := _WINDOWS_VARIABLE.match(typed):
        meant = found[1] or found[2]
        # Beside $NAME, %NAME% is a template's placeholder.
        if meant in names and not re.search(rf"\$\{{?{meant}\b", script.text):
            yield Message("agent.windows_variable", typed=found[0], name=meant)
    path = typed.replace("\\", "/")
    if re.search(r"[\w.]\\\w", typed) and code.find(path):
        yield Message("agent.windows_path", path=path)


def left_running(script: Script) -> Iterator[Finding]:
    """As after `nohup python train.py &`, which outlives a terminal and not a job."""
    may_wait_on_exit = any(
        command.program == "trap" for command in syntax.all_commands(script.statements)
    )
    last = _last_background_job(script.statements)
    if last and not may_wait_on_exit:
        yield Finding(Message("agent.left_running"), script, last.start)


def _last_background_job(statements: list[Statement]) -> Statement | None:
    """One that only prints and assignments follow."""
    for statement in reversed(statements):
        first, *others = statement.commands
        if statement.ampersand_end is not None:
            return statement
        if first.kind == "loop" and not (others or first.conditions):
            return _last_background_job(first.bodies[0])
        if not all(c.program in (*_PRINTS, "disown") or _assigns(c) for c in statement.commands):
            break
    return None


def _assigns(command: Command) -> bool:
    return command.kind == "simple" and not command.words and not command.substitutions


def slurm_directives(script: Script, nodes: int, gpus: int) -> Iterator[Finding]:
    """They are comments here, so a job left at one node or GPU would be smaller than they say."""
    header = _HEADER.match(script.text)
    for found in _DIRECTIVE.finditer(header[0] if header else ""):
        option, value = found[1], found[2]
        count = syntax.whole_number(value.rpartition(":")[2])
        if option in ("--array", "-a"):
            cause = Message("agent.sbatch_array")
        elif count is None:
            continue
        elif option in ("--nodes", "-N") and nodes == 1 and count > 1:
            cause = Message("agent.sbatch_nodes", nodes=count)
        elif (option == "--gpus-per-node" or value.startswith("gpu:")) and gpus == 1 and count > 1:
            cause = Message("agent.sbatch_gpus", gpus=count)
        else:
            continue
        yield Finding(cause, script, found.start())
