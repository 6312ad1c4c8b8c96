"""Messages and tools, from the forms that datasets have to the one that chat templates read."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from gardu.messages import Message, verbatim
from gardu.train._recipes.rows import RowProblem, as_text, decoded, is_filled

Turn = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
_ROLES |= dict.fromkeys(("function", "function_response", "observation", "ipython"), "tool")
_KNOWN_ROLES = ("system", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALL_KEYS = ("tool_calls", "function_call")
_ARGUMENT_KEYS = ("arguments", "args", "parameters")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_READ_KEYS = {"from", "value", "refusal", *REASONING_KEYS, *_CALL_KEYS}


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)  # Such as `enable_thinking`.

    def first(self, count: int) -> "Conversation":
        return replace(self, turns=self.turns[:count])

    def answers(self) -> list[int]:
        """The turns to learn. OpenAI's `weight: 0` makes one only context."""
        return [
            index
            for index, turn in enumerate(self.turns)
            if index and turn["role"] == "assistant" and turn.get("weight") not in (0, "0")
        ]

    def beyond_text(self) -> str | None:
        """The name of a field that only a chat template can write, if it has one."""
        names = ["tools"] if self.tools else []
        for turn in self.turns:
            names += [key for key in ("tool_calls", "reasoning_content", "name") if key in turn]
        return names[0] if names else None


def read_turns(given: list[Turn]) -> list[Turn]:
    turns = [
        _turn(turn, Message("recipes.the_message", number=number))
        for number, turn in enumerate(given, 1)
    ]
    return _results_in_the_calls_order(turns)


def read_tools(given: object) -> list[dict[str, Any]]:
    tools = []
    for number, tool in enumerate(_objects(given, verbatim("'tools'")), 1):
        function = _function(tool, Message("recipes.the_tool", number=number))
        if "parameters" in function:
            function["parameters"] = decoded(function["parameters"])
        tools.append({"type": "function", "function": function})
    return tools


def _turn(given: Turn, what: Message) -> Turn:
    given = {key: value for key, value in given.items() if is_filled(value)}
    role = str(given.get("role", given.get("from", ""))).strip().lower()
    content = given.get("content", given.get("value", given.get("refusal", "")))
    calls: object = next((given[key] for key in _CALL_KEYS if given.get(key)), [])
    if role == "function_call":  # As ShareGPT files have it.
        role, content, calls = "assistant", "", content
    role = _ROLES.get(role, role)
    if role not in _KNOWN_ROLES:
        raise RowProblem(
            Message("recipes.unknown_role", what=what, role=role[:40], known=list(_KNOWN_ROLES))
        )
    turn = {key: value for key, value in given.items() if key not in _READ_KEYS}
    turn |= {"role": role, "content": _content(content, role, what)}
    if key := next(filter(given.__contains__, REASONING_KEYS), None):
        turn["reasoning_content"] = as_text(
            given[key], Message("recipes.key_of", key=key, what=what)
        )
    if calls := _objects(calls, Message("recipes.key_of", key="tool_calls", what=what)):
        turn["tool_calls"] = [
            _call(call, Message("recipes.tool_call_of", what=what)) for call in calls
        ]
    if not (turn["content"] or calls or key or role in ("system", "tool")):
        raise RowProblem(Message("recipes.part_empty", what=what))
    return turn


def _content(content: object, role: str, what: Message) -> str:
    parts = content if isinstance(content, list) else []
    texts = [_text_of_part(part) for part in parts]
    if role == "tool" and isinstance(content, dict | list):
        is_result = not texts or None in texts or not all(isinstance(p, dict) for p in parts)
        if is_result:
            return json.dumps(content, ensure_ascii=False)
    for part, text in zip(parts, texts, strict=True):
        if text is None:
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            raise RowProblem(Message("recipes.not_a_text_part", what=what, kind=kind))
    return as_text("".join(filter(None, texts)) if isinstance(content, list) else content, what)


def _text_of_part(part: object) -> str | None:
    if isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS:
        others = {key for key, value in part.items() if value} - {"type", "text", "refusal"}
        if "type" in part or not others:  # Or it is a tool's own result, which has a `text`.
            part = part.get("text", part.get("refusal"))
    return part if isinstance(part, str) else None


def _call(given: dict[str, Any], what: Message) -> dict[str, Any]:
    function = _function(given, what)
    if unread := function.keys() - {"name", "id", "index", *_ARGUMENT_KEYS}:
        raise RowProblem(Message("recipes.call_has_extra", what=what, key=min(unread)))
    given_arguments = (function[key] for key in _ARGUMENT_KEYS if is_filled(function.get(key)))
    arguments = decoded(next(given_arguments, {}))
    if not isinstance(arguments, dict):
        raise RowProblem(Message("recipes.call_arguments", what=what))
    call = {"id": str(given["id"])} if is_filled(given.get("id")) else {}
    named = {"name": function["name"], "arguments": arguments}
    return call | {"type": "function", "function": named}


def _function(given: dict[str, Any], what: Message) -> dict[str, Any]:
    """OpenAI's form holds it in `function`, and others have it bare."""
    function = decoded(given.get("function") or given)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise RowProblem(Message("recipes.no_function_name", what=what))
    return {key: value for key, value in function.items() if key != "type" and value is not None}


def _objects(given: object, what: Message) -> list[dict[str, Any]]:
    given = decoded(given)
    objects = [decoded(item) for item in (given if isinstance(given, list) else [given])]
    if not all(isinstance(item, dict) for item in objects):
        raise RowProblem(Message("recipes.not_objects", what=what))
    return objects


def _results_in_the_calls_order(turns: list[Turn]) -> list[Turn]:
    """Most templates write no ids, so only its place says which call a result is for."""
    ordered = list(turns)
    for index, turn in enumerate(turns):
        ids = [call.get("id") for call in turn.get("tool_calls", ())]
        results = turns[index + 1 : index + 1 + len(ids)]
        result_by_id = {result.get("tool_call_id"): result for result in results}
        if len(result_by_id) == len(ids) > 1 and result_by_id.keys() == set(ids):
            ordered[index + 1 : index + 1 + len(ids)] = [result_by_id[id] for id in ids]
    return ordered
