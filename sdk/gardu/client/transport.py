"""HTTP for the client: errors in Gardu's terms, paging, and retries that are safe."""

import json
import math
import os
import random
import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx2
from pydantic import BaseModel

from gardu.client import saved_login
from gardu.errors import ApiError, InputError, ServerUnreachable
from gardu.urls import checked_url, tls_context

_RETRY_PAUSES_SECONDS = (0.2, 0.6, 2.0)
_PATIENCE_SECONDS = 60
_Result = TypeVar("_Result")
_Model = TypeVar("_Model", bound=BaseModel)
# Called with the stage, such as "uploading", the bytes done and the total.
OnProgress = Callable[[str, int, int], None]


def path(template: str, *ids: str) -> str:
    """Fill in a route, keeping each id inside its own segment."""
    if not all(id_.strip() for id_ in ids):
        raise InputError("an id is empty")
    return template.format(*(quote(id_.strip(), safe="").replace(".", "%2E") for id_ in ids))


class Transport:
    def __init__(self, url: str | None, api_key: str | None, timeout_seconds: float) -> None:
        url, api_key = saved_login.choose(url, api_key)
        api_key = api_key.strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise InputError("the API key holds characters that no key has; copy it again")
        self.url, self.api_key = checked_url(url), api_key
        self.websocket_url = f"ws{self.url[len('http') :]}"
        self._http = httpx2.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {api_key}"},
            timeout=timeout_seconds,
            verify=tls_context(self.url),
        )

    def close(self) -> None:
        self._http.close()

    def call(
        self, answer: type[_Model], method: str, route: str, key: str | None = None, **options: Any
    ) -> _Model:
        return answer.model_validate(self._json(method, route, key, **options))

    def get(self, answer: type[_Model], route: str) -> _Model:
        return self.call(answer, "GET", route)

    def post(
        self, answer: type[_Model], route: str, key: str | None = None, /, **body: object
    ) -> _Model:
        return self.call(answer, "POST", route, key, json=body or None)

    def put(self, answer: type[_Model], route: str, /, **body: object) -> _Model:
        return self.call(answer, "PUT", route, json=body)

    def delete(self, answer: type[_Model], route: str) -> _Model:
        return self.call(answer, "DELETE", route)

    def items(
        self, item: type[_Model], route: str, limit: int | None = None, **params: object
    ) -> Iterator[_Model]:
        """Go through a list page by page, up to `limit` items."""
        while limit is None or limit > 0:
            page = self._json("GET", route, None, params=params | {"limit": min(limit or 200, 200)})
            yield from map(item.model_validate, page["items"])
            if not page["next_cursor"]:
                return
            params["cursor"] = page["next_cursor"]
            limit = None if limit is None else limit - len(page["items"])

    @contextmanager
    def stream(self, method: str, route: str, **options: Any) -> Iterator[httpx2.Response]:
        """A streamed `content` is best a function that gives it anew for each try."""
        if params := options.get("params"):
            options["params"] = {name: value for name, value in params.items() if value is not None}
        content = options.pop("content", None)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        try:
            while True:
                body = content() if callable(content) else content
                with self._http.stream(method, route, content=body, **options) as response:
                    if response.is_success:
                        yield response
                        return
                    refusal, wait_seconds = _refusal(response), _retry_after_seconds(response)
                # A request that is over the rate has done nothing, so any may be sent again.
                may_wait = response.status_code == 429 and (content is None or callable(content))
                if not may_wait or time.monotonic() + wait_seconds > deadline:
                    raise refusal
                _pause(wait_seconds)
        except httpx2.TransportError as error:
            cause = str(error) or type(error).__name__
            raise ServerUnreachable(f"cannot reach {self.url}: {cause}") from error

    def read(self, method: str, route: str, **options: Any) -> bytes:
        with self.stream(method, route, **options) as response:
            return response.read()

    def save(self, route: str, file: str | os.PathLike[str], **params: object) -> Path:
        """Download to a file, or into a folder. The file appears only once it is whole."""
        return persistently(lambda: self._save(route, file, params))

    def _save(self, route: str, file: str | os.PathLike[str], params: dict[str, object]) -> Path:
        with self.stream("GET", route, params=params) as response:
            target = Path(file)
            folder = target if os.fspath(file).endswith(("/", os.sep)) else target.parent
            folder.mkdir(parents=True, exist_ok=True)
            if target.is_dir():
                name = response.headers.get("Content-Disposition", "").rpartition("'")[2]
                target /= re.sub(r"[^\w.-]|^\.|^$", "_", name)
            draft = target.with_name(f".{target.name}.part")
            try:
                with draft.open("wb") as written:
                    written.writelines(response.iter_bytes())
                return draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)

    def _json(self, method: str, route: str, key: str | None, **options: Any) -> Any:
        if method == "POST":
            # One key for all tries: a request whose answer was lost is not carried out twice.
            key = key or uuid.uuid4().hex
            if not (key.isascii() and key.isprintable()):
                raise InputError("an idempotency key may hold only printable ASCII characters")
            options["headers"] = {"Idempotency-Key": key.strip()}
        answer = persistently(lambda: self.read(method, route, **options))
        try:
            return json.loads(answer)
        except ValueError:
            raise ServerUnreachable(f"{self.url} does not answer like a Gardu server") from None


def persistently(request: Callable[[], _Result]) -> _Result:
    """Try again if the server is away. Only for a request that may be carried out twice."""
    for pause_seconds in _RETRY_PAUSES_SECONDS:
        try:
            return request()
        except ServerUnreachable:
            _pause(pause_seconds)
    return request()


def patiently(request: Callable[[], _Result], seconds: float = _PATIENCE_SECONDS) -> _Result:
    """Like `persistently`, for long work that should outlast a restart of the server."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return request()
        except ServerUnreachable:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def _pause(seconds: float) -> None:
    time.sleep(seconds * random.uniform(1, 1.25))  # Or all clients would come back at once.


def _retry_after_seconds(response: httpx2.Response) -> float:
    header = response.headers.get("Retry-After", "")
    return max(int(header), 0.1) if re.fullmatch("[0-9]{1,6}", header) else math.inf


def _refusal(response: httpx2.Response) -> Exception:
    response.read()
    try:
        code, detail = response.json()["code"], response.json()["detail"]
    except (ValueError, KeyError, TypeError):
        code, detail = "http_error", f"{response.url} answered HTTP {response.status_code}"
    if response.status_code in (502, 503, 504):
        return ServerUnreachable(detail)
    return ApiError(response.status_code, code, detail)


def body_of(spec: BaseModel | Mapping[str, Any]) -> dict[str, Any]:
    return dict(spec) if isinstance(spec, Mapping) else spec.model_dump(exclude_unset=True)
