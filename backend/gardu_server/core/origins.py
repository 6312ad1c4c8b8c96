"""The origin of its own that each service and notebook has, below `GARDU_APP_DOMAIN`."""

import re
from urllib.parse import urlsplit

from gardu_server.core.settings import Settings

ENDPOINT_PREFIX, JOB_PREFIX = "end_", "job_"
_LABEL = re.compile(r"(end|job)-[0-9a-f]{24}")
_DEFAULT_PORTS = {"http": 80, "https": 443}


def origin_of(settings: Settings, site_id: str) -> str | None:
    """By the id and not the name, so that a later endpoint inherits nothing in a browser."""
    if not (settings.app_domain and settings.public_url):
        return None
    public = urlsplit(settings.public_url)
    port = "" if public.port in (None, _DEFAULT_PORTS[public.scheme]) else f":{public.port}"
    return f"{public.scheme}://{site_id.replace('_', '-')}.{settings.app_domain}{port}"


def site_id_at(settings: Settings, host: str) -> str | None:
    """None for a `Host` that is not below the domain. Empty for one that is, and names no site."""
    name, suffix = host.partition(":")[0].lower().rstrip("."), f".{settings.app_domain}"
    if not (settings.app_domain and name.endswith(suffix)):
        return None
    label = name.removesuffix(suffix)
    return label.replace("-", "_") if _LABEL.fullmatch(label) else ""
