"""A real FastAPI app behind a scripted agent, and a browser's way to its origin."""

import asyncio
import socket
import threading
from contextlib import contextmanager

import httpx
import uvicorn
from fastapi import FastAPI, Request, Response, WebSocket, WebSocketDisconnect
from fastapi.responses import StreamingResponse
from websockets.sync.client import connect

from gardu.protocol.access import REPLICA, SERVICE, ReplicaState
from gardu.protocol.splicing import SocketChannel, carry
from gardu.protocol.streams import Refused
from tests.support.links import ScriptedLink
from tests.support.processes import eventually

PIECE = bytes(range(256)) * 1024
PATIENT = {"open_timeout": 180, "ping_timeout": None}
PAGE = {"Accept": "text/html", "Sec-Fetch-Dest": "document"}


def new_app():
    app = FastAPI()
    app.state.gate, app.state.facts = threading.Event(), {}
    gate, facts = app.state.gate, app.state.facts

    async def until_opened():
        while not gate.is_set():
            await asyncio.sleep(0.01)

    @app.get("/events")
    def events():
        async def pieces():
            try:
                yield "data: first\n\n"
                await until_opened()
                yield "data: last\n\n"
            finally:
                facts["events ended"] = True

        return StreamingResponse(pieces(), media_type="text/event-stream")

    @app.get("/broken")
    def broken():
        async def pieces():
            yield "half"
            raise OSError("the app fails on purpose")

        return StreamingResponse(pieces())

    @app.get("/download")
    def download(pieces: int):
        async def counted():
            for facts["written"] in range(1, pieces + 1):
                yield PIECE

        return StreamingResponse(counted())

    @app.post("/upload")
    async def upload(request: Request):
        await until_opened()
        return sum([len(piece) async for piece in request.stream()])

    @app.post("/headers")
    def with_headers(headers: list[tuple[str, str]], status: int = 200):
        response = Response("<script>1</script>", status, media_type="text/html")
        response.raw_headers += [(name.encode(), value.encode()) for name, value in headers]
        return response

    @app.websocket("/ws")
    async def echo(socket: WebSocket):
        await socket.accept(next(iter(socket.scope["subprotocols"]), None))
        try:
            while True:
                message = await socket.receive()
                if message["type"] == "websocket.disconnect":
                    facts["closed with"] = message["code"]
                    return
                if message.get("text") == "bye":
                    await socket.close(4001, "as asked")
                    return
                await socket.send(message | {"type": "websocket.send"})
        except WebSocketDisconnect:
            return

    @app.api_route("/{path:path}", methods=["GET", "POST", "PATCH", "HEAD"])
    async def describe(request: Request):
        target = request.scope["raw_path"] + b"?" + request.scope["query_string"]
        seen = {"method": request.method, "target": target, "body": await request.body()}
        return seen | {"headers": dict(request.headers)}

    return app


@contextmanager
def running_app():
    """Yields its state, which has its `port`."""
    app = new_app()
    server = uvicorn.Server(
        uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1, ws_ping_timeout=None)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        app.state.port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        eventually(lambda: server.started)
        try:
            yield app.state
        finally:
            server.should_exit = True
            thread.join()


class SiteAgent(ScriptedLink):
    """Leads a replica's or a notebook's requests to the app."""

    def __init__(self, world, job_id, app, state=ReplicaState.READY):
        node = next(node for node in world.nodes if node.process_of(job_id))
        self.attempt_id = node.process_of(job_id).assignment.attempt_id
        self.is_listening, self.states = True, None
        self._port, self._state = app.port, state
        super().__init__(world, f"agent/attempts/{self.attempt_id}", node.credential, self._handle)

    def become(self, state):
        self._state = state
        self.call(eventually(lambda: self.states).write(state.value))

    async def _handle(self, stream):
        if stream.target == SERVICE:
            if not self.is_listening:
                raise Refused("nothing listens")
            connected = SocketChannel(socket.create_connection(("127.0.0.1", self._port)))
            await carry(stream, connected, "jupyters-token")
            return
        stream.accept()
        if stream.target == REPLICA:
            self.states = stream
            await stream.write(self._state.value)
        while await stream.read():
            if stream.target == REPLICA:
                await stream.write(self._state.value)


class Tab:
    """At one site's origin. It sends the cookies that it has been given, whatever their flags."""

    def __init__(self, world, origin):
        self.origin, self.cookies = origin, {}
        self._world, self._http = world, world.http(None)

    @property
    def headers(self):
        cookie = "; ".join(f"{name}={value}" for name, value in self.cookies.items())
        return {"Host": httpx.URL(self.origin).netloc.decode(), "Cookie": cookie}

    def ask(self, path, headers=(), method="GET", **more):
        """A header that is given as None is left out."""
        given = self.headers | {"Sec-Fetch-Site": "same-origin"} | dict(headers)
        sent = {name: value for name, value in given.items() if value is not None}
        answer = self._http.request(method, path, headers=sent, **more)
        for cookie in answer.headers.get_list("Set-Cookie"):
            name, _, value = cookie.partition(";")[0].partition("=")
            self.cookies[name] = value
        return answer

    def connect(self, path="/ws", origin=None, **more):
        connected = socket.create_connection(("127.0.0.1", httpx.URL(self._world.url).port))
        return connect(
            f"ws://{self.headers['Host']}{path}",
            sock=connected,
            origin=origin or self.origin,
            additional_headers={"Cookie": self.headers["Cookie"]},
            **PATIENT,
            **more,
        )


def ticket_in(page):
    refreshes = [found for _, found in page.tags if found.get("http-equiv") == "refresh"]
    return refreshes[0]["content"].partition("url=")[2] if refreshes else None


def enter(browser, site_id):
    """As the dashboard's button does."""
    origin, path = ticket_in(browser.get(f"/open/{site_id}")).split("/.gardu")
    tab = Tab(browser.world, origin)
    assert tab.ask(f"/.gardu{path}", PAGE).status_code == 200
    return tab
