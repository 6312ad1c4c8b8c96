"""Reads a shell script as far as its structure goes. Only the shell ever runs it.

Text is inserted at the places found here, so they must be exact. tree-sitter-bash 0.25 reads
`a | b | c` and a next line `d > log` as one pipeline, and rejects `python - <<E 2>&1 | tee log`.
bashlex knows neither `[[` nor arrays.
"""

import re
import shlex

from gardu_agent.workloads.shell.syntax import ASSIGNMENT, Command, Kind, Pipeline, Statement, Word

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_BARE_WORD = re.compile(r"[^ \t\n;&|<>()]+")
_PLAIN_RUN = re.compile(r"[^ \t\n;&|<>()\\'\"`$]+")
_REDIRECTION = re.compile(r"(?:\d+|\{\w+\})?(<<<|<<-|<<|<>|<&|>>|>&|>\||[<>](?!\())|(&>>?)")
_FUNCTION = re.compile(
    r"function[ \t]+([^\s;&|<>()]+)(?:[ \t]*\([ \t]*\))?|([^\s;&|<>()=$'\"]+)[ \t]*\([ \t]*\)"
)
_TIMED_COMPOUND = re.compile(r"time(?:[ \t]+-p)?[ \t]*(?=\(|(?:\{|for|while|until|if|case)\s)")
_SINGLE_QUOTED = re.compile(r"'[^']*'|\$'(?:[^'\\]|\\.)*'", re.DOTALL)
_BACKQUOTED = re.compile(r"`(?:[^`\\]|\\.)*`", re.DOTALL)
_CLOSERS = {"then", "elif", "else", "fi", "do", "done", "esac", "}"}
_CASE_ENDS = (";;&", ";;", ";&")
_MOST_DEPTH = 40


class Unreadable(Exception):
    """It is either no shell script, or uses syntax that this module does not know."""


class OpenHereDocument(Unreadable):
    """Its last line is indented, so the shell would take the rest of the script for its text."""

    def __init__(self, position: int) -> None:
        self.position = position


def read(text: str) -> list[Statement]:
    try:
        return _Reader(text).whole()
    except RecursionError:
        raise Unreadable from None


class _Reader:
    def __init__(self, text: str, position: int = 0) -> None:
        self._text, self._at = text, position
        self._depth = 0
        self._here_documents: list[tuple[str, bool]] = []  # The delimiter, and `<<-` or not.

    def whole(self) -> list[Statement]:
        script = self._statements()
        if self._at < len(self._text):
            raise Unreadable
        return script

    def _statements(self) -> list[Statement]:
        self._depth += 1
        if self._depth > _MOST_DEPTH:
            raise Unreadable
        found = []
        while not self._is_at_an_end():
            statement = self._statement()
            found.append(statement)
            if self._sees(*_CASE_ENDS):
                break
            if self._takes("&"):
                statement.ampersand_end = self._at
            elif not (self._takes(";") or self._sees("\n")):
                break
        self._depth -= 1
        return found

    def _is_at_an_end(self) -> bool:
        self._skip_lines()
        return self._is_done() or self._sees(")", *_CASE_ENDS) or self._keyword() in _CLOSERS

    def _statement(self) -> Statement:
        pipelines = [self._pipeline()]
        while operator := self._takes("&&", "||"):
            self._skip_lines()
            pipelines.append(self._pipeline())
            pipelines[-1].after = operator
        return Statement(pipelines)

    def _pipeline(self) -> Pipeline:
        pipeline = Pipeline(self._at, [])
        if timed := _TIMED_COMPOUND.match(self._text, self._at):
            self._at = timed.end()
        pipeline.is_negated = self._takes_keyword("!")
        pipeline.commands.append(self._command())
        while not self._sees("||") and self._takes("|&", "|"):
            self._skip_lines()
            pipeline.commands.append(self._command())
        return pipeline

    def _command(self) -> Command:
        keyword = self._keyword()
        if keyword in _CLOSERS or keyword == "coproc":
            raise Unreadable
        command = Command("simple", self._at)
        command.kind = self._compound(command, keyword)
        command.end = self._at
        while self._redirection(command) or self._simple_word(command):
            command.end = self._at
        if command.end == command.start:
            raise Unreadable
        return command

    def _compound(self, command: Command, keyword: str) -> Kind:
        if self._sees("((") and self._arithmetic([]):
            return "test"
        if self._takes("("):
            command.bodies.append(self._statements())
            self._expect(")")
            return "subshell"
        if self._takes_keyword("{"):
            command.bodies.append(self._block("}"))
            return "group"
        if self._takes_keyword("[["):
            self._test(command)
            return "test"
        if keyword == "if":
            self._if(command)
            return "if"
        if keyword in ("while", "until", "for", "select"):
            self._loop(command, keyword)
            return "loop"
        if self._takes_keyword("case"):
            self._case(command)
            return "case"
        if header := _FUNCTION.match(self._text, self._at):
            name = header[1] or header[2]
            command.words.append(Word(self._at, name, name))
            self._at = header.end()
            self._skip_lines()
            body = self._command()
            command.bodies.append(body.bodies[0] if body.kind in ("group", "subshell") else [])
            self._at = body.end
            return "function"
        return "simple"

    def _test(self, command: Command) -> None:
        while not self._takes_keyword("]]"):
            if not self._takes("&", "|", "(", ")", "<", ">", "\n"):
                command.words.append(self._word())

    def _if(self, command: Command) -> None:
        self._takes_keyword("if")
        while not command.bodies or self._takes_keyword("elif"):
            command.conditions.append(self._block("then"))
            command.bodies.append(self._block())
        if self._takes_keyword("else"):
            command.bodies.append(self._block())
        self._expect("fi")

    def _loop(self, command: Command, keyword: str) -> None:
        self._takes_keyword(keyword)
        if keyword in ("while", "until"):
            command.conditions.append(self._block("do"))
        else:
            if not (self._sees("((") and self._arithmetic([])):
                command.words.append(self._word())
                self._skip_lines()
                if self._takes_keyword("in"):
                    while not self._sees(";", "\n"):
                        command.words.append(self._word())
            self._takes(";")
            self._skip_lines()
            self._expect("do")
        command.bodies.append(self._block("done"))

    def _case(self, command: Command) -> None:
        command.words.append(self._word())
        self._skip_lines()
        self._expect("in")
        self._skip_lines()
        while not self._takes_keyword("esac"):
            self._takes("(")
            self._word()
            while self._takes("|"):
                self._word()
            self._expect(")")
            command.bodies.append(self._statements())
            self._takes(*_CASE_ENDS)
            self._skip_lines()

    def _block(self, closer: str | None = None) -> list[Statement]:
        statements = self._statements()
        if not statements:
            raise Unreadable
        if closer:
            self._expect(closer)
        return statements

    def _redirection(self, command: Command) -> bool:
        self._skip_blanks()
        found = _REDIRECTION.match(self._text, self._at)
        if not found:
            return False
        operator, self._at = found[1] or found[2], found.end()
        target = self._word()
        command.redirections.append((operator, target))
        if operator in ("<<", "<<-"):
            self._here_documents.append((_unquoted(target.text), operator == "<<-"))
        return True

    def _simple_word(self, command: Command) -> bool:
        if command.kind != "simple" or self._is_done() or self._sees(*"\n;&|()"):
            return False
        word = self._word()
        is_assignment = not command.words and ASSIGNMENT.match(word.text)
        (command.assignments if is_assignment else command.words).append(word)
        return True

    def _word(self) -> Word:
        self._skip_blanks()
        start, text = self._at, self._text
        inner: list[list[Statement]] = []
        while not self._is_done():
            if plain := _PLAIN_RUN.match(text, self._at):
                self._at = plain.end()
            elif text.startswith(("<(", ">("), self._at):
                self._substitution(inner)
            elif text[self._at] == "(" and self._at > start and text[self._at - 1] in "=?*+@!":
                self._array_or_pattern(inner)
            elif text[self._at] in "\\'\"`$":
                self._special(inner, is_quoted=False)
            else:
                break
        if self._at == start:
            raise Unreadable
        typed = text[start : self._at]
        bare = re.sub(r"'[^']*'|\\.", "", typed, flags=re.DOTALL)
        is_literal = typed == "[" or not re.search(r"[$`*?\[{(]|^~", bare)
        return Word(start, typed, _unquoted(typed) if is_literal else None, inner)

    def _special(self, inner: list[list[Statement]], *, is_quoted: bool) -> None:
        """Pass one quotation, expansion or escape, or else one character."""
        text, at = self._text, self._at
        if self._is_done():
            raise Unreadable
        if not is_quoted and text.startswith(("'", "$'"), at):
            self._pass(_SINGLE_QUOTED)
        elif text[at] == '"':
            self._until('"', inner, skip=1, is_quoted=True)
        elif text[at] == "`":
            self._pass(_BACKQUOTED)
            if "\\" not in text[at : self._at]:  # With escapes, the script is not the text.
                inner.append(_Reader(text[: self._at - 1], at + 1).whole())
        elif text.startswith("${", at):
            self._until("}", inner, skip=2, is_quoted=is_quoted)
        elif text.startswith("$(", at):
            if not (text.startswith("$((", at) and self._arithmetic(inner)):
                self._substitution(inner)
        else:
            self._at = min(at + (2 if text.startswith(("\\", "$$"), at) else 1), len(text))

    def _until(self, end: str, inner: list[list[Statement]], *, skip: int, is_quoted: bool) -> None:
        self._at += skip
        while not self._text.startswith(end, self._at):
            self._special(inner, is_quoted=is_quoted)
        self._at += 1

    def _substitution(self, inner: list[list[Statement]]) -> None:
        self._at += 2
        outer, self._here_documents = self._here_documents, []
        inner.append(self._statements())
        self._expect(")")
        self._here_documents = outer

    def _arithmetic(self, inner: list[list[Statement]]) -> bool:
        """False, with nothing passed, if the brackets turn out to be two subshells'."""
        start, depth = self._at, 0
        self._at = self._text.index("((", start) + 2
        found: list[list[Statement]] = []
        while depth or not self._text.startswith(")", self._at):
            depth += {"(": 1, ")": -1}.get(self._text[self._at : self._at + 1], 0)
            self._special(found, is_quoted=False)
        if self._text.startswith("))", self._at):
            self._at += 2
            inner += found
            return True
        if "((" in self._text[start + 3 : self._at]:
            raise Unreadable  # Reading it twice at each level would take exponential time.
        self._at = start
        return False

    def _array_or_pattern(self, inner: list[list[Statement]]) -> None:
        self._at += 1
        while not self._takes(")"):
            if not self._takes("|", "\n"):
                inner += self._word().substitutions

    def _skip_lines(self) -> None:
        while self._takes("\n"):
            for delimiter, strips_tabs in self._here_documents:
                self._here_document(delimiter, strips_tabs)
            self._here_documents = []

    def _here_document(self, delimiter: str, strips_tabs: bool) -> None:
        tabs, word = "\t*" * strips_tabs, re.escape(delimiter)
        if last_line := re.compile(f"(?m)^{tabs}{word}$\n?").search(self._text, self._at):
            self._at = last_line.end()
        elif meant := re.compile(f"(?m)^[ \t]*{word}[ \t]*$").search(self._text, self._at):
            raise OpenHereDocument(meant.start())
        else:
            self._at = len(self._text)

    def _pass(self, pattern: re.Pattern[str]) -> None:
        found = pattern.match(self._text, self._at)
        if not found:
            raise Unreadable
        self._at = found.end()

    def _skip_blanks(self) -> None:
        self._pass(_BLANKS)

    def _is_done(self) -> bool:
        return self._at >= len(self._text)

    def _sees(self, *operators: str) -> bool:
        self._skip_blanks()
        return self._text.startswith(operators, self._at)

    def _takes(self, *operators: str) -> str:
        taken = next(filter(self._sees, operators), "")
        self._at += len(taken)
        return taken

    def _keyword(self) -> str:
        self._skip_blanks()
        found = _BARE_WORD.match(self._text, self._at)
        return found[0] if found else ""

    def _takes_keyword(self, keyword: str) -> bool:
        return self._keyword() == keyword and bool(self._takes(keyword))

    def _expect(self, closer: str) -> None:
        if not (self._takes(closer) if closer == ")" else self._takes_keyword(closer)):
            raise Unreadable


def _unquoted(word: str) -> str:
    try:
        return "".join(shlex.split(word.replace("\\\n", "")))
    except ValueError:
        raise Unreadable from None
