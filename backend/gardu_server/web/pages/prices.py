"""The price list, the calculator, the planner, and buy or rent. They need no account."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from gardu.messages import Message
from gardu.planner import ownership, plans
from gardu.planner.hardware import CPU, GPUS
from gardu.planner.market import INDICATIVE_IDR, INDICATIVE_TYPE
from gardu.planner.request import PlanRequest
from gardu.spec.fields import Count, Hours, Slug
from gardu.spec.recipes.shapes import KNOWN
from gardu_server.billing import cpu_prices, prices
from gardu_server.core.errors import Invalid, TooMany
from gardu_server.core.paging import PageRequest
from gardu_server.core.platform import Tx
from gardu_server.jobs import planner
from gardu_server.serving import shared_models
from gardu_server.storage.volumes import billing as storage_billing
from gardu_server.web import charts, formats
from gardu_server.web.context import FAILURES, PageContext, problem_of
from gardu_server.web.i18n import error_text, gettext
from gardu_server.web.routing import Audience, PageData, page

_ANONYMOUS_PLANNING = threading.Lock()


class _Calculation(BaseModel):
    gpu_type: Slug
    gpus: Annotated[Count, Field(ge=1, le=10**6)]
    hours: Annotated[Hours, Field(le=10**6)]
    tier: Literal["on_demand", "spot"] = "on_demand"


@contextmanager
def _showing_errors_in_form(ctx: PageContext) -> Iterator[None]:
    try:
        yield
    except FAILURES as error:
        ctx.problem = problem_of(error)


def _org_id(ctx: PageContext) -> str | None:
    return ctx.member.org_id if ctx.member else None


@page("/pricing", "public/pricing", Audience.ANYONE)
def pricing(ctx: PageContext, tx: Tx) -> PageData:
    types = prices.list_gpu_types(tx, _org_id(ctx), PageRequest(200)).items
    models = shared_models.list_models(tx, PageRequest(200)).items
    storage = storage_billing.usage(tx, _org_id(ctx) or "")  # A visitor sees the defaults.
    total = None
    if types:
        first = next((found for found in types if found.name != CPU), types[0])
        with _showing_errors_in_form(ctx):
            asked = ctx.parse_query(_Calculation, gpu_type=first.name, gpus="8", hours="24")
            total = _calculate(tx, _org_id(ctx), asked)
    return {
        "types": types,
        "specs": GPUS,
        "models": models,
        "sum": total,
        "storage": storage,
        "cpu_price": cpu_prices.current(tx, _org_id(ctx)),
    }


def _calculate(tx: Tx, org_id: str | None, asked: _Calculation) -> dict[str, Any]:
    rate = prices.rate_in(prices.rates(tx, asked.gpu_type, asked.tier, org_id), None)
    if rate is None:
        problem = error_text(
            "%(gpu_type)s has no price yet; ask an admin to set one", gpu_type=asked.gpu_type
        )
        raise Invalid("gpu_type", problem)
    cost_idr = asked.gpus * math.ceil(round(asked.hours * 3600, 3)) * rate.price_idr // 3600
    total_idr = planner.market(tx, None).with_ppn(cost_idr)
    return dict(asked, price_idr=rate.price_idr, cost_idr=cost_idr, total_idr=total_idr)


@page("/planner", "public/planner", Audience.ANYONE)
def plan(ctx: PageContext, tx: Tx) -> PageData:
    found: object = None
    if "model" in ctx.query:
        with _showing_errors_in_form(ctx):
            request = ctx.parse_query(PlanRequest, task="finetune")
            if ctx.session:
                [found] = planner.plan(ctx.platform, _org_id(ctx), [request])
            else:
                found = _plan_anonymously(ctx, tx, request)
    models = [name for name in KNOWN if not name.startswith("debug")]
    return {"models": models, "gpu_types": list(GPUS), "plan": found}


def _plan_anonymously(ctx: PageContext, tx: Tx, request: PlanRequest) -> object:
    """One at a time, and never with a call to Hugging Face."""
    if not _ANONYMOUS_PLANNING.acquire(timeout=1):
        raise TooMany(error_text("The planner is busy. Try again in a moment, or sign in."))
    try:
        return plans.plan(request, planner.market(tx, None), language=ctx.language)
    finally:
        _ANONYMOUS_PLANNING.release()


@page("/buy-or-rent", "public/buy_or_rent", Audience.ANYONE)
def buy_or_rent(ctx: PageContext, tx: Tx) -> PageData:
    market = planner.market(tx, _org_id(ctx))
    gpu_types = [name for name in GPUS if name != CPU]
    priced = [name for name in gpu_types if market.price_idr(name, "on_demand", None)]
    defaults = {"gpu_type": priced[0] if priced else INDICATIVE_TYPE}
    if not (priced or ctx.query):
        defaults["rent_idr_per_gpu_hour"] = str(INDICATIVE_IDR)
    answer = chart = None
    with _showing_errors_in_form(ctx):
        request = ctx.parse_query(ownership.BuyOrRentRequest, **defaults)
        answer = ownership.compare(request, market, ctx.language)
        series = {
            gettext("Buy"): [(month.month, month.buying_idr) for month in answer.months],
            gettext("Rent"): [(month.month, month.renting_idr) for month in answer.months],
        }
        chart = charts.lines(series, _month_label, formats.short_rupiah)
    return {"gpu_types": gpu_types, "answer": answer, "chart": chart, "hint_of": _hint_of}


def _month_label(number: float) -> str:
    return gettext("Month %(number)s", number=number)


def _hint_of(field: str) -> Message:
    return Message(f"planner.assumption_{field}")
