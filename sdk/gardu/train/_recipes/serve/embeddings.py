"""OpenAI's embeddings route, which `transformers serve` lacks."""

import base64
import threading
from typing import Annotated, Any, Literal

import numpy
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import BeforeValidator, Field

from gardu.spec.fields import listed
from gardu.spec.recipes.serve import Serve
from gardu.train import pick_device
from gardu.train._recipes.batch_infer.embedding import TextEmbedder
from gardu.train._recipes.ranks import Ranks
from gardu.train._recipes.serve.parameters import Parameters, Refused
from gardu.train._recipes.serve.plan import ServingPlan, bound_socket
from gardu.train._recipes.serve.preparation import as_embedding

_BATCH = 32
_Text = Annotated[str, Field(min_length=1)]


class _Asked(Parameters):
    input: Annotated[list[_Text], Field(min_length=1, max_length=2048), BeforeValidator(listed)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    stream: Literal[False] = False


def serve(recipe: Serve, plan: ServingPlan) -> None:
    options = as_embedding(recipe, plan.model_folder)
    embedder = TextEmbedder(plan.model_folder, options, Ranks(0, 1, 0, pick_device()))
    uvicorn.Server(uvicorn.Config(application(embedder))).run([bound_socket()])


def application(embedder: TextEmbedder) -> FastAPI:
    turn, app = threading.Lock(), FastAPI()

    @app.exception_handler(Refused)
    async def refuse(_: Request, refused: Refused) -> JSONResponse:
        return refused.response()

    @app.get("/health")
    async def check_health() -> None:
        pass

    @app.post("/v1/embeddings")
    def create(body: dict[str, Any]) -> JSONResponse:
        asked = _Asked.read(body)
        if (asked.dimensions or 0) > embedder.dimensions:
            raise Refused("dimensions", f"must be at most the model's {embedder.dimensions}")
        with turn:
            tokens = _count_tokens(embedder, asked.input)
            vectors = embedder.vectors(asked.input, _BATCH, asked.dimensions)
        data = [
            {"object": "embedding", "index": index, "embedding": _written(vector, asked)}
            for index, vector in enumerate(vectors)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return JSONResponse({"object": "list", "data": data, "usage": usage})

    return app


def _count_tokens(embedder: TextEmbedder, texts: list[str]) -> int:
    """A vector of a text's first part would look like any other, so a long one is refused."""
    limit, total = embedder.max_tokens, 0
    for index, text in enumerate(texts):
        [count] = embedder.count_tokens([text], limit + 1)
        if count > limit:
            problem = f"has more than the {limit} tokens that the model reads; split it"
            raise Refused(f"input[{index}]", problem)
        total += count
    return total


def _written(vector: list[float], asked: _Asked) -> object:
    if asked.encoding_format == "float":
        return vector
    return base64.b64encode(numpy.array(vector, "<f4").tobytes()).decode()
