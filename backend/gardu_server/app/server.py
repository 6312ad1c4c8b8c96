"""Serves the API on a socket, in a thread beside the process's other services."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import uvicorn
from fastapi import FastAPI

from gardu.errors import GarduError
from gardu.protocol.streams import PING_TIMEOUT_SECONDS
from gardu_server.app.api import create_app
from gardu_server.core.loop import running_loop
from gardu_server.core.platform import Platform
from gardu_server.identity.login import links


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise GarduError(f"cannot listen on {host}:{port}: {error.strerror}") from None


@contextmanager
def running_api(
    platform: Platform, listener: socket.socket, has_started: Callable[[], bool] = lambda: True
) -> Iterator[None]:
    """The API, with the background loops that belong in its process."""
    app = create_app(platform, has_started)
    with (
        app.state.watchdog.running(),
        # Here and not in the worker, which need not know the address that links have.
        running_loop(platform, links.LOOP, partial(links.send_due, platform), period_seconds=5),
        http_server(app, listener),
    ):
        yield


@contextmanager
def http_server(app: FastAPI, listener: socket.socket) -> Iterator[None]:
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=2,  # A followed log would otherwise hold the server up.
        timeout_keep_alive=75,
        ws_max_size=4 * 2**20,
        ws_ping_timeout=PING_TIMEOUT_SECONDS,
        ws_per_message_deflate=False,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="api", daemon=True)
    thread.start()
    try:
        while not server.started:
            if not thread.is_alive():
                raise GarduError("the API did not start")
            time.sleep(0.01)
        yield
    finally:
        app.state.gateway.drain()  # First, since uvicorn closes the agents' links at once.
        server.should_exit = True
        thread.join(15)
