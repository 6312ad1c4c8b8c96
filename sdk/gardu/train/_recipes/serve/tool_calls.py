"""Holds a stream's tool calls to `parallel_tool_calls` and `strict`, which the engine ignores."""

import json
from typing import Any

import jsonschema_rs

from gardu.train._recipes.serve.parameters import Chat, Completion, Refused
from gardu.train._recipes.serve.stopping import Event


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
