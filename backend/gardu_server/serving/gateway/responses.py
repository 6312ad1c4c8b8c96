"""Reads an engine's answer as it arrives: renames its model, and notes its tokens."""

from typing import Any

from pydantic_core import from_json, to_json

from gardu_server.serving.gateway import errors, pools
from gardu_server.serving.gateway.errors import ReplicaFailed

_MOST_TOKENS = 10**8  # A larger count is no engine's.


class EngineResponse:
    """What `read` returns is for the client. Until it returns any, the request can be retried."""

    content_type = b"application/json"

    def __init__(self, model: str) -> None:
        self.input_tokens = self.output_tokens = 0
        self._model, self._unread = model, bytearray()

    def read(self, data: bytes, *, is_last: bool) -> bytes:
        self._keep(data)
        return to_json(self._parse(self._unread)) if is_last else b""

    def _keep(self, data: bytes) -> None:
        self._unread += data
        if len(self._unread) > pools.MAX_ANSWER_BYTES:
            raise pools.too_large()

    def _parse(self, data: bytes | bytearray) -> dict[str, Any]:
        try:
            found = from_json(data)
        except ValueError:
            found = None
        if not isinstance(found, dict):
            raise ReplicaFailed("The engine's answer is not a JSON object.")
        if error := found.get("error"):
            # vLLM may refuse a request after it has sent a stream's 200.
            is_refusal = isinstance(error, dict) and error.get("code") in (400, 422)
            raise errors.of_engine(400 if is_refusal else 500, bytes(data), "")
        found["model"] = self._model
        if isinstance(usage := found.get("usage"), dict):
            self.input_tokens = _count(usage.get("prompt_tokens"))
            self.output_tokens = _count(usage.get("completion_tokens"))
        return found


class ErrorResponse(EngineResponse):
    def __init__(self, status: int, route: str) -> None:
        super().__init__("")
        self._status, self._route = status, route

    def read(self, data: bytes, *, is_last: bool) -> bytes:
        self._keep(data)
        if is_last:
            raise errors.of_engine(self._status, bytes(self._unread), self._route)
        return b""


class StreamResponse(EngineResponse):
    """Server-sent events. Those before the first token are held back with it."""

    content_type = b"text/event-stream; charset=utf-8"

    def __init__(self, model: str, wants_usage: bool) -> None:
        super().__init__(model)
        self._wants_usage = wants_usage
        self._lines: list[bytes] = []
        self._held: list[bytes] = []
        self._usage: object = None
        self._tokens_by_choice: dict[int, int] = {}
        self._last: dict[str, Any] = {}
        self._has_begun = self._has_finished = False

    def read(self, data: bytes, *, is_last: bool) -> bytes:
        self._keep(data + b"\n\n" * is_last)
        *lines, self._unread = self._unread.split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._lines.append(bytes(line[5:].strip()))
            elif self._lines and not line.strip():
                self._take(b"\n".join(self._lines))
                self._lines = []
        if is_last:
            self._end()
        if not (self._has_begun or is_last):
            return b""
        ready, self._held = self._held, []
        return b"".join([b"data: %s\n\n" % event for event in ready])

    def _take(self, data: bytes) -> None:
        if data == b"[DONE]":
            self._has_finished = True
            return
        event = self._parse(data)
        usage = event.pop("usage", None)
        self._usage = usage or self._usage
        if not isinstance(choices := event.get("choices"), list) or not choices:
            return
        if isinstance(usage, dict) and isinstance(choices[0], dict):
            # A running count is for its own choice. One with no choices is for them all.
            self._tokens_by_choice[_count(choices[0].get("index"))] = self.output_tokens
            self.output_tokens = sum(self._tokens_by_choice.values())
        for choice in choices:
            if isinstance(choice, dict):
                has_text, is_end = _has_text(choice), bool(choice.get("finish_reason"))
                self._has_begun |= has_text or is_end
                self._has_finished |= is_end
                if self._usage is None:  # Each piece is at least one token.
                    self.output_tokens += has_text
        self._last = event
        self._held.append(to_json(event))

    def _end(self) -> None:
        if not self._has_finished:
            raise ReplicaFailed("The engine's stream ended before its answer did.")
        if self._wants_usage and self._usage:
            self._held.append(to_json(self._last | {"choices": [], "usage": self._usage}))
        self._held.append(b"[DONE]")


def _has_text(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta")
    parts = (v for name, v in delta.items() if name != "role") if isinstance(delta, dict) else ()
    return bool(choice.get("text")) or any(parts)


def _count(value: object) -> int:
    return value if type(value) is int and 0 <= value <= _MOST_TOKENS else 0
