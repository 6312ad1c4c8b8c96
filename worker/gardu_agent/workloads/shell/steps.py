"""The commands that a script is sure to reach, with what is still known when it does."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from gardu_agent.workloads.shell.scripts import SOURCES, Script
from gardu_agent.workloads.shell.syntax import Command, Statement, all_commands

# These make no file that a later command could run.
_INERT = {
    *("cd", "date", "echo", "export", "hostname", "ls", "nvidia-smi", "printenv", "printf", "pwd"),
    *("set", "sleep", "trap", "true", "ulimit", "umask", "unset", "which", "[", "test", ":"),
}
_MOVES_FILES = re.compile(r"\b(HOME|CDPATH)\+?=")
_CHANGES_PROGRAMS = re.compile(r"\bPATH\+?=|\b(install|activate|alias|eval|module)\b")


@dataclass(frozen=True)
class Step:
    command: Command
    may_fail: bool  # It is a condition, or its failure is handled.
    is_fatal: bool  # Its failure would end the script.
    folder: str | None  # Where it runs, in the code. None once files may have been made.
    knows_programs: bool  # Nothing before it can have added a program, or changed PATH.


def sure_steps(script: Script, *, knows_programs: bool = True) -> Iterator[Step]:
    stops_at_failure = script.name is None or bool(re.match(r"#!.* -\w*e", script.text))
    folder: str | None = "" if script.name is None else None
    for statement in script.statements:
        is_handled = any(pipeline.after == "||" for pipeline in statement.pipelines)
        is_sure = True
        for pipeline in statement.pipelines:
            is_sure = is_sure and pipeline.after != "||"
            is_last = pipeline is statement.pipelines[-1]
            is_a_condition = pipeline.is_test or (statement.is_a_decision and not is_last)
            may_fail = is_handled or is_a_condition
            # Outside the job's own command, `set -e` passes over a failure before `&&`.
            is_awaited = statement.ampersand_end is None and (is_last or script.name is None)
            for command in pipeline.commands:
                if is_sure and command.kind == "simple":
                    is_fatal = stops_at_failure and is_awaited and not may_fail
                    yield Step(command, may_fail, is_fatal, folder, knows_programs)
                stops_at_failure = _stops_after(command, stops_at_failure)
                is_done = is_sure and is_awaited and not may_fail
                text = script.text[command.start : command.end]
                folder = None if _MOVES_FILES.search(text) else folder
                folder = _folder_after(command, folder, is_sure=is_done)
                sources = any(inner.program in SOURCES for inner in command.with_nested())
                knows_programs = knows_programs and not (sources or _CHANGES_PROGRAMS.search(text))
            is_sure = is_sure and not is_a_condition
        if _may_end_well(statement):
            return


def _stops_after(command: Command, stops_at_failure: bool) -> bool:
    for inner in command.with_nested():
        options = " ".join(word.text for word in inner.argv[1:]) if inner.program == "set" else ""
        if re.search(r"\+\w*e\b|\+o (errexit|pipefail)|\+e", options):
            stops_at_failure = False
        elif inner is command and re.search(r"(^| )-[a-z]*e|-o errexit", options, re.IGNORECASE):
            stops_at_failure = True
    return stops_at_failure


def _folder_after(command: Command, folder: str | None, *, is_sure: bool) -> str | None:
    if folder is None:
        return None
    for inner in command.with_nested():
        writes = any(">" in operator for operator, _ in inner.redirections)
        runs_a_program = inner.kind == "simple" and inner.words
        if writes or (runs_a_program and inner.program not in _INERT):
            return None
        if inner.program == "cd":
            target = inner.argv[-1].value if len(inner.argv) == 2 else None
            is_followed = inner is command and is_sure and target not in (None, "-")
            return os.path.join(folder, target or "") if is_followed else None
    return folder


def _may_end_well(statement: Statement) -> bool:
    for command in all_commands([statement]):
        status = command.words[-1].text if command.words else ""
        if command.program in ("exit", "return") and not re.fullmatch(r"[1-9]\d*", status):
            return True
        if command.words and command.words[0].text == "exec" and len(command.words) > 1:
            return True
    return False
