"""Puts right what FastAPI and Pydantic write into the OpenAPI document."""

from typing import Any

from gardu_server.http import problems

# Pydantic leaves these under their Python names when a validator stands before them.
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}


def finished(document: dict[str, Any]) -> dict[str, Any]:
    document["components"]["schemas"] |= problems.problem_schemas()
    _tidy(document)
    return document


def _tidy(node: object) -> None:
    if isinstance(node, dict):
        for name, keyword in _BOUNDS.items():
            if isinstance(bound := node.pop(name, node.get(keyword)), int | float):
                node[keyword] = int(bound) if bound == int(bound) else bound
        for field in node.get("properties", {}).values():
            field.pop("title", None)  # It only repeats the name.
    for child in (
        node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    ):
        _tidy(child)
