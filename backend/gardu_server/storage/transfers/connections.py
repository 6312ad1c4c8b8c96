"""A transfer's only way out. Each request, and so each redirect, is checked against the rules."""

import base64
import os
import socket
import threading
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import httpx

from gardu.errors import InputError
from gardu.messages import Message
from gardu.models import NetworkSettings
from gardu.spec.destination import Destination
from gardu_server.core.settings import Settings
from gardu_server.notifications import address_guard
from gardu_server.storage.transfers import addresses, errors
from gardu_server.storage.transfers.errors import Failed, Interrupted, shown
from gardu_server.storage.transfers.outbound_rules import Rules

MAX_DOCUMENT_BYTES = 32 * 2**20  # A page of a listing, which is held in memory.
_TIMEOUT = httpx.Timeout(60, connect=10).as_dict()
_MAX_ADDRESSES = 3
_MAX_REDIRECTS = 10
_PUBLIC_HUB = "https://huggingface.co"
# Uncompressed, so that sizes, ranges and checksums are those of the file.
_HEADERS = {"user-agent": "Gardu-Transfers", "accept-encoding": "identity"}


def hub_url() -> str:
    return (os.environ.get("HF_ENDPOINT") or _PUBLIC_HUB).rstrip("/")


def allowed_destinations(settings: Settings) -> list[Destination]:
    """The operator's list, and the hub that this process's environment names."""
    allowed = list(settings.allowed_destinations)
    if os.environ.get("HF_ENDPOINT"):
        _, host, port = _origin(httpx.URL(hub_url()))
        allowed.append(f"[{host}]:{port}")
    return [Destination.parse(text) for text in allowed]


class Connections:
    """Threads may share it. It uses httpx's transports alone, since its client would read a
    redirect's body, however long, into memory."""

    def __init__(
        self,
        rules: Rules,
        network: Callable[[], NetworkSettings],
        resolver: address_guard.Resolver = address_guard.resolve,
    ) -> None:
        self._rules, self._network, self._resolver = rules, network, resolver
        self._certificates = httpx.create_ssl_context()
        self._resolved: dict[str, list[str]] = {}
        # One for each name: a connection that was verified for one must not serve another.
        self._transports: dict[tuple[str, str | None], httpx.HTTPTransport] = {}
        self._lock = threading.Lock()

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()

    def get(
        self, url: httpx.URL, token: str | None, headers: Mapping[str, str] | None = None
    ) -> httpx.Response:
        """Follow redirects. The token, or the URL's password, goes only to the first origin."""
        login = {"authorization": f"Bearer {token}"} if token else {}
        if url.userinfo and not token:
            pair = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
            login = {"authorization": f"Basic {pair}"}
        first = url
        for _ in range(_MAX_REDIRECTS + 1):
            own = login if is_same_origin(url, first) else {}
            response = self.send("GET", url, {**_HEADERS, **(headers or {}), **own})
            if not response.has_redirect_location:
                return response
            response.close()
            url = linked(url, response.headers["location"])
        raise Failed("bad_answer", Message("transfers.too_many_redirects", host=shown(url.host)))

    def send(
        self,
        method: str,
        url: httpx.URL,
        headers: Mapping[str, str],
        content: Iterable[bytes] | None = None,
    ) -> httpx.Response:
        """One request. The caller closes the answer, of which only the headers have been read."""
        scheme, host, port = _origin(url)
        proxy = _proxy_for(url)
        resolver = self._resolve_if_known if proxy else self._resolve
        found = self._rules.addresses_of(scheme, host, port, self._network(), resolver)
        # Without a proxy, to the addresses that were checked. The name's next answer might differ.
        pinned = [url.copy_with(host=str(address)) for address in found[:_MAX_ADDRESSES]]
        *others, last = [url] if proxy else pinned
        headers = {**headers, "host": url.netloc.decode()}
        extensions = {"timeout": _TIMEOUT} | ({} if proxy else {"sni_hostname": host})

        def ask(target: httpx.URL) -> httpx.Response:
            request = httpx.Request(
                method, target, headers=headers, content=content, extensions=extensions
            )
            response = self._transport(host, proxy).handle_request(request)
            response.request = httpx.Request(method, url)
            return response

        try:
            with _as_interrupted(host):
                for target in others:
                    try:
                        return ask(target)
                    except (httpx.ConnectError, httpx.ConnectTimeout):
                        continue
                return ask(last)
        except Interrupted:
            self._resolved.pop(host, None)  # It may have moved.
            raise

    def _transport(self, host: str, proxy: str | None) -> httpx.HTTPTransport:
        with self._lock:
            if (host, proxy) not in self._transports:
                made = httpx.HTTPTransport(verify=self._certificates, proxy=proxy)
                self._transports[host, proxy] = made
            return self._transports[host, proxy]

    def _resolve(self, host: str) -> list[str]:
        try:
            return self._look_up(host)
        except (OSError, UnicodeError) as error:
            message = Message("transfers.unknown_host", host=shown(host))
            if getattr(error, "errno", None) == socket.EAI_AGAIN:
                raise Interrupted(message) from None
            raise Failed("unreachable", message) from None

    def _resolve_if_known(self, host: str) -> list[str]:
        """Behind a proxy, this machine may know no outside name."""
        try:
            return self._look_up(host)
        except (OSError, UnicodeError):
            is_local = f".{host.rstrip('.')}".endswith(".localhost")
            return self._resolved.setdefault(host, ["127.0.0.1"] if is_local else [])

    def _look_up(self, host: str) -> list[str]:
        found = self._resolved.get(host)
        if found is None:
            found = self._resolved[host] = list(self._resolver(host))
        return found


def pieces_of(response: httpx.Response) -> Iterator[bytes]:
    with _as_interrupted(response.url.host):
        yield from response.iter_raw()


def document_of(response: httpx.Response) -> bytes:
    """The whole body, of an answer that is not a file."""
    body = bytearray()
    try:
        for piece in pieces_of(response):
            body += piece
            if len(body) > MAX_DOCUMENT_BYTES:
                raise errors.not_understood(response.url.host)
    finally:
        response.close()
    return bytes(body)


def linked(url: httpx.URL, link: str) -> httpx.URL:
    """Where a link in the answer from `url` leads."""
    try:
        return addresses.web_url(str(url.join(link)))
    except (InputError, httpx.InvalidURL, ValueError):
        raise errors.not_understood(url.host) from None


def is_same_origin(url: httpx.URL, other: httpx.URL) -> bool:
    return _origin(url) == _origin(other)


def _origin(url: httpx.URL) -> tuple[str, str, int]:
    return url.scheme, url.raw_host.decode(), url.port or (443 if url.scheme == "https" else 80)


def _proxy_for(url: httpx.URL) -> str | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


@contextmanager
def _as_interrupted(host: str) -> Iterator[None]:
    try:
        yield
    except (httpx.TransportError, OSError) as error:  # httpx lets a late TLS alert through.
        # The text of other errors may quote what was sent or received.
        why = str(error)[:200] if isinstance(error, httpx.ConnectError) else type(error).__name__
        message = Message("transfers.connection_failed", host=shown(host), why=why)
        if "CERTIFICATE_VERIFY_FAILED" in why:
            raise Failed("unreachable", message) from None
        raise Interrupted(message) from None
