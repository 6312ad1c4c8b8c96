"""Stands before `transformers serve`, so that each parameter is honoured or refused."""

import asyncio
import json

from fastapi.responses import JSONResponse
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gardu.train._recipes.serve.filters import CallFilter, Event, StopFilter, joined
from gardu.train._recipes.serve.parameters import Chat, Completion, Refused
from gardu.train._recipes.serve.translation import Translator

_KINDS: dict[str, type[Chat | Completion]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completion,
}


class Front:
    def __init__(self, engine: ASGIApp, translator: Translator) -> None:
        self._engine, self._translator = engine, translator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or scope["path"] not in _KINDS:
            return await self._engine(scope, receive, send)
        try:
            asked = _KINDS[scope["path"]].read(await Request(scope, receive).json())
            body = await asyncio.to_thread(self._translator.body_for_engine, asked)
            calls = CallFilter(asked)
        except Refused as refused:
            return await refused.response()(scope, receive, send)
        # The engine's own `stop` stays in the answer, and also matches the prompt's end.
        is_filtered = bool(asked.stop) or calls.is_needed
        if is_filtered:
            body["stream"] = True
        call = _Call(json.dumps(body).encode(), receive, send, asked, calls)
        try:
            await self._engine(scope, call.receive, call.send if is_filtered else send)
        finally:
            call.close()
        return await call.finish(scope)


class _Call:
    """The engine's client. When a filter stops, it hangs up, which ends the generation."""

    def __init__(
        self, body: bytes, receive: Receive, send: Send, asked: Chat | Completion, calls: CallFilter
    ) -> None:
        self._unsent = [{"type": "http.request", "body": body}]
        self._receive, self._send, self._is_stream = receive, send, asked.stream
        self._leaving = asyncio.ensure_future(receive())
        self._stopped: asyncio.Future[Message] = asyncio.Future()
        self._stops, self._calls = StopFilter(asked.stop), calls
        self._is_filtering = False
        self._events: list[Event] = []
        self._usage: Event = {}

    async def receive(self) -> Message:
        if self._unsent:
            return self._unsent.pop()
        ends = [self._leaving, self._stopped]
        done, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._is_filtering = message["status"] == 200
            if self._is_stream or not self._is_filtering:
                await self._send(message)
        elif not self._is_filtering:
            await self._send(message)
        else:
            events = self._take(message.get("body", b""))
            if self._is_stream:
                await self._send_events(events, more_body=True)
            else:
                self._events += [event for event in events if event.get("choices") != []]

    def close(self) -> None:
        self._leaving.cancel()

    async def finish(self, scope: Scope) -> None:
        if not self._is_filtering:
            return
        if self._is_stream:
            await self._send_events([], more_body=False)
            return
        last = self._events[-1] if self._events else {}
        if last.get("choices") and last["choices"][0].get("finish_reason"):
            response = JSONResponse(joined(self._events, self._usage))
        else:
            error = last.get("error", "The answer broke off.")  # The engine's own is only text.
            response = JSONResponse({"error": error}, 400 if isinstance(error, dict) else 500)
        await response(scope, self._receive, self._send)

    def _take(self, data: bytes) -> list[Event]:
        """The engine sends whole events."""
        events = []
        for line in data.splitlines():
            if line.startswith(b"data: {") and not self._stopped.done():
                event = json.loads(line.removeprefix(b"data: "))
                self._usage = event.get("usage") or self._usage
                events.append(self._filtered(event) if event.get("choices") else event)
                if self._stops.has_stopped or self._calls.has_stopped or "error" in events[-1]:
                    self._stopped.set_result({"type": "http.disconnect"})
        return events

    def _filtered(self, event: Event) -> Event:
        try:
            return self._stops.filtered(self._calls.filtered(event))
        except Refused as refused:
            return refused.body()

    async def _send_events(self, events: list[Event], *, more_body: bool) -> None:
        body = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": more_body})
