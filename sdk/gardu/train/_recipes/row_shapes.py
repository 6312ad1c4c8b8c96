"""What a row says: a plain text, or a conversation under any of its usual names."""

import ast
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gardu.train._recipes.pretrained import in_brief
from gardu.train._recipes.rows import Row, bad_row, column_name

Turn = dict[str, Any]

_MESSAGES = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "input", "query", "pertanyaan")
_COMPLETIONS = ("completion", "response", "output", "answer", "target", "jawaban")
_TEXTS = ("text", "content", "sentence", "teks")
_CONTEXTS = ("input", "context")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
_KNOWN_ROLES = ("system", "user", "assistant", "tool")


class RowProblem(Exception):
    """What is wrong with a row, which `blaming` completes with where it is."""


@contextmanager
def blaming(path: Path, row: Row) -> Iterator[None]:
    try:
        yield
    except RowProblem as problem:
        raise bad_row(path, row.line, str(problem)) from None


@dataclass(frozen=True)
class Columns:
    """The names that the customer chose, if any."""

    prompt: str | None = None
    completion: str | None = None
    text: str | None = None

    def example(self, row: Row) -> str | list[Turn]:
        """To train on: a text, or a conversation that has an answer."""
        cells = _Cells(row)
        if self.text:
            return cells.text(cells.named(self.text))
        if not (self.prompt or self.completion):
            if name := cells.first(_MESSAGES, unless=_PROMPTS + _TEXTS):
                return _answered(cells.turns(name))
            is_pair = cells.first(_COMPLETIONS) and cells.is_any_filled(_PROMPTS + _COMPLETIONS)
            if not is_pair and (name := cells.first(_TEXTS)):
                return cells.text(name)
        asked = cells.chosen(self.prompt, _PROMPTS + _TEXTS)
        answer = cells.chosen(self.completion, _COMPLETIONS)
        if not (asked and answer):
            raise cells.lacking("'text', 'messages', or 'prompt' and 'completion'")
        return _answered(cells.question(asked, self.prompt is None) + cells.answer(answer))

    def question(self, row: Row) -> list[Turn]:
        """To answer. A conversation's last answer is left off, so training files serve too."""
        cells, chosen = _Cells(row), self.prompt or self.text
        if not chosen and (name := cells.first(_MESSAGES, unless=_PROMPTS + _TEXTS)):
            turns = cells.turns(name)
        elif name := cells.chosen(chosen, _PROMPTS + _TEXTS):
            turns = cells.question(name, chosen is None)
        else:
            raise cells.lacking("'prompt', 'text' or 'messages'")
        turns = turns[:-1] if turns[-1]["role"] == "assistant" else turns
        if not any(turn["role"] == "user" for turn in turns):
            raise RowProblem("has no message from the user")
        return turns

    def passage(self, row: Row) -> str:
        """To embed."""
        cells = _Cells(row)
        if name := cells.chosen(self.text or self.prompt, _TEXTS + _PROMPTS):
            return cells.text(name)
        raise cells.lacking("'text'")


def rendered(tokenizer: Any, turns: list[Turn], *, is_open: bool = False) -> str:
    """In the model's chat format. An open one ends where the answer starts."""
    try:
        return str(
            tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=is_open)
        )
    except Exception as error:  # A template may raise anything.
        raise RowProblem(f"the model's chat template refuses it: {in_brief(error)}") from None


def unformatted(turns: list[Turn]) -> str:
    """Without a chat format, each message is followed by a line break."""
    return "".join(f"{turn['content']}\n" for turn in turns)


class _Cells:
    def __init__(self, row: Row) -> None:
        self._values = {column_name(name): value for name, value in row.fields.items()}

    def first(self, names: tuple[str, ...], unless: tuple[str, ...] = ()) -> str | None:
        """A filled one, since mixed rows have every column; else an empty one, for the error."""
        empty = () if self.is_any_filled(unless) else filter(self._values.__contains__, names)
        return next(filter(self._is_filled, names), None) or next(iter(empty), None)

    def is_any_filled(self, names: tuple[str, ...]) -> bool:
        return any(map(self._is_filled, names))

    def named(self, given: str) -> str:
        if (name := column_name(given)) not in self._values:
            raise RowProblem(f"has no '{given}'; it has {self._names()}")
        return name

    def chosen(self, given: str | None, usual: tuple[str, ...]) -> str | None:
        return self.named(given) if given else self.first(usual)

    def lacking(self, wanted: str) -> RowProblem:
        return RowProblem(
            f"needs {wanted}, but has {self._names()}; "
            "rename them, or name them in options such as prompt_field and text_field"
        )

    def text(self, name: str) -> str:
        if not self._is_filled(name):
            raise RowProblem(f"'{name}' is empty")
        return _text(self._values[name], f"'{name}'")

    def question(self, name: str, with_context: bool) -> list[Turn]:
        if isinstance(self._values[name], list):
            return self.turns(name)
        contexts = [c for c in _CONTEXTS if with_context and c != name and self._is_filled(c)]
        asked = {"role": "user", "content": "\n\n".join(map(self.text, [name, *contexts]))}
        if self._is_filled("system"):
            return [{"role": "system", "content": self.text("system")}, asked]
        return [asked]

    def answer(self, name: str) -> list[Turn]:
        if isinstance(self._values[name], list):
            return self.turns(name)
        return [{"role": "assistant", "content": self.text(name)}]

    def turns(self, name: str) -> list[Turn]:
        given = self._values[name]
        # A table's cell holds them as JSON, or as pandas prints a list.
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                given = parse(given) if isinstance(given, str) else given
        if not (given and isinstance(given, list) and all(isinstance(t, dict) for t in given)):
            example = '[{"role": "user", "content": "..."}]'
            raise RowProblem(f"'{name}' must be a list of messages, such as {example}")
        return [_turn(turn, f"message {number}") for number, turn in enumerate(given, 1)]

    def _is_filled(self, name: str) -> bool:
        value = self._values.get(name)
        is_nan = isinstance(value, float) and value != value  # As pandas writes an empty cell.
        return not (value is None or is_nan or (isinstance(value, str) and not value.strip()))

    def _names(self) -> str:
        return ", ".join(f"'{name[:40]}'" for name in list(self._values)[:12]) or "nothing"


def _answered(turns: list[Turn]) -> list[Turn]:
    if not any(turn["role"] == "assistant" for turn in turns[1:]):
        raise RowProblem("has no answer from the assistant to learn from")
    return turns


def _turn(given: Turn, what: str) -> Turn:
    role = str(given.get("role", given.get("from", ""))).strip().lower()
    if (role := _ROLES.get(role, role)) not in _KNOWN_ROLES:
        raise RowProblem(f"{what} has the role '{role[:40]}'; use {', '.join(_KNOWN_ROLES)}")
    content = given.get("content", given.get("value"))
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        content = "".join(str(part["text"]) for part in content)
    content = "" if content is None else _text(content, what)
    if not (content or given.get("tool_calls") or role in ("system", "tool")):
        raise RowProblem(f"{what} is empty")
    return given | {"role": role, "content": content}


def _text(value: object, what: str) -> str:
    if isinstance(value, dict | list):
        raise RowProblem(f"{what} must be text, not a {type(value).__name__}")
    return value.replace("\r\n", "\n").strip() if isinstance(value, str) else json.dumps(value)
