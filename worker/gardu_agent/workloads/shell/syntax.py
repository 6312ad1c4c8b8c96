"""The parts of a shell script, each with its place in the text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

ASSIGNMENT = re.compile(r"[A-Za-z_]\w*(\[[^\]]*\])?\+?=", re.ASCII)
# Each runs the command that follows its own options.
_WRAPPERS = {"env", "exec", "nice", "nohup", "setsid", "stdbuf", "time", "timeout"}
_TESTS = {
    *("[", "test", "false", "command", "type", "which", "hash", "compgen", "read", "kill", "id"),
    *("grep", "egrep", "fgrep", "pgrep", "cmp", "diff", "ls", "stat", "mountpoint", "nc", "ping"),
}
_JUMPS = {"break", "continue", "exit", "return"}

Kind = Literal["simple", "test", "group", "subshell", "if", "loop", "case", "function"]


@dataclass
class Word:
    start: int
    text: str
    value: str | None  # Without its quotes. None where the shell would expand something.
    substitutions: list[list["Statement"]] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.start + len(self.text)


@dataclass
class Command:
    kind: Kind
    start: int
    end: int = 0
    words: list[Word] = field(default_factory=list)  # A function's only word is its name.
    assignments: list[Word] = field(default_factory=list)
    redirections: list[tuple[str, Word]] = field(default_factory=list)
    conditions: list[list["Statement"]] = field(default_factory=list)
    bodies: list[list["Statement"]] = field(default_factory=list)

    @property
    def argv(self) -> list[Word]:
        """The program and its arguments, past `nohup`, `env X=1` and their like."""
        words = self.words if self.kind == "simple" else []
        while words and words[0].text in _WRAPPERS:
            words = words[1 + (words[0].text == "timeout") :]
            while words and ASSIGNMENT.match(words[0].text):
                words = words[1:]
            if not words or words[0].text.startswith("-") or words[0].text[:1].isdigit():
                return self.words  # The wrapper has options, whose end only it knows.
        return words

    @property
    def program(self) -> str | None:
        return self.argv[0].value if self.argv else None

    @property
    def substitutions(self) -> list[list["Statement"]]:
        words = [*self.assignments, *self.words, *(word for _, word in self.redirections)]
        return [script for word in words for script in word.substitutions]

    @property
    def is_test(self) -> bool:
        if self.kind in ("group", "subshell"):
            return any(statement.pipelines[-1].is_test for statement in self.bodies[0][-1:])
        is_a_variable = len(self.argv) == 1 and self.argv[0].text.strip('"').startswith("$")
        name = (self.program or "").rpartition("/")[2]
        return self.kind == "test" or name in _TESTS or is_a_variable or self._is_a_probe

    def with_nested(self) -> Iterator["Command"]:
        yield self
        for script in (*self.substitutions, *self.conditions, *self.bodies):
            yield from all_commands(script)

    @property
    def _is_a_probe(self) -> bool:
        """As `nvidia-smi >/dev/null` or `python -c 'import a' 2>/dev/null`."""
        is_silenced = any(">" in op and to.text == "/dev/null" for op, to in self.redirections)
        if not self.argv or not is_silenced:
            return False
        if len(self.argv) == 1:
            return "/" not in self.argv[0].text
        is_a_query = self.argv[1].text in ("-c", "--version", "show")
        return is_a_query or self.program in ("curl", "nvidia-smi")


@dataclass
class Pipeline:
    start: int
    commands: list[Command]
    is_negated: bool = False
    after: str = ""  # The `&&` or `||` before it.

    @property
    def end(self) -> int:
        return self.commands[-1].end

    @property
    def is_test(self) -> bool:
        """Whether it asks a question, so that its failure is an answer."""
        return self.is_negated or self.commands[-1].is_test


@dataclass
class Statement:
    pipelines: list[Pipeline]
    ampersand_end: int | None = None  # Set if it runs in the background.

    @property
    def start(self) -> int:
        return self.pipelines[0].start

    @property
    def end(self) -> int:
        return self.pipelines[-1].end

    @property
    def commands(self) -> list[Command]:
        return [command for pipeline in self.pipelines for command in pipeline.commands]

    @property
    def is_a_decision(self) -> bool:
        """As `a && break` or `a && FOUND=1`, where `a` is expected to fail at times."""
        last = self.commands[-1]
        only_assigns = last.kind == "simple" and not last.words
        endings = last.bodies[0][-1].commands if last.kind == "group" else [last]
        return only_assigns or any(ending.program in _JUMPS for ending in endings)


def all_commands(script: list[Statement]) -> Iterator[Command]:
    for statement in script:
        for command in statement.commands:
            yield from command.with_nested()


def whole_number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"[0-9]{1,9}", text) else None


def line_number(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def line_at(text: str, number: int) -> str:
    """With the lines that continue it, and short enough for a message."""
    rest = "\n".join(text.split("\n")[number - 1 :])
    line = re.sub(r"[ \t]*\\\n[ \t]*", " ", rest[:2000]).partition("\n")[0].strip(" \t")
    return line if len(line) <= 300 else f"{line[:299]}…"
