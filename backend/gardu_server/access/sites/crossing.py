"""What a request and its answer keep, lose and gain as they cross between a client and a site."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urljoin, urlsplit

from starlette.requests import HTTPConnection

from gardu_server.access.sites.cookies import Cookies

HeaderList = list[tuple[bytes, bytes]]
REPLICA_HEADER = "gardu-replica"
_Pairs = Iterator[tuple[str, str]]

_OF_ONE_CONNECTION = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"),
    *("proxy-authorization", "proxy-authenticate", "proxy-connection", "sec-websocket-extensions"),
}
_NOT_INWARD = {*_OF_ONE_CONNECTION, "host", "cookie", "forwarded", "x-real-ip", REPLICA_HEADER}
# uvicorn writes the first four. The others would reach past the site's own host.
_NOT_OUTWARD = {
    *("date", "server", "sec-websocket-accept", "x-request-id"),
    *("clear-site-data", "alt-svc", "strict-transport-security", "origin-agent-cluster"),
    *("cross-origin-resource-policy", REPLICA_HEADER, *_OF_ONE_CONNECTION),
}
# These would change what a browser keeps for the dashboard's origin, or where it goes there.
_NOT_BELOW_PREFIX = {
    *("set-cookie", "cache-control", "refresh", "nel", "report-to", "reporting-endpoints"),
    *("service-worker-allowed", "x-content-type-options"),
}
_ALWAYS = {"cross-origin-resource-policy": "same-origin", "x-accel-buffering": "no"}
_AT_OWN_ORIGIN = {"content-security-policy": "frame-ancestors 'self'", "origin-agent-cluster": "?1"}
_BELOW_PREFIX = {
    "content-security-policy": "sandbox; default-src 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}
# A client reads `%67ardu.example` or `127.1` as a host that is usually written otherwise.
_OCTET = r"(0|[1-9][0-9]{0,2})"
_PLAIN_HOST = re.compile(rf"([a-z0-9_-]+\.)*[a-z][a-z0-9_-]*|({_OCTET}\.){{3}}{_OCTET}")
_GARDU_KEY = re.compile(r"(?i:bearer)\s+(gardu|session)_")


@dataclass
class Crossing:
    request: HTTPConnection
    target: str  # The path and query that the site is asked for, as the client wrote them.
    cookies: Cookies
    is_secure: bool
    prefix: str = ""  # On the API's own origin, the path that the site is below.
    is_browser: bool = False  # It has a pass, and not a key.
    more_inward: dict[str, str] = field(default_factory=dict)  # These replace the client's.
    more_outward: dict[str, str] = field(default_factory=dict)

    def inward(self) -> HeaderList:
        host, client = self.request.headers.get("host", ""), self.request.client
        own = {
            "host": host,
            "cookie": self.cookies.for_site(needs_receipts=self.is_browser),
            "x-forwarded-host": host,
            "x-forwarded-proto": "https" if self.is_secure else "http",
            "x-forwarded-for": client.host if client else "",
            "x-forwarded-prefix": self.prefix,
        } | self.more_inward
        kept = [
            (name, value)
            for name, value in _decoded(self.request.scope["headers"])
            if name not in own and self._goes_inward(name, value)
        ]
        return _encoded([*((name, value) for name, value in own.items() if value), *kept])

    def outward(self, headers: Iterable[tuple[bytes, bytes]]) -> HeaderList:
        kept = [pair for name, value in _decoded(headers) for pair in self._outward(name, value)]
        own = _ALWAYS | (_BELOW_PREFIX if self.prefix else _AT_OWN_ORIGIN) | self.more_outward
        return _encoded([*kept, *own.items()])

    def _goes_inward(self, name: str, value: str) -> bool:
        if name == "authorization":  # A site's pages may have a sign-in of their own.
            return self.is_browser and not _GARDU_KEY.match(value)
        return name not in _NOT_INWARD and not name.replace("_", "-").startswith("x-forwarded-")

    def _outward(self, name: str, value: str) -> _Pairs:
        is_for_nginx = name.startswith("x-accel-")  # It would obey, and serve another path.
        if name in _NOT_OUTWARD or is_for_nginx or (self.prefix and name in _NOT_BELOW_PREFIX):
            return
        if name == "set-cookie":
            for cookie in self.cookies.from_site(value, needs_receipts=self.is_browser):
                yield name, cookie
        elif name == "location" and self.prefix:
            yield name, self._below_prefix(value)
        else:
            yield name, value

    def _below_prefix(self, location: str) -> str:
        """A client sends its key along a redirect on this host, which must not lead to the API."""
        here = f"http://{self.request.headers.get('host', '')}"
        try:
            there = urlsplit(urljoin(here + self.target, location.replace("\\", "/")))
            host = there.hostname or ""
            if host != urlsplit(here).hostname and _PLAIN_HOST.fullmatch(host):
                return there.geturl()
        except ValueError:
            return f"{self.prefix}/"
        path = there.path if there.path.startswith("/") else f"/{there.path}"
        if path.startswith(f"{self.prefix}/"):  # The site has heeded X-Forwarded-Prefix.
            path = path.removeprefix(self.prefix)
        if ".." in unquote(path).split("/"):
            path = "/"
        return self.prefix + quote(path, safe="/%:@!$&'()*+,;=") + f"?{there.query}".rstrip("?")


def _decoded(headers: Iterable[tuple[bytes, bytes]]) -> _Pairs:
    return ((name.decode("latin-1").lower(), value.decode("latin-1")) for name, value in headers)


def _encoded(headers: Iterable[tuple[str, str]]) -> HeaderList:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]
