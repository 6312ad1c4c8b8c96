"""A short way for `POST /v1/jobs`: one key's submits that arrive together share a transaction.

They share most of their reading and one commit, and skip the framework, which costs as much.
It only ever answers a new success. Anything else is undone and takes the ordinary route, which so
remains the one place that words a refusal or replays an answer.
"""

import asyncio
import re
from contextvars import Context, copy_context
from typing import NamedTuple

from anyio import to_thread
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gardu.spec import JobSpec
from gardu_server.accounts import keys
from gardu_server.accounts.access import Caller
from gardu_server.api import idempotency, problems
from gardu_server.api.bodies import parse_json
from gardu_server.api.rate_limit import RateLimit
from gardu_server.core.errors import Refusal
from gardu_server.core.platform import Platform, Tx
from gardu_server.jobs import service as jobs

ROUTE = "/v1/jobs"
_PLAIN_KEY = re.compile(f"[!#-~]{{1,{idempotency.MAX_KEY_LENGTH}}}")
_MOST_TOGETHER = 32
_MOST_GATHERING_MS = 15
_MOST_BYTES = 2**14  # A larger spec is not worth checking twice.


class _Submit(NamedTuple):
    scope: Scope
    spec: JobSpec
    key: str | None
    context: Context  # For the request's id in the log.
    answer: asyncio.Future[Response | None]


class Express:
    def __init__(self, platform: Platform, rate_limit: RateLimit, ordinary: ASGIApp) -> None:
        self._platform, self._rate_limit, self._ordinary = platform, rate_limit, ordinary
        self._most_bytes = min(_MOST_BYTES, platform.settings.max_body_bytes)
        self._waiting: dict[str, list[_Submit]] = {}  # By API key.
        self._tasks: set[asyncio.Task[None]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(reversed(scope["headers"]))
        if not 0 < int(headers.get(b"content-length", 0)) <= self._most_bytes:
            return await self._ordinary(scope, receive, send)
        unread = [await receive()]
        while unread[-1].get("more_body"):
            unread.append(await receive())

        async def again() -> Message:
            return unread.pop(0) if unread else await receive()

        body = b"".join(message.get("body", b"") for message in unread)
        is_whole = unread[-1]["type"] == "http.request"
        response = await self._submit(scope, headers, body) if is_whole else None
        return await (response or self._ordinary)(scope, again, send)

    async def _submit(
        self, scope: Scope, headers: dict[bytes, bytes], body: bytes
    ) -> Response | None:
        try:
            scheme, secret = headers[b"authorization"].decode().split(" ")
            key = (
                headers[b"idempotency-key"].decode("ascii")
                if b"idempotency-key" in headers
                else None
            )
            spec = JobSpec.model_validate(parse_json(body))
        except (KeyError, ValueError, Refusal):
            return None
        if scheme != "Bearer" or spec.recipe or not (key is None or _PLAIN_KEY.fullmatch(key)):
            return None  # A recipe's check is slow, and would hold up the others.
        if secret not in self._waiting:
            self._waiting[secret] = []
            self._tasks.add(task := asyncio.create_task(self._work_off(secret)))
            task.add_done_callback(self._tasks.discard)
        answer = asyncio.Future[Response | None]()
        self._waiting[secret].append(_Submit(scope, spec, key, copy_context(), answer))
        scope["pattern"] = ROUTE
        return await asyncio.shield(answer)

    async def _work_off(self, secret: str) -> None:
        while batch := self._waiting[secret][:_MOST_TOGETHER]:
            del self._waiting[secret][:_MOST_TOGETHER]
            responses = await to_thread.run_sync(self._write, secret, batch)
            for number, submit in enumerate(batch):
                submit.answer.set_result(responses[number] if responses else None)
            await self._gather(self._waiting[secret], len(batch))
        del self._waiting[secret]

    async def _gather(self, waiting: list[_Submit], answered: int) -> None:
        """Those just answered may send again, and one transaction costs less than two."""
        senders = min(len(waiting) + answered, _MOST_TOGETHER)
        for _ in range(_MOST_GATHERING_MS if senders > 1 else 0):
            if len(waiting) < senders:
                await asyncio.sleep(0.001)

    def _write(self, secret: str, batch: list[_Submit]) -> list[Response]:
        """Return nothing if nothing has been done."""
        responses = []
        try:
            self._rate_limit.count(secret, [submit.scope for submit in batch])
            with self._platform.write() as tx:
                caller = keys.authenticate(tx, secret)
                keyed = [(submit.key, submit.spec) for submit in batch if submit.key]
                # Before any lock, as in the ordinary route.
                idempotency.claim_new(tx, str(caller.org_id), ROUTE, keyed)
                made = [submit.context.run(_one, tx, caller, submit) for submit in batch]
                pairs = zip(batch, made, strict=True)
                answers = {submit.key: bytes(answer.body) for submit, answer in pairs if submit.key}
                idempotency.keep(tx, str(caller.org_id), answers)
                tx.flush()
                responses = made
        except Exception as error:
            # A commit whose answer is lost may have happened, so it must not be done again.
            return [problems.of_lost_database(error) for _ in responses]
        return responses


def _one(tx: Tx, caller: Caller, submit: _Submit) -> Response:
    submit.scope["caller_ids"] = caller.ids
    answer = jobs.submit(tx, caller, submit.spec).model_dump_json().encode()
    return Response(answer, 201, media_type="application/json")
