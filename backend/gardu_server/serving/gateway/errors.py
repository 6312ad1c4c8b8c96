"""Errors in OpenAI's shape."""

import math
from contextlib import suppress

from pydantic_core import from_json, to_json

from gardu_server.core.errors import BudgetExceeded, InsufficientFunds, Suspended
from gardu_server.serving.gateway.routing_table import Target

_TYPES = {401: "authentication_error", 402: "insufficient_quota", 403: "permission_error"}
_TYPES |= {429: "rate_limit_error"}
_LONGEST_MESSAGE = 2000
_UNPAID = {kind.CODE: kind.STATUS for kind in (InsufficientFunds, BudgetExceeded, Suspended)}


class OpenAiError(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        retry_seconds: float | None = None,
    ) -> None:
        self.status, self.code, self.message, self.param = status, code, message, param
        self.headers = [(b"www-authenticate", b"Bearer")] if status == 401 else []
        if retry_seconds is not None:
            self.headers.append((b"retry-after", b"%d" % max(1, math.ceil(retry_seconds))))

    def body(self) -> bytes:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return to_json({"error": error})


class ReplicaFailed(OpenAiError):
    """The replica's fault, so another may do better."""

    def __init__(self, message: str = "The replica broke off. Try again.") -> None:
        super().__init__(502, "replica_failed", message)


class ClientLeft(Exception):
    pass


def invalid(param: str | None, problem: str) -> OpenAiError:
    subject = f"'{param}'" if param else "The body"
    return OpenAiError(400, "invalid_request", f"{subject} {problem}.", param=param)


def restarting() -> OpenAiError:
    return OpenAiError(503, "unavailable", "The gateway is restarting.", retry_seconds=1)


def no_replica_error(target: Target) -> OpenAiError | None:
    """Why no replica will come. A shared model's reason is kept from its callers."""
    reason = target.reason
    lacks_funds = reason and reason.code in _UNPAID and target.has_no_replica
    if reason is None or not (lacks_funds or target.is_stopped):
        return None
    if target.tariff:
        return OpenAiError(503, "unavailable", "The model is not available just now.")
    if lacks_funds:
        return OpenAiError(_UNPAID[reason.code], reason.code, reason.message)
    return OpenAiError(503, "endpoint_stopped", f"The endpoint has stopped. {reason.message}")


def of_engine(status: int, body: bytes, route: str) -> OpenAiError:
    """Each engine shapes its errors differently."""
    detail: object = body.decode(errors="replace")
    with suppress(ValueError):
        detail = from_json(body)
    details = detail if isinstance(detail, dict) else {}
    details = details["error"] if isinstance(details.get("error"), dict) else details
    detail = next(
        (details[key] for key in ("message", "detail", "error") if details.get(key)), detail
    )
    message = (detail if isinstance(detail, str) else to_json(detail).decode())[:_LONGEST_MESSAGE]
    if status in (404, 405, 501):
        return OpenAiError(404, "unsupported", f"The model does not serve {route}: {message}")
    if status not in (400, 413, 422, 429):
        return ReplicaFailed(f"The engine failed with {status}: {message}")
    code, param = (v if isinstance(v, str) else None for v in map(details.get, ("code", "param")))
    if status == 429:
        return OpenAiError(429, code or "overloaded", message, retry_seconds=1)
    return OpenAiError(400, code or "invalid_request", message, param=param)
