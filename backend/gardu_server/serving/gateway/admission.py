"""Who may ask which model, how often, and with what money."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from gardu_server.core.errors import InsufficientFunds, Suspended
from gardu_server.core.ids import hash_secret
from gardu_server.core.platform import Clock
from gardu_server.identity.keys import Holder
from gardu_server.identity.permissions import Permission
from gardu_server.serving.gateway.errors import OpenAiError
from gardu_server.serving.gateway.routing_table import Target
from gardu_server.serving.gateway.state import Memory

_BURST_SECONDS = 60
_BYTES_PER_TOKEN, _LONG_ANSWER_TOKENS = 4, 32_768
_Found = TypeVar("_Found")


class Gate:
    def __init__(self, memory: Memory, clock: Clock) -> None:
        self._memory, self._clock = memory, clock

    async def holder_of(self, secret: str) -> Holder:
        memory, key_hash = self._memory, hash_secret(secret)
        memory.key_used_at[key_hash] = time.monotonic()
        if memory.is_stale:
            await memory.refresh()
        holder = await self._look_twice(lambda: memory.directory.holders.get(key_hash))
        if holder is None:
            raise OpenAiError(401, "invalid_api_key", "This API key is wrong or revoked.")
        if not holder.caller.may(Permission.RUN_JOBS):
            message = f"The role '{holder.caller.role}' may not call models. Use a member's key."
            raise OpenAiError(403, "forbidden", message)
        return holder

    def targets_of(self, holder: Holder) -> dict[str, Target]:
        known = self._memory.directory
        everything = known.shared | known.own.get(holder.org_id, {})
        return {name: target for name, target in everything.items() if holder.may_call(name)}

    async def target_of(self, holder: Holder, model: str) -> Target:
        def find() -> Target | None:
            known = self._memory.directory
            return known.own.get(holder.org_id, {}).get(name) or known.shared.get(name)

        if not holder.may_call(name := model.strip().lower()):
            message = f"This key may call only the model '{holder.endpoint}'."
            raise OpenAiError(403, "forbidden", message, param="model")
        if target := await self._look_twice(find):
            return target
        message = f"There is no model {model[:100]!r}. Give an endpoint's name; /models lists them."
        raise OpenAiError(404, "model_not_found", message, param="model")

    async def admit(self, holder: Holder, target: Target) -> None:
        """Raise, or count the request against the key's rate."""
        org_id = holder.org_id
        if target.tariff:
            await self._look_twice(lambda: org_id not in self._memory.directory.suspensions)
            if suspension := self._memory.directory.suspensions.get(org_id):
                raise OpenAiError(403, Suspended.CODE, suspension.message)
            if not await self._look_twice(lambda: self._left_micro_idr(org_id) > 0):
                raise OpenAiError(402, InsufficientFunds.CODE, "The wallet is empty. Top it up.")
            if self._left_micro_idr(org_id) <= self._memory.reserved_micro_idr[org_id]:
                message = "Requests in flight may use up the wallet. Wait for them, or top it up."
                raise OpenAiError(429, "funds_in_use", message, retry_seconds=1)
        for unit, rate in holder.per_minute.items():
            if (
                wait_seconds := self._ahead_seconds(holder, unit) + 60 / rate - _BURST_SECONDS
            ) > 1e-6:
                message = f"This key is limited to {rate} {unit} a minute."
                raise OpenAiError(429, "rate_limit_exceeded", message, retry_seconds=wait_seconds)
        self._pace(holder, "requests", 1)

    @contextmanager
    def reserving(
        self, holder: Holder, target: Target, asked: dict[str, Any], size_bytes: int
    ) -> Iterator[None]:
        """About the most that it could cost, so that many at once cannot overdraw the wallet."""
        if target.tariff is None:
            yield
            return
        most = asked.get("max_completion_tokens") or asked.get("max_tokens")
        most = most if type(most) is int and most > 0 else target.max_tokens or _LONG_ANSWER_TOKENS
        answers = asked["n"] if type(asked.get("n")) is int and asked["n"] > 0 else 1
        if isinstance(prompts := asked.get("prompt"), list):  # Or else it is one prompt's tokens.
            answers *= max(1, sum(not isinstance(prompt, int) for prompt in prompts))
        micro_idr = target.tariff.cost_micro_idr(size_bytes // _BYTES_PER_TOKEN, most * answers)
        reserved = self._memory.reserved_micro_idr
        reserved[holder.org_id] += micro_idr
        try:
            yield
        finally:
            reserved[holder.org_id] -= micro_idr

    def count(self, holder: Holder, target: Target, counts: Counter[str]) -> None:
        batch, tokens = self._memory.batch, (counts["input_tokens"], counts["output_tokens"])
        batch.by_endpoint[target.endpoint_id].update(counts)
        self._pace(holder, "tokens", sum(tokens))
        if target.tariff and any(tokens):
            batch.by_buyer[holder.org_id, target.tariff].update(counts)
            batch.spent_micro_idr[holder.org_id] += target.tariff.cost_micro_idr(*tokens)
            self._memory.journal.append(batch.number, holder.org_id, target.tariff, counts)

    async def _look_twice(self, find: Callable[[], _Found]) -> _Found:
        """Nothing is refused on old knowledge."""
        if not (found := find()) and not await self._memory.refresh():
            message = "The database is not answering. Try again shortly."
            raise OpenAiError(503, "unavailable", message, retry_seconds=2)
        return found or find()

    def _left_micro_idr(self, org_id: str) -> int:
        spent = sum(batch.spent_micro_idr[org_id] for batch in self._memory.uncounted())
        return self._memory.directory.budgets_micro_idr.get(org_id, 0) - spent

    def _ahead_seconds(self, holder: Holder, unit: str) -> float:
        """How much of the future's allowance the key has used."""
        pace, memory = (holder.caller.actor, unit), self._memory
        counted = memory.directory.paces_until_s.get(pace, 0) - self._clock().timestamp()
        return max(0, counted) + sum(b.paced_seconds.get(pace, 0) for b in memory.uncounted())

    def _pace(self, holder: Holder, unit: str, amount: int) -> None:
        if amount and (rate := holder.per_minute.get(unit)):
            self._memory.batch.paced_seconds[holder.caller.actor, unit] += amount * 60 / rate
