"""Puts a conversation in a model's chat format, and makes sure that none of it is left out.

A template passes over whatever it does not know. So a copy of each conversation is rendered with a
mark in each field, and a mark that is missing from the text names a field that would be lost.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from gardu.messages import Message
from gardu.train._recipes.conversations import REASONING_KEYS, Conversation, Turn
from gardu.train._recipes.prepared import remark
from gardu.train._recipes.pretrained import in_brief
from gardu.train._recipes.rows import RowProblem

_END_OF_REASONING = "</think>"


class _Field(NamedTuple):
    turn: int | None  # None for the tools.
    name: str | Message

    def problem(self) -> RowProblem:
        part = self.name
        if self.turn is not None:
            part = Message("recipes.part_of_message", part=part, number=self.turn + 1)
        return RowProblem(Message("recipes.template_drops", part=part))


class View(NamedTuple):
    """A conversation or its start, for `rendered`, with the answers that it shows whole."""

    conversation: Conversation
    answers: list[int]


def rendered(tokenizer: Any, conversation: Conversation, *, is_open: bool = False) -> str:
    """An open one ends where the answer starts."""
    try:
        text = tokenizer.apply_chat_template(
            conversation.turns,
            tools=conversation.tools or None,
            tokenize=False,
            add_generation_prompt=is_open,
            **conversation.variables,
        )
    except Exception as error:  # A template may raise anything.
        raise RowProblem(Message("recipes.template_refuses", cause=in_brief(error))) from None
    return str(text)


def views(tokenizer: Any, conversation: Conversation, *, is_open: bool = False) -> Iterator[View]:
    """The whole of it, and then as much as shows each answer that the whole does not.

    Reasoning models' templates leave out an answer's reasoning once the user has spoken again.
    """
    answers = [at for at, turn in enumerate(conversation.turns) if turn["role"] == "assistant"]
    unseen = answers
    while True:
        spelt, lost = _best_spelling(tokenizer, conversation, is_open)
        earlier = [index for index in answers if index < len(conversation.turns) - 1]
        for field in lost:
            if field.turn not in earlier:
                raise field.problem()
        partial = {field.turn for field in lost}
        yield View(spelt, [index for index in unseen if index not in partial])
        if not (unseen := [index for index in unseen if index in partial]):
            return
        conversation, is_open = conversation.first(unseen[-1] + 1), False


def unformatted(conversation: Conversation) -> str:
    """Without a chat format, each message is followed by a line break."""
    if field := conversation.beyond_text():
        raise RowProblem(Message("recipes.needs_template_for", field=field))
    return "".join(f"{turn['content']}\n" for turn in conversation.turns)


def _best_spelling(
    tokenizer: Any, conversation: Conversation, is_open: bool
) -> tuple[Conversation, list[_Field]]:
    marked, field_by_mark = _marked(conversation)
    has_calls = any("tool_calls" in turn for turn in conversation.turns)
    tried, refusals = [], []
    # Most templates want a call's arguments as an object, and some as JSON.
    for as_json in (False, True) if has_calls else (False,):
        try:
            text = rendered(tokenizer, _spelt(marked, as_json), is_open=is_open)
        except RowProblem as refusal:
            refusals.append(refusal)
            continue
        # In single quotes, the arguments were printed as Python's and not as JSON.
        lost = [f for mark, f in field_by_mark.items() if mark not in text or f"'{mark}':" in text]
        tried.append((lost, as_json, text))
        if not lost:
            break
    if not tried:
        raise refusals[0]
    lost, as_json, text = min(tried, key=lambda one: len(one[0]))
    if any(str(turn.get("tool_call_id", "")) not in text for turn in conversation.turns):
        _remark_on_ids()
    return _spelt(conversation, as_json), lost


@cache
def _remark_on_ids() -> None:
    remark("The model's chat template writes no tool_call_id, so results go by their order.")


def _spelt(conversation: Conversation, as_json: bool) -> Conversation:
    turns = []
    for turn in map(dict, conversation.turns):
        if reasoning := turn.get("reasoning_content"):
            turn |= dict.fromkeys(REASONING_KEYS, reasoning)
        if "tool_calls" in turn and as_json:
            turn["tool_calls"] = [
                _with(call, arguments=json.dumps(call["function"]["arguments"], ensure_ascii=False))
                for call in turn["tool_calls"]
            ]
        turns.append(turn)
    return replace(conversation, turns=turns)


def _marked(conversation: Conversation) -> tuple[Conversation, dict[str, _Field]]:
    field_by_mark: dict[str, _Field] = {}

    def mark(turn: int | None, name: str | Message) -> str:
        made = f"gardumark{len(field_by_mark)}x"
        field_by_mark[made] = _Field(turn, name)
        return made

    def marked_turn(index: int, given: Turn) -> Turn:
        turn = dict(given)
        if turn["content"]:
            thought, end, said = turn["content"].partition(_END_OF_REASONING)
            if end and thought.removeprefix("<think>").strip():
                thought += mark(index, Message("recipes.think_part"))
            turn["content"] = (
                thought + end + said + mark(index, Message("recipes.content_of", role=turn["role"]))
            )
        if "reasoning_content" in turn:
            turn["reasoning_content"] += mark(index, "'reasoning_content'")
        # A tool's name, like its id, only says again which call it answers.
        if "name" in turn and turn["role"] != "tool":
            turn["name"] = mark(index, "'name'")
        if "tool_calls" in turn:
            turn["tool_calls"] = [
                _with(call, arguments={mark(index, "'tool_calls'"): 0})
                for call in turn["tool_calls"]
            ]
        return turn

    tools = [
        _with(tool, name=tool["function"]["name"] + mark(None, "'tools'"))
        for tool in conversation.tools
    ]
    turns = [marked_turn(index, turn) for index, turn in enumerate(conversation.turns)]
    return replace(conversation, turns=turns, tools=tools), field_by_mark


def _with(holder: dict[str, Any], **changes: object) -> dict[str, Any]:
    """A tool or a call, with its function changed."""
    return holder | {"function": holder["function"] | changes}
