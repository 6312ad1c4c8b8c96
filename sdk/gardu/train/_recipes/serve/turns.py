"""A request's messages as the chat template is given them."""

from typing import Any

from transformers.cli.serving.utils import BaseHandler, Modality

from gardu.train._recipes.conversations import REASONING_KEYS, Turn

_engines_turns = BaseHandler.get_processor_inputs_from_messages


def whole_turns(messages: list[dict[str, Any]], modality: Modality) -> list[Turn]:
    """The engine's own reading drops a name, reasoning, and the text beside `tool_calls`."""
    turns = []
    for message in messages:
        [with_calls] = _engines_turns([message], modality)
        [with_content] = _engines_turns([message | {"tool_calls": None}], modality)
        turn = with_calls | with_content
        if message.get("name"):
            turn["name"] = message["name"]
        for key in REASONING_KEYS:
            if message.get(key):  # Under each name that templates know, as in `finetune`.
                turn |= dict.fromkeys(REASONING_KEYS, message[key])
        turns.append(turn)
    return turns
