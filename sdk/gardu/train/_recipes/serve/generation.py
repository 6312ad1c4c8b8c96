"""Runs `transformers serve` on the replica's socket, with a running count of tokens in streams.

The gateway needs that count to bill a stream that is abandoned. vLLM gives it by itself.
"""

import json
import os
import sys
from contextvars import ContextVar
from functools import partialmethod
from typing import Any

import torch
import typer
from transformers.cli import serve as engine
from transformers.cli.serving import chat_completion, model_manager, server, utils

from gardu.recipes.serve import Serve
from gardu.train._recipes.prepared import prepared_path
from gardu.train._recipes.serve import spawned
from gardu.train._recipes.serve.plan import ServingPlan, bound_socket

_stream: ContextVar[dict[str, Any]] = ContextVar("stream")


def serve(recipe: Serve, plan: ServingPlan) -> None:
    # The engine serves a folder under the name that it was given.
    (names := prepared_path("names")).mkdir()
    (names / recipe.endpoint).symlink_to(plan.model_folder)
    os.chdir(names)
    options = ["--log-level=warning"]
    if not torch.cuda.is_available():
        options += ["--device=cpu", "--dtype=float32"]
        os.environ["OMP_NUM_THREADS"] = os.environ["PET_NPROC_PER_NODE"]
    if recipe.max_model_len:
        options.append(f"--max-model-len={recipe.max_model_len}")
    _count_streams(model_manager.EngineClient, server)
    _accept_whole_biases(chat_completion.ChatCompletionHandler)
    sys.modules["__main__"].__spec__ = spawned.__spec__
    kind: Any = engine.Serve
    kind.run = partialmethod(kind.run, bound_socket())
    command = typer.Typer()
    command.command()(kind)
    command([recipe.endpoint, *options, *recipe.engine_args], prog_name="transformers serve")


def _accept_whole_biases(handler: Any) -> None:
    """OpenAI's clients send `logit_bias` as integers, on which the engine fails."""
    build = handler._build_generation_kwargs

    def build_with_floats(*given: Any, **options: Any) -> dict[str, Any]:
        made: dict[str, Any] = build(*given, **options)
        if biases := made.pop("sequence_bias", None):
            made["sequence_bias"] = {tokens: float(bias) for tokens, bias in biases.items()}
        return made

    handler._build_generation_kwargs = build_with_floats


def _count_streams(client: Any, factory: Any) -> None:
    start, build = client.generate_streaming, factory.build_server

    def start_and_note(self: object, inputs: Any, *more: Any, **options: Any) -> Any:
        queue, streamer = start(self, inputs, *more, **options)
        _stream.get().update(prompt_tokens=utils.prompt_length(inputs), streamer=streamer)
        return queue, streamer

    client.generate_streaming = start_and_note
    factory.build_server = lambda *given, **options: _Counting(build(*given, **options))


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
