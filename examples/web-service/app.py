"""A web service with a page, a stream of events and a WebSocket. Nothing in it is Gardu's own."""

import asyncio
from collections.abc import AsyncIterator

from fastapi import FastAPI, WebSocket
from fastapi.responses import HTMLResponse, StreamingResponse

app = FastAPI()

PAGE = """<!doctype html>
<title>Shout</title>
<label>Say something <input></label> <output></output>
<script>
  const socket = new WebSocket(location.origin.replace("http", "ws") + "/shout");
  const input = document.querySelector("input");
  socket.onopen = input.oninput = () => socket.readyState && socket.send(input.value);
  socket.onmessage = (event) => (document.querySelector("output").textContent = event.data);
</script>
"""


@app.get("/health")
def health() -> str:
    return "ok"


@app.get("/")
def page() -> HTMLResponse:
    return HTMLResponse(PAGE)


@app.get("/count")
def count(to: int = 3) -> StreamingResponse:
    async def events() -> AsyncIterator[str]:
        for number in range(1, to + 1):
            yield f"data: {number}\n\n"
            await asyncio.sleep(0.2)

    return StreamingResponse(events(), media_type="text/event-stream")


@app.websocket("/shout")
async def shout(socket: WebSocket) -> None:
    await socket.accept()
    async for text in socket.iter_text():
        await socket.send_text(text.upper())
