"""One request, from its first try on a replica to its last byte."""

import asyncio
import time
from collections import Counter
from typing import Any

from pydantic_core import to_json
from starlette.types import Receive, Send

from gardu_server.serving import metrics
from gardu_server.serving.gateway import parameters
from gardu_server.serving.gateway.errors import ClientLeft, OpenAiError, ReplicaFailed
from gardu_server.serving.gateway.pools import ModelCall, Pool, Replica
from gardu_server.serving.gateway.responses import EngineResponse, ErrorResponse, StreamResponse
from gardu_server.serving.gateway.routing_table import Target

_TRIES = 3
_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (b"x-accel-buffering", b"no"),
]


async def respond(send: Send, status: int, body: bytes, *more: tuple[bytes, bytes]) -> None:
    headers = [(b"content-type", EngineResponse.content_type), *_HEADERS, *more]
    headers.append((b"content-length", b"%d" % len(body)))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


class ProxiedRequest:
    """`counts` is what happened, for the metrics and the bill."""

    def __init__(self, route: str, params: dict[str, Any], target: Target, org_id: str) -> None:
        self.counts = Counter(requests=1)
        self._route, self._target, self._model = route, target, params["model"]
        self._is_stream = bool(params.get("stream"))
        self._wants_usage = bool((params.get("stream_options") or {}).get("include_usage"))
        self._body = to_json(_for_engine(params, target, org_id))
        self._began_at = time.monotonic()
        self._has_begun = False

    async def run(self, pool: Pool, receive: Receive, send: Send) -> None:
        """Raises an error only while it can still be the whole response."""
        tried: list[Replica] = []
        disconnect = asyncio.ensure_future(receive())  # The body has been read, so it is the end.
        try:
            while not disconnect.done():
                call = ModelCall(self._target, self._route, self._body, tried)
                try:
                    return await self._try(pool, call, disconnect, send)
                except ReplicaFailed as error:
                    tried += filter(None, [call.replica])
                    if len(tried) > 1:  # The request itself may be what breaks them.
                        error.headers.append((b"x-should-retry", b"false"))
                    # One that still takes requests has answered, and would only say the same.
                    may_wait = len(tried) == 1 and not pool.has_other_than(())
                    may_differ = may_wait or pool.has_other_than(tried)
                    if self._has_begun or len(tried) == _TRIES or not may_differ:
                        raise
        except OpenAiError as error:
            if not self._has_begun:
                raise
            self.counts["errors"] = 1
            await send({"type": "http.response.body", "body": b"data: %s\n\n" % error.body()})
        finally:
            disconnect.cancel()

    async def _try(
        self, pool: Pool, call: ModelCall, disconnect: "asyncio.Future[Any]", send: Send
    ) -> None:
        def cancel(_: object) -> None:
            pool.cancel(call, ClientLeft())

        answer = (
            StreamResponse(self._model, self._wants_usage)
            if self._is_stream
            else EngineResponse(self._model)
        )
        pool.begin(call)
        disconnect.add_done_callback(cancel)
        try:
            piece = await call.next_piece()
            if piece.status != 200:
                answer = ErrorResponse(piece.status, self._route)
            while not piece.is_last:
                if data := answer.read(piece.data, is_last=False):
                    await self._stream(send, data, has_more=True)
                piece = await call.next_piece()
            data = answer.read(piece.data, is_last=True)
            self._count_tokens(answer, call)
            await (self._stream(send, data) if self._is_stream else respond(send, 200, data))
        except ClientLeft:
            self._count_tokens(answer, call)
        finally:
            disconnect.remove_done_callback(cancel)
            pool.end(call)

    async def _stream(self, send: Send, data: bytes, *, has_more: bool = False) -> None:
        if not self._has_begun:
            self._has_begun = True
            self.counts[metrics.first_token_bucket(time.monotonic() - self._began_at)] = 1
            headers = [(b"content-type", StreamResponse.content_type), *_HEADERS]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": data, "more_body": has_more})

    def _count_tokens(self, answer: EngineResponse, call: ModelCall) -> None:
        self.counts.update(input_tokens=answer.input_tokens, output_tokens=answer.output_tokens)
        if answer.output_tokens:
            self.counts["generating_us"] = round((time.monotonic() - call.sent_at) * 1e6)


def _for_engine(params: dict[str, Any], target: Target, org_id: str) -> dict[str, Any]:
    body = params | {"model": target.name}
    if params.get("stream"):
        running = {"continuous_usage_stats": True} if target.spec.engine else {}
        body["stream_options"] = {"include_usage": True} | running
    if target.tariff and target.spec.engine == "vllm":
        # Or a quick answer would show what another customer has asked.
        body["cache_salt"] = org_id
        parameters.scope_uuids([body.get("messages"), body.get("input")], org_id)
    return body
