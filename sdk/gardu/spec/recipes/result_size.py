"""Whether a recipe's result can be delivered. The server and a node's preparation both ask."""

from gardu.units import format_bytes

# What an agent tells a recipe's preparation.
LIMIT_VARIABLE = "GARDU_MAX_OUTPUT_BYTES"
HAS_GPUS_VARIABLE = "GARDU_HAS_GPUS"


def excess(result_bytes: int, limit_bytes: int) -> str | None:
    if result_bytes <= limit_bytes:
        return None
    return (
        f"its result would be about {format_bytes(result_bytes)}, and a job's outputs may be at "
        f"most {format_bytes(limit_bytes)}; make it smaller, or ask an admin to raise the limit"
    )
