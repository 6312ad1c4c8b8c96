"""Holds an engine's stream to `stop`, `parallel_tool_calls` and `strict`, and can join it."""

import json
from typing import Any

import jsonschema_rs

from gardu.train._recipes.serve.parameters import Chat, Completion, Refused

Event = dict[str, Any]


class StopFilter:
    def __init__(self, stops: list[str]) -> None:
        self.has_stopped = False
        self._stops, self._held = stops, ""

    def filtered(self, event: Event) -> Event:
        """For an event with a choice. Text that may begin a stop string waits for the next."""
        [choice] = event["choices"]
        holder, key = (choice["delta"], "content") if "delta" in choice else (choice, "text")
        text = self._held + (holder.get(key) or "")
        # The one that is complete first, so that it does not matter how the text was split.
        found = [(text.find(s) + len(s), text.find(s)) for s in self._stops if s in text]
        if found:
            end = min(found)[1]
            self.has_stopped, choice["finish_reason"] = True, "stop"
        else:
            end = len(text) if choice.get("finish_reason") else self._start_of_doubt(text)
        self._held = text[end:]
        if text:
            holder[key] = text[:end]
        return event

    def _start_of_doubt(self, text: str) -> int:
        earliest = max(0, len(text) - max(map(len, self._stops), default=0))
        for start in range(earliest, len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)


def joined(events: list[Event], usage: Event) -> Event:
    """The answer that was streamed as `events`, each with one choice."""
    choices = [event["choices"][0] for event in events]
    whole = {"index": 0, "finish_reason": choices[-1]["finish_reason"]}
    answer = events[-1] | {"choices": [whole], "usage": usage}
    if "delta" not in choices[-1]:
        whole["text"] = "".join(choice["text"] for choice in choices)
        return answer
    whole["message"] = message = {"role": "assistant", "content": ""}
    for choice in choices:
        for key in ("content", "reasoning_content", "tool_calls"):
            if piece := choice["delta"].get(key):
                message[key] = message[key] + piece if key in message else piece
    return answer | {"object": "chat.completion"}


class CallFilter:
    def __init__(self, asked: Chat | Completion) -> None:
        tools = asked.tools if isinstance(asked, Chat) else []
        self.has_stopped = False
        self._is_single = isinstance(asked, Chat) and bool(tools) and not asked.parallel_tool_calls
        self._validator_by_name = {
            tool.function.name: _validator(tool.function.parameters or {})
            for tool in tools
            if tool.function.strict
        }
        self.is_needed = self._is_single or bool(self._validator_by_name)

    def filtered(self, event: Event) -> Event:
        """For an event with a choice. The engine sends each call whole, in an event of its own."""
        [choice] = event["choices"]
        for call in choice.get("delta", {}).get("tool_calls") or ():
            self._require_valid(call["function"]["name"], call["function"]["arguments"])
            if self._is_single:
                self.has_stopped, choice["finish_reason"] = True, "tool_calls"
        return event

    def _require_valid(self, name: str, arguments: str) -> None:
        try:
            if validator := self._validator_by_name.get(name):
                validator.validate(json.loads(arguments))
        except ValueError:
            problem = f"has '{name}' as strict, and the model's call of it does not fit its schema"
            raise Refused("tools", f"{problem}; try again, or set strict: false") from None


def _validator(schema: dict[str, Any]) -> Any:
    try:
        return jsonschema_rs.Draft202012Validator(schema, offline=True)
    except ValueError as error:
        problem = f"has a schema that is not valid: {str(error).splitlines()[0]}"
        raise Refused("tools", problem) from None
