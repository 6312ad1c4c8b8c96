"""Which cookies pass between a browser and a site.

A page's script can set a cookie for the whole domain, and a request does not say where a cookie
came from. So each cookie that a site sets gets a *receipt* beside it, which no other host can set.
A site is sent only the cookies that have one.
"""

import hashlib
from collections.abc import Iterator

PASS, REPLICA = "pass", "replica"
_HOST_ONLY = "__Host-"  # A browser lets no other host set a cookie with this prefix.
_OWN = "gardu_"
_RECEIPT = "set_"
_LIFETIME_ATTRIBUTES = "expires", "max-age"


class Cookies:
    def __init__(self, header: str, *, is_secure: bool) -> None:
        self._is_secure = is_secure
        self._prefix = _HOST_ONLY + _OWN if is_secure else _OWN
        self._sent = [_pair(part) for part in header.split(";") if part.strip()]

    def read(self, name: str) -> str:
        """One of Gardu's own."""
        return dict(self._sent).get(self._prefix + name, "")

    def own(self, name: str, value: str, *attributes: str) -> str:
        """The `Set-Cookie` for one of Gardu's own."""
        fixed = "Path=/", "HttpOnly", "SameSite=Lax", *["Secure"] * self._is_secure
        return "; ".join([f"{self._prefix}{name}={value}", *fixed, *attributes])

    def for_site(self, *, needs_receipts: bool) -> str:
        """The `Cookie` that the site is sent."""
        receipts = {value for name, value in self._sent if name.startswith(self._prefix + _RECEIPT)}

        def is_sites(name: str, value: str) -> bool:
            has_proof = name.startswith(_HOST_ONLY) or _digest(name, value) in receipts
            return not _is_own(name) and (has_proof or not needs_receipts)

        return "; ".join(f"{name}={value}" for name, value in self._sent if is_sites(name, value))

    def from_site(self, set_cookie: str, *, needs_receipts: bool) -> Iterator[str]:
        """What is sent in place of a site's `Set-Cookie`. It holds for the site's host alone."""
        first, *rest = (part.strip() for part in set_cookie.split(";"))
        name, value = _pair(first)
        if not name or _is_own(name):
            return
        kept = [part for part in rest if _pair(part)[0].lower() != "domain"]
        yield "; ".join([first, *kept])
        if needs_receipts:
            path = next((part for part in kept if _pair(part)[0].lower() == "path"), "")
            lifetime = [part for part in kept if _pair(part)[0].lower() in _LIFETIME_ATTRIBUTES]
            receipt_name = _RECEIPT + _digest(name, _pair(path)[1])[:8]
            yield self.own(receipt_name, _digest(name, value), *lifetime)


def _pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    return name.strip(), value.strip()


def _is_own(name: str) -> bool:
    """The dashboard's have the same prefix."""
    return name.lower().removeprefix(_HOST_ONLY.lower()).startswith(_OWN)


def _digest(name: str, value: str) -> str:
    return hashlib.sha256(f"{name}={value}".encode()).hexdigest()[:32]
