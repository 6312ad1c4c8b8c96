"""A plain `gardu ps` on the standard library alone: loading the others takes five times as long.

It only ever prints a success. Anything else is left to the whole program.
"""

import json
import os
import re
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

from gardu.cli.terminal import JOBS_LISTED, print_jobs
from gardu.client import saved_login
from gardu.errors import InputError


def ps(arguments: list[str]) -> bool:
    """Return whether it has been done."""
    has_proxy = any(
        name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in os.environ
    )
    if arguments not in (["ps"], ["ps", "--json"]):
        return False
    jobs = None
    with suppress(InputError, OSError, HTTPException, ValueError, KeyError, TypeError):
        url, api_key = saved_login.choose(None, None)
        place = urlsplit(url := url.strip().rstrip("/"))
        if has_proxy:
            from urllib.request import proxy_bypass

            has_proxy = not proxy_bypass(place.netloc)
        if has_proxy or not re.fullmatch(r"https?://[\w.:-]+", url):
            return False
        kind = HTTPSConnection if place.scheme == "https" else HTTPConnection
        with closing(kind(place.netloc, timeout=5)) as server:
            headers = {"Authorization": f"Bearer {api_key.strip()}"}
            server.request("GET", f"/v1/jobs?limit={JOBS_LISTED}", headers=headers)
            jobs = json.load(server.getresponse())["items"]
    if jobs is not None:
        print_jobs(jobs, as_json="--json" in arguments)
    return jobs is not None
