"""Fetches one model's `config.json` from Hugging Face."""

import json
import time
from typing import Any

import httpx

from gardu.planner.errors import BadField

HUB_URL = "https://huggingface.co"
MAX_CONFIG_BYTES = 2**20
_TIMEOUT_SECONDS = 5


def fetch_config(hub_id: str, url: str, token: str | None = None) -> dict[str, Any]:
    way_out = "give its config.json or its shape instead"
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    address = f"{url.rstrip('/')}/{hub_id}/resolve/main/config.json"
    body, deadline = b"", time.monotonic() + 2 * _TIMEOUT_SECONDS
    try:
        with httpx.stream(
            "GET", address, headers=headers, timeout=_TIMEOUT_SECONDS, follow_redirects=True
        ) as answer:
            if answer.status_code in (401, 403, 404):
                problem = f"Hugging Face has no '{hub_id}', or it is gated or private"
                raise BadField("", f"{problem}; check the name, or {way_out}")
            for piece in answer.raise_for_status().iter_bytes():
                body += piece
                if len(body) > MAX_CONFIG_BYTES or time.monotonic() > deadline:
                    raise BadField("", f"the config.json of '{hub_id}' does not end; {way_out}")
        config = json.loads(body)
    except BadField:
        raise
    except (httpx.HTTPError, ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        problem = f"'{hub_id}' is not in the catalogue, and Hugging Face does not answer"
        raise BadField("", f"{problem}; {way_out}")
    return config
