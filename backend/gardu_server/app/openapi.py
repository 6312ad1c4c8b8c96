"""The OpenAPI document, with what FastAPI and Pydantic write into it corrected."""

from typing import Any

from fastapi import FastAPI

from gardu.models import Problem

# Pydantic leaves these under their Python names when a validator stands before them.
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}


def document(app: FastAPI) -> dict[str, Any]:
    if app.openapi_schema:
        return app.openapi_schema
    generated = FastAPI.openapi(app)
    problem = Problem.model_json_schema(ref_template="#/components/schemas/{model}")
    generated["components"]["schemas"] |= {**problem.pop("$defs"), "Problem": problem}
    _correct(generated)
    return generated


def _correct(node: object) -> None:
    if isinstance(node, list):
        for child in node:
            _correct(child)
    elif isinstance(node, dict):
        for name, keyword in _BOUNDS.items():
            bound = node.pop(name, node.get(keyword))
            if isinstance(bound, int | float):
                node[keyword] = int(bound) if bound == int(bound) else bound
        for field in node.get("properties", {}).values():
            field.pop("title", None)  # It only repeats the name.
        _correct(list(node.values()))
