"""Writes a request as `transformers serve` must be given it, if the model can honour it."""

import inspect
import json
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.cli.serving.utils import BaseHandler, Modality

from gardu.train._recipes.conversations import REASONING_KEYS, Turn
from gardu.train._recipes.serve.parameters import Chat, Completion, Generation, Message, Refused

_USUAL_ANSWER_TOKENS = 1024
_COLDEST = 1e-5  # Below it, dividing by the temperature overflows.
_TEXT_PARTS = ("text", "input_text", "output_text")
# Each kind of media, with what a processor needs in order to read it.
_READERS = {
    "image_url": "image_processor",
    "video_url": "video_processor",
    "audio_url": "feature_extractor",
    "input_audio": "feature_extractor",
}
_NOT_VARIABLES = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters


@dataclass
class Translator:
    processor: Any  # For a model that reads only text, its tokenizer.
    defaults: Any  # The model's GenerationConfig.
    vocabulary_size: int
    context_tokens: int | None
    calls_tools: bool
    is_batching: bool

    def body_for_engine(self, asked: Chat | Completion) -> dict[str, Any]:
        body: dict[str, Any]
        if isinstance(asked, Chat):
            body = self._conversation(asked)
            room = self._room_after("messages", self._rendered(asked, body), is_rendered=True)
            wanted = asked.max_completion_tokens or asked.max_tokens
        else:
            body = {"prompt": asked.prompt[0]}
            room = self._room_after("prompt", asked.prompt[0], is_rendered=False)
            wanted = asked.max_tokens
        wanted = wanted or max(_USUAL_ANSWER_TOKENS, self.defaults.max_new_tokens or 0)
        return body | {
            "model": asked.model,
            "stream": asked.stream,
            "stream_options": {"include_usage": True},
            "max_tokens": min(wanted, room or wanted),  # The engine would run past the context.
            "seed": asked.seed,
            "generation_config": json.dumps(self._sampling(asked)),
        }

    def _sampling(self, asked: Generation) -> dict[str, Any]:
        given = asked.model_dump(include={"temperature", "top_p", "top_k"}, exclude_none=True)
        if "top_k" in given:
            given["top_k"] = max(given["top_k"], 0)
        if asked.temperature is None:
            is_sampled = self.defaults.do_sample or given.get("top_p", 1) < 1 or given.get("top_k")
        else:
            is_sampled = asked.temperature > _COLDEST
        settings: dict[str, Any] = given if is_sampled else {}
        if asked.repetition_penalty:
            settings["repetition_penalty"] = asked.repetition_penalty
        if any(int(token) >= self.vocabulary_size for token in asked.logit_bias):
            raise Refused("logit_bias", f"has an id beyond the model's {self.vocabulary_size}")
        if asked.logit_bias:
            biases = asked.logit_bias.items()
            settings["sequence_bias"] = [[[int(token)], float(bias)] for token, bias in biases]
        if self.is_batching:
            self._require_batchable(settings)
        # Left alone, the engine samples only if the model's own settings do, and from 50 tokens.
        uncut = {"top_k": self.defaults.top_k or 0} if is_sampled else {}
        return {"do_sample": bool(is_sampled)} | uncut | settings

    def _require_batchable(self, settings: dict[str, Any]) -> None:
        """Continuous batching varies only the sampling that the model's own settings turn on."""
        for name in settings:
            is_on = self.defaults.do_sample and getattr(self.defaults, name) not in (None, 0, 1)
            if not (is_on and name in ("temperature", "top_p", "top_k")):
                param = "logit_bias" if name == "sequence_bias" else name
                raise Refused(param, "is not supported by this model with --continuous-batching")

    def _conversation(self, asked: Chat) -> dict[str, Any]:
        if not self.processor.chat_template:
            raise Refused("messages", "needs a model with a chat template; use /v1/completions")
        if reserved := sorted(asked.chat_template_kwargs.keys() & _NOT_VARIABLES.keys()):
            raise Refused("chat_template_kwargs", f"may not set {reserved[0]}")
        tools = [] if asked.tool_choice == "none" else asked.tools
        if tools and not self.calls_tools:
            raise Refused("tools", "is not supported by this model")
        return {
            "messages": [self._message(message) for message in asked.messages],
            "tools": [tool.model_dump(exclude_unset=True) for tool in tools] or None,
            "chat_template_kwargs": asked.chat_template_kwargs,
        }

    def _message(self, message: Message) -> dict[str, Any]:
        """The engine drops what the model cannot read, and would answer the rest."""
        if message.tool_calls and "tool_calls" not in str(self.processor.chat_template):
            raise Refused("messages", "has tool_calls, which this model does not read")
        for part in message.content or ():
            kind = str(part.get("type"))
            if kind in _TEXT_PARTS:
                is_readable = isinstance(part.get("text"), str)
            else:
                has_reader = hasattr(self.processor, _READERS.get(kind, ""))
                is_readable = has_reader and isinstance(part.get(kind), dict)
            if not is_readable:
                raise Refused("messages", f"has a part of type {kind} that this model cannot read")
        role = "system" if message.role == "developer" else message.role
        return message.model_dump(exclude_unset=True) | {"role": role}

    def _rendered(self, asked: Chat, body: dict[str, Any]) -> str:
        """Its media are not opened, so only the engine counts their tokens."""
        is_text_only = isinstance(self.processor, PreTrainedTokenizerBase)
        try:
            turns = whole_turns(
                body["messages"], Modality.LLM if is_text_only else Modality.MULTIMODAL
            )
            text: str = self.processor.apply_chat_template(
                turns,
                tools=body["tools"],
                add_generation_prompt=True,
                tokenize=False,
                **asked.chat_template_kwargs,
            )
        except Exception as error:  # A template raises what it likes.
            raise Refused("messages", f"does not fit the model's chat template: {error}") from None
        return text

    def _room_after(self, param: str, text: str, *, is_rendered: bool) -> int | None:
        tokenizer = getattr(self.processor, "tokenizer", self.processor)
        count = len(tokenizer.encode(text, add_special_tokens=not is_rendered, verbose=False))
        if not count:
            raise Refused(param, "is empty")
        if self.context_tokens is None:
            return None
        if count >= self.context_tokens:
            limit = f"the model takes {self.context_tokens}, with the answer"
            raise Refused(param, f"has {count} tokens; {limit}")
        return self.context_tokens - count


def whole_turns(messages: list[dict[str, Any]], modality: Modality) -> list[Turn]:
    """The engine's own reading drops a name, reasoning, and the text beside `tool_calls`."""
    read, turns = BaseHandler.get_processor_inputs_from_messages, []
    for message in messages:
        [with_calls] = read([message], modality)
        [with_content] = read([message | {"tool_calls": None}], modality)
        turn = with_calls | with_content
        if message.get("name"):
            turn["name"] = message["name"]
        for key in REASONING_KEYS:
            if message.get(key):  # Under each name that templates know, as in `finetune`.
                turn |= dict.fromkeys(REASONING_KEYS, message[key])
        turns.append(turn)
    return turns
