"""Runs `transformers serve` on the replica's socket, with a running count of tokens in streams.

The gateway needs that count to bill a stream that is abandoned. vLLM gives it by itself.
"""

import json
import os
import sys
from contextvars import ContextVar
from functools import partialmethod
from pathlib import Path
from typing import Any

import typer
from transformers import AutoConfig, AutoProcessor, GenerationConfig
from transformers.cli import serve as engine
from transformers.cli.serving import model_manager, server, utils

from gardu.spec.recipes.serve import Serve
from gardu.train import pick_device
from gardu.train._recipes.prepared import prepared_path
from gardu.train._recipes.serve import spawned
from gardu.train._recipes.serve.front import Front
from gardu.train._recipes.serve.plan import ServingPlan, bound_socket
from gardu.train._recipes.serve.translation import Translator
from gardu.train._recipes.serve.turns import whole_turns

_stream: ContextVar[dict[str, Any]] = ContextVar("stream")


def serve(recipe: Serve, plan: ServingPlan) -> None:
    # The engine serves a folder under the name that it was given.
    (names := prepared_path("names")).mkdir()
    (names / recipe.endpoint).symlink_to(plan.model_folder)
    os.chdir(names)
    options = ["--log-level=warning"]
    if pick_device().type == "cpu":
        options += ["--device=cpu", "--dtype=float32"]
        os.environ["OMP_NUM_THREADS"] = os.environ["PET_NPROC_PER_NODE"]
    if recipe.max_model_len:
        options.append(f"--max-model-len={recipe.max_model_len}")
    translator = translator_for(recipe, plan.model_folder)
    _wrap_server(model_manager.EngineClient, utils.BaseHandler, server, translator)
    sys.modules["__main__"].__spec__ = spawned.__spec__
    kind: Any = engine.Serve
    kind.run = partialmethod(kind.run, bound_socket())
    command = typer.Typer()
    command.command()(kind)
    command([recipe.endpoint, *options, *recipe.engine_args], prog_name="transformers serve")


def translator_for(recipe: Serve, folder: Path) -> Translator:
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if (folder / "generation_config.json").is_file():
        defaults = GenerationConfig.from_pretrained(folder)
    else:
        defaults = GenerationConfig.from_model_config(config)
    text = config.get_text_config()
    parsed_fields = (utils.get_response_template(processor, config) or {}).get("fields", {})
    return Translator(
        processor,
        defaults,
        vocabulary_size=text.vocab_size,
        context_tokens=recipe.max_model_len or getattr(text, "max_position_embeddings", None),
        calls_tools="tool_calls" in parsed_fields and "tools" in str(processor.chat_template),
        is_batching="--continuous-batching" in recipe.engine_args,
    )


def _wrap_server(client: Any, handler: Any, factory: Any, translator: Translator) -> None:
    start, build = client.generate_streaming, factory.build_server

    def start_and_note(self: object, inputs: Any, *more: Any, **options: Any) -> Any:
        queue, streamer = start(self, inputs, *more, **options)
        _stream.get().update(prompt_tokens=utils.prompt_length(inputs), streamer=streamer)
        return queue, streamer

    client.generate_streaming = start_and_note
    handler.get_processor_inputs_from_messages = staticmethod(whole_turns)
    factory.build_server = lambda *given, **options: Front(
        _Counting(build(*given, **options)), translator
    )


class _Counting:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        stream: dict[str, Any] = {}
        _stream.set(stream)

        async def send_with_count(message: dict[str, Any]) -> None:
            if stream and message.get("body"):
                read, made = stream["prompt_tokens"], stream["streamer"].total_tokens
                usage = {"prompt_tokens": read, "completion_tokens": made}
                event = json.dumps({"choices": [], "usage": usage | {"total_tokens": read + made}})
                message["body"] = f"data: {event}\n\n".encode() + message["body"]
            await send(message)

        await self._app(scope, receive, send_with_count)
