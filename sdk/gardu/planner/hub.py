"""Fetches one model's `config.json` from Hugging Face."""

import json
import time
from typing import Any

import httpx2

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.urls import tls_context

HUB_URL = "https://huggingface.co"
MAX_CONFIG_BYTES = 2**20
_TIMEOUT_SECONDS = 5


def fetch_config(hub_id: str, url: str, token: str | None = None) -> dict[str, Any]:
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    address = f"{url.rstrip('/')}/{hub_id}/resolve/main/config.json"
    body, deadline = b"", time.monotonic() + 2 * _TIMEOUT_SECONDS
    options: dict[str, Any] = {"timeout": _TIMEOUT_SECONDS, "verify": tls_context(HUB_URL)}
    try:
        with httpx2.stream(
            "GET", address, headers=headers, follow_redirects=True, **options
        ) as answer:
            if answer.status_code in (401, 403, 404):
                raise FieldError("", Message("planner.hub_lacks_model", hub_id=hub_id))
            for piece in answer.raise_for_status().iter_bytes():
                body += piece
                if len(body) > MAX_CONFIG_BYTES or time.monotonic() > deadline:
                    raise FieldError("", Message("planner.hub_config_endless", hub_id=hub_id))
        config = json.loads(body)
    except FieldError:
        raise
    except (httpx2.HTTPError, ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise FieldError("", Message("planner.hub_unreachable", hub_id=hub_id))
    return config
