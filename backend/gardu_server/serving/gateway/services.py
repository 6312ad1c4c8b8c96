"""Any request or WebSocket to an endpoint that runs a command. It queues as a model's calls do."""

import asyncio
from collections import Counter
from contextlib import closing
from functools import partial

from gardu.messages import Message, sentences, verbatim
from gardu_server.access import visit
from gardu_server.access.sites import cookies
from gardu_server.access.sites.crossing import REPLICA_HEADER
from gardu_server.access.sites.proxy import Exchange
from gardu_server.core.errors import Conflict, Forbidden, Refusal, Unauthenticated
from gardu_server.core.platform import Platform
from gardu_server.identity.keys import Holder
from gardu_server.serving.gateway import errors
from gardu_server.serving.gateway.admission import Admission
from gardu_server.serving.gateway.errors import OpenAiError, ReplicaFailed
from gardu_server.serving.gateway.pools import Call, Pool, Replica
from gardu_server.serving.gateway.routing_table import Target
from gardu_server.serving.gateway.state import GatewayState

_TRIES = 3


class _GatewayRefusal(Refusal):
    """One of the gateway's errors, in the shape of the rest of the API."""

    def __init__(self, error: OpenAiError, hint: Message | None = None) -> None:
        self.STATUS, self.CODE = error.status, error.code
        self.RETRY_SECONDS = int(dict(error.headers).get(b"retry-after", 0))
        super().__init__(sentences(verbatim(error.message), hint))


class _ServiceCall(Call):
    def __init__(
        self, target: Target, tried: list[Replica], exchange: Exchange, org_id: str
    ) -> None:
        crossing = exchange.crossing
        asked = crossing.request.headers.get(REPLICA_HEADER)
        super().__init__(target, tried, asked or crossing.cookies.read(cookies.REPLICA))
        self.has_reached = False  # Until then, another replica can be given the same request.
        self.outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._exchange, self._org_id = exchange, org_id

    def fail(self, error: Exception) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(error)

    async def send_to(self, replica: Replica) -> None:
        crossing = self._exchange.crossing
        with closing(replica.engine.open()) as stream:
            await stream.accepted()
            self.has_reached = True
            crossing.more_outward[REPLICA_HEADER] = replica.attempt_id
            if crossing.is_browser and self.pinned_to != replica.attempt_id:
                pin = crossing.cookies.own(cookies.REPLICA, replica.attempt_id)
                crossing.more_outward["set-cookie"] = pin
            try:
                await self._exchange.over(stream, self._org_id)
            except ConnectionError:
                raise
            except Exception as error:  # Not the replica's fault. It is the request's to report.
                self.fail(error)
        if not self.outcome.done():
            self.outcome.set_result(None)


class Services:
    def __init__(self, platform: Platform, state: GatewayState, admission: Admission) -> None:
        self._platform, self._state, self._admission = platform, state, admission

    async def serve(self, key_hash: str, endpoint: str, exchange: Exchange) -> None:
        """`endpoint` is its name below the API's prefix, and otherwise its id."""
        try:
            if self._state.is_closing:
                raise errors.restarting()
            holder = await self._admission.holder_with(key_hash)
            target = await self._target_of(holder, endpoint, bool(exchange.crossing.prefix))
            await self._serve(key_hash, holder, target, exchange)
        except OpenAiError as error:
            if error.status == 401:
                is_browser = exchange.crossing.is_browser
                ended, wrong = Message("access.sign_in_ended"), Message("identity.key_wrong")
                raise Unauthenticated(ended if is_browser else wrong) from None
            raise _GatewayRefusal(error) from None

    async def _target_of(self, holder: Holder, endpoint: str, is_name: bool) -> Target:
        target = await self._admission.own_target_of(holder, endpoint, is_name=is_name)
        if not target.spec.command:
            raise Conflict(Message("serving.not_a_service", name=target.name), code="not_a_service")
        if "tokens" in holder.per_minute:
            raise Forbidden(Message("serving.tokens_not_counted"))
        return target

    async def _serve(
        self, key_hash: str, holder: Holder, target: Target, exchange: Exchange
    ) -> None:
        entry, counts = (holder.caller.actor, exchange), Counter(requests=1)
        self._state.open_by_key.add(entry)
        try:
            await self._admission.admit(holder, target)
            check = partial(self._admission.holder_with, key_hash)
            with visit.counted_request(holder.org_id):
                passing = self._pass_on(target, exchange, holder.org_id)
                await exchange.attend(passing, visit.keep_checking(self._platform, check))
            counts["errors"] = int((exchange.status or 0) >= 500)
        except (OpenAiError, Refusal) as error:
            counts["errors" if error.status >= 500 else "refused"] = 1
            raise
        finally:
            self._state.open_by_key.remove(entry)
            self._admission.count(holder, target, counts)

    async def _pass_on(self, target: Target, exchange: Exchange, org_id: str) -> None:
        tried: list[Replica] = []
        while True:
            pool = self._state.pools[target.endpoint_id]
            call = _ServiceCall(target, tried, exchange, org_id)
            if not pool.replicas:
                self._state.sync_soon()  # So that the cold start begins now.
            pool.begin(call)
            try:
                return await call.outcome
            except ReplicaFailed:
                tried += filter(None, [call.replica])
                if call.has_reached or len(tried) == _TRIES:
                    raise
            except OpenAiError as error:
                raise _GatewayRefusal(error, _hint(error, pool, call.target)) from None
            finally:
                pool.end(call)


def _hint(error: OpenAiError, pool: Pool, target: Target) -> Message | None:
    """A replica has been running all this while, and has not been ready."""
    if error.code == "queue_timeout" and pool.replicas and not pool.has_other_than(()):
        return Message("serving.not_listening", path=target.spec.health_path, name=target.name)
    return None
