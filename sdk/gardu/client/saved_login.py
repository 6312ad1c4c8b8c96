"""The server and key that `gardu login` saved."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from gardu.errors import InputError
from gardu.files.private import write_private
from gardu.files.text import decode_text


class Login(NamedTuple):
    url: str
    api_key: str


def location() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "gardu/login.json"


def load() -> Login | None:
    try:
        saved = json.loads(decode_text(location().read_bytes()))
        return Login(str(saved["url"]), str(saved["api_key"]))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{location()} cannot be read; run 'gardu login' again") from None


def save(login: Login) -> None:
    write_private(location(), json.dumps(login._asdict(), indent=2) + "\n")


def choose(url: str | None, api_key: str | None) -> Login:
    """What is given, then the environment, then the saved login."""
    url = url or os.environ.get("GARDU_URL")
    api_key = api_key or os.environ.get("GARDU_API_KEY")
    if not (url and api_key) and (saved := load()):
        url = url or saved.url
        # A saved key goes only to the server that it was saved for.
        if not api_key and url.strip().rstrip("/") == saved.url:
            api_key = saved.api_key
    if not url or not api_key:
        raise InputError("not logged in; run 'gardu login', or set GARDU_URL and GARDU_API_KEY")
    return Login(url, api_key)
