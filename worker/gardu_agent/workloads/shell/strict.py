"""Makes a shell script stop at its first failure, and record the line.

`set -e -o pipefail` does most of it. The calls that are inserted here, to the functions of
strict.sh, do the rest. No line is added, so the shell's own messages keep their line numbers.
"""

import re
from enum import Enum, auto
from pathlib import PurePosixPath

from gardu_agent.workloads.shell import syntax
from gardu_agent.workloads.shell.syntax import (
    Command,
    Pipeline,
    Statement,
    all_commands,
)

# These read what the last command left behind, so nothing may come between the two.
_LOOKS_BACK = re.compile(r"PIPESTATUS|\$\{?_\b")
# These ignore SIGPIPE and exit with an error of their own once their reader has gone.
_IGNORES_SIGPIPE = re.compile(r"python[\d.]*|pip[\d.]*|.*\.py|conda|curl|hf|node|uv")
_EARLY_READERS = {"head", "grep", "sed", "awk"}
# Another shell gets such a function's text, and has none of strict.sh.
_HANDS_ON_FUNCTIONS = re.compile(r"\b(export|declare|typeset) +-\w*f")


class _Place(Enum):
    MAIN = auto()
    FUNCTION = auto()
    UNTRACKED = auto()  # A condition, or what runs beside the main shell.


def strict(text: str, script: list[Statement]) -> str:
    editor = _Editor(text, script)
    editor.statements(script, _Place.MAIN)
    pieces, done = [], 0
    # The sort is stable, so what opens first at a position closes last.
    for position, insertion in sorted(editor.insertions, key=lambda edit: edit[0]):
        pieces += [text[done:position], insertion]
        done = position
    return "".join([*pieces, text[done:]])


def _call(function: str) -> str:
    """Unseen under `set -x`."""
    return f"{{ _gardu_{function}; }} 2>/dev/null"


def _call_keeping_status(function: str) -> str:
    """The function returns the last status, for `$?`, and `&& :` keeps `set -e` from seeing it."""
    return f"{{ _gardu_{function} && :; }} 2>/dev/null; "


class _Editor:
    def __init__(self, text: str, script: list[Statement]) -> None:
        self._text = text
        self._reads_pipestatus = "PIPESTATUS" in text
        self._hands_on_functions = bool(_HANDS_ON_FUNCTIONS.search(text))
        self.insertions: list[tuple[int, str]] = []
        self._predicates = {
            command.words[0].text
            for command in all_commands(script)
            if command.kind == "function"
            and any(map(_is_predicate, all_commands(command.bodies[0][-1:])))
        }

    def statements(
        self, script: list[Statement], place: _Place, *, is_subshell: bool = False
    ) -> None:
        for statement, following in zip(script, [*script[1:], None], strict=False):
            if statement.ampersand_end is None:
                is_read_next = following is not None and self._looks_back(following)
                # A subshell becomes its last program, which `kill $!` is meant to reach.
                ends_the_shell = is_subshell and following is None
                self._statement(statement, place, may_append=not (is_read_next or ends_the_shell))
            else:
                self._statement(statement, _Place.UNTRACKED, may_append=False)
                line = syntax.line_number(self._text, statement.start)
                self._insert(statement.ampersand_end, f" {_call(f'job {line}')};")

    def _statement(self, statement: Statement, place: _Place, *, may_append: bool) -> None:
        chain = self._chain_of_steps(statement) if may_append else []
        for pipeline in statement.pipelines:
            note = self._note_of(pipeline, place)
            if note and not pipeline.after:
                self._insert(pipeline.start, note)
            if chain and pipeline is chain[0]:
                self._insert(pipeline.start, "{ ")
            if note and pipeline.after:
                self._insert(pipeline.start, f"{{ {note}")
            self._pipeline(pipeline, place)
            if note and pipeline.after:
                self._insert(pipeline.end, "; }")
        if chain:
            # `set -e` passes over a failure before `&&`, but not over a function that repeats it.
            self._insert(statement.end, f"; {_call('again')}; }}")

    def _chain_of_steps(self, statement: Statement) -> list[Pipeline]:
        """The `a && b` that it ends with, unless `a` is a condition."""
        *steps, last = statement.pipelines
        if statement.is_a_decision or last.is_negated or _is_predicate(last.commands[-1]):
            return []
        chain = [last]
        for step in reversed(steps):
            if step.is_test or step.commands[-1].program in self._predicates:
                break
            if "||" in (step.after, chain[0].after):
                break
            chain.insert(0, step)
        return chain if len(chain) > 1 else []

    def _note_of(self, pipeline: Pipeline, place: _Place) -> str:
        if place is _Place.UNTRACKED or self._looks_back(pipeline):
            return ""
        function = "at" if place is _Place.MAIN else "in"
        return _call_keeping_status(f"{function} {syntax.line_number(self._text, pipeline.start)}")

    def _looks_back(self, part: Statement | Pipeline) -> bool:
        return bool(_LOOKS_BACK.search(self._text, part.start, part.end))

    def _pipeline(self, pipeline: Pipeline, place: _Place) -> None:
        *writers, last = pipeline.commands
        if not writers:
            self._command(last, place)
            return
        opening, closing = f"{{ {_call('pipe')}; ", f"; {_call('piped')}; }}"
        if self._reads_pipestatus:  # Then it is bash, which needs no help with the status.
            opening = closing = ""
        self._insert(writers[0].start, opening)
        for index, writer in enumerate(writers):
            readers = {reader.program for reader in pipeline.commands[index + 1 :]}
            self._writer(writer, may_be_cut_short=bool(readers & _EARLY_READERS))
        self._command(last, _Place.UNTRACKED)
        self._insert(last.end, closing)

    def _writer(self, command: Command, *, may_be_cut_short: bool) -> None:
        if command.program in ("jobs", "trap"):  # A subshell has none of either.
            return
        opening, closing = f"( {_call('writer')}; ( ", " ) )"
        name = PurePosixPath(command.program or "").name
        if may_be_cut_short and _IGNORES_SIGPIPE.fullmatch(name):
            # `cat` dies of SIGPIPE in its stead, which tells a closed pipe from a crash.
            opening = f"{opening}{_call('pipe')}; {opening}"
            closing = f"{closing} | cat; {_call('piped')}{closing}"
        self._insert(command.start, opening)
        self._command(command, _Place.UNTRACKED)
        self._insert(command.end, closing)

    def _command(self, command: Command, place: _Place) -> None:
        if command.kind == "function" and self._hands_on_functions:
            return
        arguments = command.argv[1:]
        if command.program == "set" and not any(word.text == "--" for word in arguments):
            for word in arguments:
                if word.text == "pipefail":
                    self._insert(word.start, "${_gardu_pipefail-")
                    self._insert(word.end, "}")
        signals = _trapped_signals(command)
        if signals & {"EXIT", "0", "ERR"}:
            self._insert(arguments[0].start, f"'{_call_keeping_status('leaving')}'")
        if signals & {"TERM", "SIGTERM", "15"}:
            self._insert(arguments[0].start, f"'{_call_keeping_status('stopping')}'")
        # bash 5.2 prints a substitution and reads it again, and drops a `;` after a here-document.
        substitutions = [script for script in command.substitutions if not _has_here_text(script)]
        for script in (*substitutions, *command.conditions):
            self.statements(script, _Place.UNTRACKED)
        inner_place = _Place.FUNCTION if command.kind == "function" else place
        for script in command.bodies:
            self.statements(script, inner_place, is_subshell=command.kind == "subshell")

    def _insert(self, position: int, text: str) -> None:
        self.insertions.append((position, text))


def _has_here_text(script: list[Statement]) -> bool:
    operators = {operator for inner in all_commands(script) for operator, _ in inner.redirections}
    return bool(operators & {"<<", "<<-"})


def _is_predicate(command: Command) -> bool:
    return command.kind == "test" or command.program in ("[", "test", "command", "grep", "return")


def _trapped_signals(command: Command) -> set[str]:
    """Those that it gives a handler, and not those that it ignores or resets."""
    if command.program != "trap" or len(command.argv) < 3:
        return set()
    _, action, *signals = command.argv
    has_action = action.value is None or action.value[:1] not in ("", "-")
    return {word.text.upper() for word in signals} if has_action else set()
