"""OpenAI's embeddings route, which `transformers serve` lacks."""

import base64
import threading
from typing import Annotated, Any, Literal

import numpy
import torch
import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from gardu.recipes.serve import Serve
from gardu.train._recipes.batch_infer.embedding import Embedder
from gardu.train._recipes.pretrained import load_tokenizer
from gardu.train._recipes.ranks import Ranks
from gardu.train._recipes.serve.plan import ServingPlan, bound_socket
from gardu.train._recipes.serve.preparation import as_inference

_BATCH = 32
_Text = Annotated[str, Field(min_length=1)]


class _Asked(BaseModel):
    input: _Text | Annotated[list[_Text], Field(min_length=1, max_length=2048)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: None = None


def serve(recipe: Serve, plan: ServingPlan) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    embed = Embedder(plan.model_folder, as_inference(recipe), Ranks(0, 1, 0, device))
    tokenizer, turn, app = load_tokenizer(plan.model_folder), threading.Lock(), FastAPI()

    @app.exception_handler(RequestValidationError)
    async def refuse(_: Request, error: RequestValidationError) -> JSONResponse:
        detail = "'input' must be 1 to 2048 texts, none empty, and 'dimensions' is not supported."
        return JSONResponse({"detail": detail}, 400)

    @app.get("/health")
    async def check_health() -> None:
        pass

    @app.post("/v1/embeddings")
    def create(asked: _Asked) -> JSONResponse:
        texts = [asked.input] if isinstance(asked.input, str) else asked.input
        with turn, torch.inference_mode():
            rows = tokenizer(texts, verbose=False)["input_ids"]
            for index, row in enumerate(rows):
                if plan.max_tokens and len(row) > plan.max_tokens:
                    problem = f"has {len(row)} tokens; the model reads {plan.max_tokens}"
                    raise HTTPException(400, f"input[{index}] {problem}.")
            made = [r for at in range(0, len(rows), _BATCH) for r in embed(rows[at : at + _BATCH])]
        data = [
            {"object": "embedding", "index": index, "embedding": _written(result.fields, asked)}
            for index, result in enumerate(made)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, rows)))
        return JSONResponse({"object": "list", "data": data, "usage": usage})

    uvicorn.Server(uvicorn.Config(app)).run([bound_socket()])


def _written(fields: dict[str, Any], asked: _Asked) -> object:
    if asked.encoding_format == "float":
        return fields["embedding"]
    return base64.b64encode(numpy.array(fields["embedding"], "<f4").tobytes()).decode()
