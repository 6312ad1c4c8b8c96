"""Gives `gardu.planner` this platform's nodes, prices, tax and quotas."""

import time
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.models import BuyOrRent, Plan
from gardu.planner import hub, ownership, plans, subjects
from gardu.planner.hardware import GPUS
from gardu.planner.market import Market
from gardu.planner.request import PlanRequest
from gardu_server.billing import prices, quotas, tax, tax_rates
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.translation import current_language
from gardu_server.fleet import capacity

MAX_REQUESTS, MAX_SEARCHES, MAX_SECONDS = 2000, 10, 20


def market(tx: Tx, org_id: str | None) -> Market:
    """With no organisation, at the list prices."""
    levy = tax.levy(0, tax_rates.in_force(tx), "regular", is_pkp=tx.settings.seller_pkp)
    return Market(
        capacity.stocks(tx),
        {key: idr for key, idr in prices.all_idr(tx, org_id).items() if key[0] in GPUS},
        lambda price_idr: levy.on(price_idr).total_idr,
        quotas.limits_of(tx, org_id).max_gpus if org_id else None,
        tx.settings.power_idr_per_kwh,
    )


def plan(platform: Platform, org_id: str | None, requests: Sequence[PlanRequest]) -> list[Plan]:
    """It takes the platform and not a transaction, since it may search long or ask the hub."""
    searches = sum(not request.layout for request in requests)
    hub_ids = {subjects.unknown_hub_id(request.model) for request in requests} - {None}
    if max(searches, len(hub_ids)) > MAX_SEARCHES:
        raise Invalid("body", Message("jobs.too_many_searches", most=MAX_SEARCHES))
    with platform.read() as tx:
        offered = market(tx, org_id)
    hub_url, answers = platform.settings.hub_url, []
    fetch = None if hub_url == "none" else partial(_config, hub_url=hub_url)
    deadline = time.monotonic() + MAX_SECONDS
    for number, request in enumerate(requests):
        if time.monotonic() > deadline:  # A layout that does not fit starts a search of its own.
            problem = Message("jobs.plans_too_slow", seconds=MAX_SECONDS, requests=number)
            raise Invalid("body", problem)
        try:
            answers.append(plans.plan(request, offered, fetch, current_language.get()))
        except FieldError as error:
            placed = error.within(str(number)) if len(requests) > 1 else error
            raise Invalid(placed.field, placed.problem) from None
    return answers


def buy_or_rent(tx: Tx, org_id: str | None, request: ownership.BuyOrRentRequest) -> BuyOrRent:
    try:
        return ownership.compare(request, market(tx, org_id), current_language.get())
    except FieldError as error:
        raise Invalid(error.field, error.problem) from None


@lru_cache(maxsize=64)
def _config(hub_id: str, hub_url: str) -> dict[str, Any]:
    return hub.fetch_config(hub_id, hub_url)
