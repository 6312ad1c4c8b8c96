"""What a row says: a plain text, or a conversation under any of its usual names."""

from dataclasses import dataclass

from gardu.messages import Message, verbatim
from gardu.train._recipes.conversations import Conversation, Turn, read_tools, read_turns
from gardu.train._recipes.rows import Row, RowProblem, as_text, column_name, decoded, is_filled

_MESSAGES = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "input", "query", "pertanyaan")
_COMPLETIONS = ("completion", "response", "output", "answer", "target", "jawaban")
_TEXTS = ("text", "content", "sentence", "teks")
_CONTEXTS = ("input", "context")
_TOOLS = ("tools", "functions")
_BESIDE_A_COMPLETION = ("reasoning_content", "tool_calls")


@dataclass(frozen=True)
class Columns:
    """The names that the customer chose, if any."""

    prompt: str | None = None
    completion: str | None = None
    text: str | None = None

    def example(self, row: Row) -> str | Conversation:
        """To train on: a text, or a conversation that has an answer."""
        cells = _Cells(row)
        if self.text:
            return cells.text(cells.named(self.text))
        if not (self.prompt or self.completion):
            if name := cells.first(_MESSAGES, unless=_PROMPTS + _TEXTS):
                return _answered(cells.conversation(cells.turns(name)))
            is_pair = cells.first(_COMPLETIONS) and cells.is_any_filled(_PROMPTS + _COMPLETIONS)
            if not is_pair and (name := cells.first(_TEXTS)):
                return cells.text(name)
        asked = cells.chosen(self.prompt, _PROMPTS + _TEXTS)
        answer = cells.chosen(self.completion, _COMPLETIONS)
        if not (asked and answer):
            raise cells.lacking(Message("recipes.columns_to_train"))
        turns = cells.question(asked, self.prompt is None) + cells.answer(answer)
        return _answered(cells.conversation(turns))

    def question(self, row: Row) -> Conversation:
        """To answer. A conversation's last answer is left off, so training files serve too."""
        cells, chosen = _Cells(row), self.prompt or self.text
        if not chosen and (name := cells.first(_MESSAGES, unless=_PROMPTS + _TEXTS)):
            turns = cells.turns(name)
        elif name := cells.chosen(chosen, _PROMPTS + _TEXTS):
            turns = cells.question(name, chosen is None)
        else:
            raise cells.lacking(Message("recipes.columns_to_answer"))
        asked = cells.conversation(turns)
        if not any(turn["role"] == "user" for turn in asked.turns):
            raise RowProblem(Message("recipes.no_user_message"))
        return asked.first(-1) if asked.turns[-1]["role"] == "assistant" else asked

    def passage(self, row: Row) -> str:
        """To embed."""
        cells = _Cells(row)
        if name := cells.chosen(self.text or self.prompt, _TEXTS + _PROMPTS):
            return cells.text(name)
        raise cells.lacking(verbatim("'text'"))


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
            raise RowProblem(Message("recipes.no_such_column", given=given, names=self._names()))
        return name

    def chosen(self, given: str | None, usual: tuple[str, ...]) -> str | None:
        return self.named(given) if given else self.first(usual)

    def lacking(self, wanted: Message) -> RowProblem:
        return RowProblem(Message("recipes.columns_lacking", wanted=wanted, names=self._names()))

    def text(self, name: str) -> str:
        if not self._is_filled(name):
            raise RowProblem(Message("recipes.column_empty", name=name))
        return as_text(self._values[name], verbatim(f"'{name}'"))

    def question(self, name: str, with_context: bool) -> list[Turn]:
        if isinstance(self._values[name], list):
            return self.turns(name)
        contexts = [c for c in _CONTEXTS if with_context and c != name and self._is_filled(c)]
        asked = {"role": "user", "content": "\n\n".join(map(self.text, [name, *contexts]))}
        return [*self._history(), asked]

    def answer(self, name: str) -> list[Turn]:
        if isinstance(self._values[name], list):
            return self.turns(name)
        beside = {key: self._values[key] for key in _BESIDE_A_COMPLETION if self._is_filled(key)}
        content = self._values[name] if beside else self.text(name)
        return [{"role": "assistant", "content": content} | beside]

    def turns(self, name: str) -> list[Turn]:
        given = decoded(self._values[name])
        if not (given and isinstance(given, list) and all(isinstance(t, dict) for t in given)):
            example = '[{"role": "user", "content": "..."}]'
            raise RowProblem(Message("recipes.not_messages", name=name, example=example))
        return given

    def conversation(self, given: list[Turn]) -> Conversation:
        """With what the row has beside its messages."""
        turns = read_turns(given)
        if self._is_filled("system"):
            system = {"role": "system", "content": self.text("system")}
            if turns[0]["role"] != "system":
                turns.insert(0, system)
            elif turns[0]["content"] != system["content"]:
                raise RowProblem(Message("recipes.two_system_messages"))
        name = next(filter(self._is_filled, _TOOLS), None)
        tools = read_tools(self._values[name]) if name else []
        return Conversation(turns, tools, self._template_variables())

    def _template_variables(self) -> dict[str, object]:
        variables = {}
        if self._is_filled("chat_template_kwargs"):
            variables = decoded(self._values["chat_template_kwargs"])
        if not isinstance(variables, dict):
            raise RowProblem(Message("recipes.template_kwargs"))
        documents = decoded(self._values.get("documents"))
        if documents and isinstance(documents, list) and isinstance(documents[0], dict):
            return variables | {"documents": documents}
        return variables

    def _history(self) -> list[Turn]:
        """Alpaca's earlier questions and answers, as pairs."""
        pairs = decoded(self._values.get("history"))
        if not isinstance(pairs, list):
            return []
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise RowProblem(Message("recipes.history_pairs"))
        return [
            {"role": role, "content": content}
            for pair in pairs
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]

    def _is_filled(self, name: str) -> bool:
        return is_filled(self._values.get(name))

    def _names(self) -> list[str] | Message:
        return [f"'{name[:40]}'" for name in list(self._values)[:12]] or Message("recipes.nothing")


def _answered(conversation: Conversation) -> Conversation:
    if not conversation.answers():
        raise RowProblem(Message("recipes.no_answer"))
    return conversation
