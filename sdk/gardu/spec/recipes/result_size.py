"""Whether a recipe's result can be delivered. The server and a node's preparation both ask."""

from gardu.messages import Message

# What an agent tells a recipe's preparation.
LIMIT_VARIABLE = "GARDU_MAX_OUTPUT_BYTES"
HAS_GPUS_VARIABLE = "GARDU_HAS_GPUS"


def excess(result_bytes: int, limit_bytes: int) -> Message | None:
    if result_bytes <= limit_bytes:
        return None
    return Message("recipes.result_too_large", result_bytes=result_bytes, limit_bytes=limit_bytes)
