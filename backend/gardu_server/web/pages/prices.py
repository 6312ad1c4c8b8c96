"""The price list, the calculator, the planner, and buy or rent. They need no account."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from gardu.planner import ownership, plans
from gardu.planner.hardware import CPU, GPUS
from gardu.planner.market import INDICATIVE_IDR, INDICATIVE_TYPE
from gardu.planner.request import PlanRequest
from gardu.spec.fields import Count, Hours, Slug
from gardu.spec.recipes.shapes import KNOWN
from gardu_server.billing import prices
from gardu_server.core.errors import Invalid, TooMany
from gardu_server.core.paging import PageRequest
from gardu_server.core.platform import Tx
from gardu_server.jobs.planner import service as planner
from gardu_server.serving import shared_models
from gardu_server.web import charts, formats
from gardu_server.web.context import FAILURES, Visit, problem_of
from gardu_server.web.routing import For, Shown, page

_STRANGERS_SEARCH = threading.Lock()


class _Sum(BaseModel):
    gpu_type: Slug
    gpus: Annotated[Count, Field(ge=1, le=10**6)]
    hours: Annotated[Hours, Field(le=10**6)]
    tier: Literal["on_demand", "spot"] = "on_demand"


@contextmanager
def _keeping_the_form(v: Visit) -> Iterator[None]:
    try:
        yield
    except FAILURES as error:
        v.problem = problem_of(error)


def _org_id(v: Visit) -> str | None:
    return v.member.org_id if v.member else None


@page("/pricing", "public/pricing", For.ANYONE)
def pricing(v: Visit, tx: Tx) -> Shown:
    types = prices.list_gpu_types(tx, _org_id(v), PageRequest(200)).items
    shown: dict[str, Any] = {"types": types, "specs": GPUS, "sum": None}
    shown["models"] = shared_models.list_models(tx, PageRequest(200)).items
    with _keeping_the_form(v):
        if types:
            first = next((found for found in types if found.name != CPU), types[0])
            asked = v.asked(_Sum, gpu_type=first.name, gpus="8", hours="24")
            rate = prices.rate_in(prices.rates(tx, asked.gpu_type, asked.tier, _org_id(v)), None)
            if rate is None:
                raise Invalid(
                    "gpu_type", f"{asked.gpu_type} has no price yet; ask an admin to set one"
                )
            cost_idr = asked.gpus * math.ceil(round(asked.hours * 3600, 3)) * rate.price_idr // 3600
            total_idr = planner.market(tx, None).with_ppn(cost_idr)
            shown["sum"] = dict(asked) | {"price_idr": rate.price_idr}
            shown["sum"] |= {"cost_idr": cost_idr, "total_idr": total_idr}
    return shown


@page("/planner", "public/planner", For.ANYONE)
def plan(v: Visit, tx: Tx) -> Shown:
    shown: dict[str, Any] = {
        "models": [n for n in KNOWN if not n.startswith("debug")],
        "plan": None,
    }
    shown["gpu_types"] = list(GPUS)
    with _keeping_the_form(v):
        if "model" in v.query and v.session:
            [shown["plan"]] = planner.plan(
                v.platform, _org_id(v), [v.asked(PlanRequest, task="finetune")]
            )
        elif "model" in v.query:
            shown["plan"] = _for_a_stranger(v.asked(PlanRequest, task="finetune"), tx)
    return shown


def _for_a_stranger(request: PlanRequest, tx: Tx) -> object:
    """One at a time, and never with a call to the hub."""
    if not _STRANGERS_SEARCH.acquire(timeout=1):
        raise TooMany("The planner is busy. Try again in a moment, or sign in.")
    try:
        return plans.plan(request, planner.market(tx, None))
    finally:
        _STRANGERS_SEARCH.release()


@page("/buy-or-rent", "public/buy_or_rent", For.ANYONE)
def buy_or_rent(v: Visit, tx: Tx) -> Shown:
    market = planner.market(tx, _org_id(v))
    priced = [name for name in GPUS if name != CPU and market.price_idr(name, "on_demand", None)]
    defaults = {"gpu_type": priced[0]} if priced else {"gpu_type": INDICATIVE_TYPE}
    if not (priced or v.query):
        defaults["rent_idr_per_gpu_hour"] = str(INDICATIVE_IDR)
    shown: dict[str, Any] = {"gpu_types": [name for name in GPUS if name != CPU], "answer": None}
    with _keeping_the_form(v):
        answer = ownership.compare(v.asked(ownership.BuyOrRentRequest, **defaults), market)
        series = {
            formats.say("Beli", "Buy"): [(m.month, m.buying_idr) for m in answer.months],
            formats.say("Sewa", "Rent"): [(m.month, m.renting_idr) for m in answer.months],
        }
        shown["chart"] = charts.lines(
            series, lambda n: formats.say("Bulan {}", "Month {}", n), formats.short_rupiah
        )
        shown["answer"] = answer
    return shown | {"fields": ownership.BuyOrRentRequest.model_fields}
