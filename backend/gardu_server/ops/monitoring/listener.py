"""`/metrics` and `/healthz` on an address of their own, so that the public never reaches them."""

import socket
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import REGISTRY, make_wsgi_app
from prometheus_client.registry import Collector

from gardu.errors import GarduError
from gardu_server.core import loop
from gardu_server.core.settings import Settings


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def listening(settings: Settings, *collectors: Collector) -> Iterator[None]:
    if settings.metrics_address is None:
        yield
        return
    host, _, port = settings.metrics_address.rpartition(":")

    class Server(ThreadingMixIn, WSGIServer):
        daemon_threads = True
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host.strip("[]"), int(port)), _Handler)
    except OSError as error:
        address = settings.metrics_address
        raise GarduError(f"cannot serve metrics on {address}: {error.strerror}") from None
    server.set_app(_answer)
    for collector in collectors:
        REGISTRY.register(collector)
    threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
        for collector in collectors:
            REGISTRY.unregister(collector)


def _answer(environ: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
    status, text = "404 Not Found", "There are only /metrics and /healthz."
    if environ["PATH_INFO"] == "/metrics":
        return list(make_wsgi_app()(environ, respond))
    if environ["PATH_INFO"] == "/healthz":
        # A database that is away does not count, since a restart would not bring it back.
        status, text = "200 OK", "ok"
        if stuck := loop.stuck():
            status, text = "503 Service Unavailable", f"stuck: {', '.join(stuck)}"
    respond(status, [("Content-Type", "text/plain")])
    return [f"{text}\n".encode()]
