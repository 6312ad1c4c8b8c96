"""The address of a server, as a person gives it."""

import httpx

from gardu.errors import InputError
from gardu.messages import Message


def checked_url(url: str) -> str:
    url = url.strip().rstrip("/")
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise InputError(Message("spec.not_a_url", url=url))
    return url
