"""All that a gateway needs to route requests, read in one go."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import select

from gardu.models import Reason
from gardu.spec.recipes.serve import media_domains
from gardu_server.billing import wallets
from gardu_server.core.platform import Tx
from gardu_server.identity import keys
from gardu_server.jobs import replicas
from gardu_server.serving import tokens, traffic
from gardu_server.serving.models import Endpoint, ResolvedSpec, SharedModel


class Target(NamedTuple):
    endpoint_id: str
    name: str  # As its engine knows it.
    spec: ResolvedSpec
    created_s: int
    is_stopped: bool
    has_no_replica: bool  # Not even one that is starting.
    reason: Reason | None
    tariff: tokens.Tariff | None  # Of a shared model.
    media_domains: list[str]  # What a shared model may fetch from.


@dataclass
class RoutingTable:
    holders: dict[str, keys.Holder] = field(default_factory=dict)  # By their secret's hash.
    own: dict[str, dict[str, Target]] = field(default_factory=dict)  # By organisation and model.
    shared: dict[str, Target] = field(default_factory=dict)
    budgets_micro_idr: dict[str, int] = field(default_factory=dict)
    suspensions: dict[str, wallets.Suspension] = field(default_factory=dict)
    paces_until_s: dict[traffic.Pace, float] = field(default_factory=dict)
    gateway_ids: set[str] = field(default_factory=set)
    ended_attempt_ids: set[str] = field(default_factory=set)


def read(tx: Tx, key_hashes: Collection[str], attempt_ids: Collection[str]) -> RoutingTable:
    found = RoutingTable(gateway_ids=traffic.gateway_ids(tx))
    if attempt_ids:
        found.ended_attempt_ids = set(attempt_ids) - replicas.still_running(tx, attempt_ids)
    if not key_hashes:
        return found
    found.holders = holders = keys.holders(tx, key_hashes)
    found.own = {h.caller.org_id: {} for h in holders.values() if h.caller.org_id}
    undeleted = select(Endpoint).where(Endpoint.org_id.in_(found.own), Endpoint.name.is_not(None))
    for endpoint in tx.scalars(undeleted):
        found.own[endpoint.org_id] |= _targets(endpoint)
    for model, endpoint in tx.execute(select(SharedModel, Endpoint).join(Endpoint)):
        prices = model.input_price_idr_per_million, model.output_price_idr_per_million
        found.shared |= _targets(endpoint, tokens.Tariff(model.name, *prices))
    if found.shared:
        funds = wallets.funds_by_org(tx, found.own)
        found.budgets_micro_idr = tokens.budgets_micro_idr(tx, funds)
        found.suspensions = {org_id: why for org_id in funds if (why := funds[org_id].suspension)}
    if paced := [holder.caller.actor for holder in holders.values() if holder.per_minute]:
        found.paces_until_s = traffic.paces_until_s(tx, paced)
    return found


def _targets(endpoint: Endpoint, tariff: tokens.Tariff | None = None) -> dict[str, Target]:
    """The model and each of its adapters, by the name that a request gives."""
    spec = endpoint.spec
    name = tariff.model if tariff else spec.name
    return {
        name + suffix: Target(
            endpoint.id,
            spec.name + suffix,
            spec,
            int(endpoint.created_at.timestamp()),
            endpoint.is_stopped,
            bool(endpoint.blocked_by and endpoint.blocked_by["is_total"]),
            _reason_for_callers(endpoint),
            tariff,
            media_domains(spec.engine_args) if spec.engine == "vllm" else [],
        )
        for suffix in ("", *(f":{adapter}" for adapter in spec.adapters))
    }


def _reason_for_callers(endpoint: Endpoint) -> Reason | None:
    """A crashed replica's last output may hold a prompt, and not every key may read logs."""
    if endpoint.reason is None:
        return None
    code, message = endpoint.reason
    if endpoint.blocked_by or code == "bad_input":
        return Reason(code=code, message=str(message).partition("\n")[0])
    return Reason(
        code=code, message=f"'gardu endpoint show {endpoint.name}' has the reason, {code}."
    )
