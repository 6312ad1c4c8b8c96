"""Runs `transformers serve` on the replica's socket, with a running count of tokens in streams.

The gateway needs that count to bill a stream that is abandoned. vLLM gives it by itself.
"""

import json
import os
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import typer
import uvicorn
from transformers import AutoConfig, AutoProcessor, GenerationConfig
from transformers.cli.serve import Serve as ServeCommand
from transformers.cli.serving import utils
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.model_manager import ModelManager
from transformers.cli.serving.server import build_server

from gardu.spec.recipes.serve import Serve
from gardu.train import pick_device
from gardu.train._recipes.prepared import prepared_path
from gardu.train._recipes.serve.front import Front
from gardu.train._recipes.serve.plan import ServingPlan, bound_socket
from gardu.train._recipes.serve.translation import Translator, whole_turns

_stream: ContextVar[dict[str, Any]] = ContextVar("stream")


def serve(recipe: Serve, plan: ServingPlan) -> None:
    # The engine serves a folder under the name that it was given.
    names = prepared_path("names")
    names.mkdir()
    (names / recipe.endpoint).symlink_to(plan.model_folder)
    os.chdir(names)
    options = ["--log-level=warning"]
    if pick_device().type == "cpu":
        options += ["--device=cpu", "--dtype=float32"]
        os.environ["OMP_NUM_THREADS"] = os.environ["PET_NPROC_PER_NODE"]
    if recipe.max_model_len:
        options.append(f"--max-model-len={recipe.max_model_len}")
    translator = translator_for(recipe, plan.model_folder)

    class Command(ServeCommand):
        """Takes the engine's own options, and assembles its server with Gardu's parts."""

        def run(self, *_: object, **__: object) -> None:
            _run_server(self, translator)

    command = typer.Typer()
    command.command()(Command)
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


def _run_server(command: ServeCommand, translator: Translator) -> None:
    state = command.generation_state
    models = _Models(command.loader, state, force_model=command.force_model)
    chat = _ChatHandler(models, state, command.chat_template_kwargs)
    unused: Any = None  # The handlers of routes that the gateway never forwards.
    app = build_server(models, chat, CompletionHandler(models, state), unused, unused, unused)

    async def stop_if_dead() -> None:
        server.should_exit |= models.is_dead

    front = Front(_WithRunningUsage(app), translator)
    server = uvicorn.Server(uvicorn.Config(front, callback_notify=stop_if_dead, timeout_notify=5))
    server.run([bound_socket()])
    if models.is_dead:
        raise SystemExit("The model's process has died.")


class _ChatHandler(ChatCompletionHandler):
    get_processor_inputs_from_messages = staticmethod(whole_turns)


class _Models(ModelManager):
    def get_engine(self, model: str | None) -> Any:
        return _CountedEngine(super().get_engine(model))


class _CountedEngine:
    """Notes each stream that it starts, for `_WithRunningUsage`."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def generate_streaming(self, inputs: Any, *more: Any, **options: Any) -> Any:
        queue, streamer = self._engine.generate_streaming(inputs, *more, **options)
        _stream.get().update(prompt_tokens=utils.prompt_length(inputs), streamer=streamer)
        return queue, streamer


class _WithRunningUsage:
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
