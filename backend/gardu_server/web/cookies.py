"""The dashboard's cookies, and the token that ties a form to them."""

import hashlib
import hmac

from starlette.requests import HTTPConnection
from starlette.responses import Response

SESSION, BROWSER, SSO, LANGUAGE, THEME, DONE = "session", "browser", "sso", "lang", "theme", "done"
SECOND_FACTOR, AFTER_SSO = "second_factor", "after_sso"
YEAR_SECONDS = 365 * 86400


def read(request: HTTPConnection, name: str) -> str:
    if name == SESSION and _is_part_of_foreign_page(request):
        return ""
    value = request.cookies.get(_full_name(request, name), "")
    return value if value.isascii() and value.isprintable() else ""


def write(request: HTTPConnection, response: Response, name: str, value: str, seconds: int) -> None:
    """For 0 seconds, it is deleted."""
    secure, key = _is_secure(request), _full_name(request, name)
    response.set_cookie(key, value, seconds, secure=secure, httponly=True, samesite="lax")


def csrf_token(secret: str) -> str:
    """Of the session, so that a form from before a change of organisation is refused too."""
    return hashlib.sha256(f"csrf {secret}".encode()).hexdigest()


def is_genuine(request: HTTPConnection, token: str) -> bool:
    secret = read(request, SESSION) or read(request, BROWSER)
    # Another port or subdomain is the same site to SameSite, but the browser tells them apart here.
    is_own = request.headers.get("Sec-Fetch-Site", "same-origin") in ("same-origin", "none")
    matches = hmac.compare_digest(token.encode(), csrf_token(secret).encode())
    return is_own and bool(secret) and matches


def _is_part_of_foreign_page(request: HTTPConnection) -> bool:
    """Such as a script or a fetch of a service's page, which SameSite may take for this site."""
    is_foreign = request.headers.get("Sec-Fetch-Site") in ("same-site", "cross-site")
    return is_foreign and request.headers.get("Sec-Fetch-Dest", "document") != "document"


def _is_secure(request: HTTPConnection) -> bool:
    public_url = request.app.state.platform.settings.public_url or ""
    return request.url.scheme == "https" or public_url.startswith("https:")


def _full_name(request: HTTPConnection, name: str) -> str:
    """With this prefix, no other subdomain can set it."""
    return f"__Host-gardu_{name}" if _is_secure(request) else f"gardu_{name}"
