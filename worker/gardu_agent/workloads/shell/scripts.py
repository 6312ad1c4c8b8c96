"""The scripts that a command runs: finds them in the code, and undoes what Windows did to them."""

import codecs
import os
import re
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile
from pathlib import Path, PurePosixPath

from gardu.messages import Message
from gardu_agent.storage import file_tree
from gardu_agent.workloads.shell import reader
from gardu_agent.workloads.shell.syntax import Command, Pipeline, Statement, Word, all_commands

SHELLS = {"sh", "ash", "bash", "dash", "ksh", "zsh"}
SOURCES = {".", "source"}
_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")
_MOST_BYTES = 200_000  # A larger one is generated, or carries an archive.
_MOST_SCRIPTS = 20


@dataclass(frozen=True)
class Script:
    text: str
    statements: list[Statement]
    name: str | None = None  # None for the job's own command.
    is_argv: bool = False
    trouble: reader.Unreadable | None = None  # Then it has no statements.

    @classmethod
    def of_text(cls, text: str, name: str | None = None) -> "Script":
        try:
            return cls(text, reader.read(text), name)
        except reader.Unreadable as error:
            return cls(text, [], name, trouble=error)

    @classmethod
    def of_argv(cls, argv: list[str]) -> "Script":
        words = [Word(0, text, None if re.search(r"\$|^~/", text) else text) for text in argv]
        statement = Statement([Pipeline(0, [Command("simple", 0, words=words)])])
        return cls(" ".join(argv).replace("\n", " "), [statement], is_argv=True)


@dataclass(frozen=True)
class Finding:
    """Why a script cannot do what it says, and what to write instead."""

    cause: Message
    script: Script
    position: int | None = None
    unless: str | None = None  # A shell test, for what only the job's own environment can tell.
    exit_code: int | None = None  # What running it would have ended with, where that is known.


def interpreter_of(text: str) -> list[str]:
    """The words of its `#!` line, from the program that `env` would look for."""
    words = text.partition("\n")[0][2:].split() if text.startswith("#!") else []
    if words and PurePosixPath(words[0]).name == "env":
        return list(dropwhile(lambda word: word.startswith("-") or "=" in word, words[1:]))
    return words


def is_for_a_shell(text: str) -> bool:
    words = interpreter_of(text)
    return not words or PurePosixPath(words[0]).name in SHELLS


def script_word(command: Command) -> Word | None:
    """The file that it runs as a program, or has a shell run."""
    if not command.argv:
        return None
    program, *arguments = command.argv
    if program.value is None:
        return None
    if PurePosixPath(program.value).name in SHELLS or program.value in SOURCES:
        while arguments and re.fullmatch(r"-[euvxl]+", arguments[0].text):
            arguments = arguments[1:]
        return arguments[0] if arguments and not arguments[0].text.startswith("-") else None
    return program if "/" in program.value else None


class Code:
    """The node's copy of the job's folder. It is the job's, so no link in it is trusted."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self.repaired: list[str] = []

    def find(self, name: str) -> Path | None:
        try:
            path = (self._folder / name).resolve()
            is_own = not name.startswith("/") and path.is_relative_to(self._folder)
            return path if is_own and path.exists() else None
        except (OSError, RuntimeError):
            return None

    def text_of(self, name: str) -> str | None:
        path = self.find(name)
        if path is None or not path.is_file() or path.stat().st_size > _MOST_BYTES:
            return None
        return path.read_bytes().decode(errors="replace")

    @cached_property
    def names(self) -> list[str]:
        return file_tree.plain_files(self._folder)

    def repair_shell_scripts(self, data: Container[str]) -> None:
        for name in self.names:
            if name.endswith(_SUFFIXES) and name not in data:
                self._repair(name, is_shell=True)

    def scripts_of(self, command: Script) -> list[Script]:
        """The shell scripts that it runs, and those that they run. Each program is repaired."""
        found, seen = [command], set[str]()
        for script in found:
            folders = [""]
            for step in all_commands(script.statements):
                if step.program == "cd" and step.argv[-1].value:
                    entered = os.path.join(folders[-1], step.argv[-1].value)
                    folders = ["", *folders[1:][-3:], entered]
                word = script_word(step)
                if word is None or word.value is None:
                    continue
                names = (os.path.normpath(os.path.join(f, word.value)) for f in reversed(folders))
                name = next(filter(self.find, names), None)
                if name is None or name in seen or len(found) > _MOST_SCRIPTS:
                    continue
                seen.add(name)
                is_given_to_a_shell = word is not step.argv[0]
                self._repair(name, is_shell=is_given_to_a_shell)
                text = self.text_of(name)
                if text and (is_given_to_a_shell or _runs_in_a_shell(name, text)):
                    found.append(Script.of_text(text, name))
        return found[1:]

    def _repair(self, name: str, *, is_shell: bool) -> None:
        path = self.find(name)
        if path is None or not path.is_file():
            return
        path.chmod(0o755)  # Windows has no such bit, and a browser's upload carries none.
        if path.stat().st_size > _MOST_BYTES:
            return
        saved = path.read_bytes()
        if b"\0" in saved:
            return
        content = saved.removeprefix(codecs.BOM_UTF8)
        is_shell = is_shell or _runs_in_a_shell(name, content.decode(errors="replace"))
        # Any other language reads its own line ends; only the kernel reads the `#!` line.
        content = content.replace(b"\r\n", b"\n", -1 if is_shell else content.startswith(b"#!"))
        if content != saved:
            path.write_bytes(content)
            self.repaired.append(name)


def _runs_in_a_shell(name: str, text: str) -> bool:
    return is_for_a_shell(text) and "\0" not in text and not name.endswith(".py")
