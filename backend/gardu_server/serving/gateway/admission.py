"""Which key may call which model, how often, and with what money."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from gardu.messages import Message
from gardu_server.core.errors import InsufficientFunds, NotFound, Suspended
from gardu_server.core.ids import hash_secret
from gardu_server.core.platform import Clock
from gardu_server.identity.keys import Holder
from gardu_server.identity.permissions import Permission
from gardu_server.serving.gateway.errors import OpenAiError
from gardu_server.serving.gateway.routing_table import Target
from gardu_server.serving.gateway.state import GatewayState

_BURST_SECONDS = 60
_BYTES_PER_TOKEN, _LONG_ANSWER_TOKENS = 4, 32_768
_Found = TypeVar("_Found")


class Admission:
    def __init__(self, state: GatewayState, clock: Clock) -> None:
        self._state, self._clock = state, clock

    async def holder_of(self, secret: str) -> Holder:
        return await self.holder_with(hash_secret(secret))

    async def holder_with(self, key_hash: str) -> Holder:
        state = self._state
        state.key_used_at[key_hash] = time.monotonic()
        if state.is_stale:
            await state.refresh()
        holder = await self._find_or_refresh(lambda: state.table.holders.get(key_hash))
        if holder is None:
            raise OpenAiError(401, "invalid_api_key", "This API key is wrong or revoked.")
        if not holder.caller.may(Permission.RUN_JOBS):
            message = f"The role '{holder.caller.role}' may not call models. Use a member's key."
            raise OpenAiError(403, "forbidden", message)
        return holder

    def targets_of(self, holder: Holder) -> dict[str, Target]:
        known = self._state.table
        everything = known.shared | known.own.get(holder.org_id, {})
        return {name: target for name, target in everything.items() if holder.may_call(name)}

    async def target_of(self, holder: Holder, model: str) -> Target:
        def find() -> Target | None:
            known = self._state.table
            return known.own.get(holder.org_id, {}).get(name) or known.shared.get(name)

        name = model.strip().lower()
        if not holder.may_call(name):
            message = f"This key may call only the model '{holder.endpoint}'."
            raise OpenAiError(403, "forbidden", message, param="model")
        if target := await self._find_or_refresh(find):
            return target
        message = f"There is no model {model[:100]!r}. Give an endpoint's name; /models lists them."
        raise OpenAiError(404, "model_not_found", message, param="model")

    async def own_target_of(self, holder: Holder, endpoint: str, *, is_name: bool) -> Target:
        """By its name or its id, and never a shared model."""

        def find() -> Target | None:
            own = self._state.table.own.get(holder.org_id, {})
            if is_name:
                return own.get(endpoint.lower())
            return next((one for one in own.values() if one.endpoint_id == endpoint), None)

        target = await self._find_or_refresh(find)
        if target is None:
            raise NotFound(Message("serving.noun_endpoint"))
        if not holder.may_call(target.name):
            message = f"This key may call only the endpoint '{holder.endpoint}'."
            raise OpenAiError(403, "forbidden", message)
        return target

    async def admit(self, holder: Holder, target: Target) -> None:
        """Raise, or count the request against the key's rate."""
        org_id = holder.org_id
        if target.tariff:
            await self._find_or_refresh(lambda: org_id not in self._state.table.suspensions)
            if suspension := self._state.table.suspensions.get(org_id):
                raise OpenAiError(403, Suspended.CODE, str(suspension.message))
            if not await self._find_or_refresh(lambda: self._left_micro_idr(org_id) > 0):
                raise OpenAiError(402, InsufficientFunds.CODE, "The wallet is empty. Top it up.")
            if self._left_micro_idr(org_id) <= self._state.reserved_micro_idr[org_id]:
                message = "Requests in flight may use up the wallet. Wait for them, or top it up."
                raise OpenAiError(429, "funds_in_use", message, retry_seconds=1)
        for unit, rate in holder.per_minute.items():
            wait_seconds = self._ahead_seconds(holder, unit) + 60 / rate - _BURST_SECONDS
            if wait_seconds > 1e-6:
                message = f"This key is limited to {rate} {unit} a minute."
                raise OpenAiError(429, "rate_limit_exceeded", message, retry_seconds=wait_seconds)
        self._pace(holder, "requests", 1)

    @contextmanager
    def reserving(
        self, holder: Holder, target: Target, params: dict[str, Any], size_bytes: int
    ) -> Iterator[None]:
        """About the most that it could cost, so that many at once cannot overdraw the wallet."""
        if target.tariff is None:
            yield
            return
        most = params.get("max_completion_tokens") or params.get("max_tokens")
        if type(most) is not int or most <= 0:
            most = target.spec.max_model_len or _LONG_ANSWER_TOKENS
        answers = params["n"] if type(params.get("n")) is int and params["n"] > 0 else 1
        if isinstance(prompts := params.get("prompt"), list):  # Or else it is one prompt's tokens.
            answers *= max(1, sum(not isinstance(prompt, int) for prompt in prompts))
        micro_idr = target.tariff.cost_micro_idr(size_bytes // _BYTES_PER_TOKEN, most * answers)
        reserved = self._state.reserved_micro_idr
        reserved[holder.org_id] += micro_idr
        try:
            yield
        finally:
            reserved[holder.org_id] -= micro_idr

    def count(self, holder: Holder, target: Target, counts: Counter[str]) -> None:
        batch, tokens = self._state.batch, (counts["input_tokens"], counts["output_tokens"])
        batch.by_endpoint[target.endpoint_id].update(counts)
        self._pace(holder, "tokens", sum(tokens))
        if target.tariff and any(tokens):
            batch.by_buyer[holder.org_id, target.tariff].update(counts)
            batch.spent_micro_idr[holder.org_id] += target.tariff.cost_micro_idr(*tokens)
            self._state.journal.append(batch.number, holder.org_id, target.tariff, counts)

    async def _find_or_refresh(self, find: Callable[[], _Found]) -> _Found:
        """A request is refused only on a fresh routing table."""
        if found := find():
            return found
        if not await self._state.refresh():
            message = "The database is not answering. Try again shortly."
            raise OpenAiError(503, "unavailable", message, retry_seconds=2)
        return find()

    def _left_micro_idr(self, org_id: str) -> int:
        spent = sum(batch.spent_micro_idr[org_id] for batch in self._state.unreported())
        return self._state.table.budgets_micro_idr.get(org_id, 0) - spent

    def _ahead_seconds(self, holder: Holder, unit: str) -> float:
        """How much of the future's allowance the key has used."""
        pace, state = (holder.caller.actor, unit), self._state
        counted = state.table.paces_until_s.get(pace, 0) - self._clock().timestamp()
        return max(0, counted) + sum(b.paced_seconds.get(pace, 0) for b in state.unreported())

    def _pace(self, holder: Holder, unit: str, amount: int) -> None:
        if amount and (rate := holder.per_minute.get(unit)):
            self._state.batch.paced_seconds[holder.caller.actor, unit] += amount * 60 / rate
