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
    page_data: dict[str, Any] = {"types": types, "specs": GPUS, "sum": None}
    page_data["models"] = shared_models.list_models(tx, PageRequest(200)).items
    with _showing_errors_in_form(ctx):
        if types:
            first = next((found for found in types if found.name != CPU), types[0])
            asked = ctx.parse_query(_Calculation, gpu_type=first.name, gpus="8", hours="24")
            rate = prices.rate_in(prices.rates(tx, asked.gpu_type, asked.tier, _org_id(ctx)), None)
            if rate is None:
                raise Invalid(
                    "gpu_type",
                    error_text(
                        "%(gpu_type)s has no price yet; ask an admin to set one",
                        gpu_type=asked.gpu_type,
                    ),
                )
            cost_idr = asked.gpus * math.ceil(round(asked.hours * 3600, 3)) * rate.price_idr // 3600
            total_idr = planner.market(tx, None).with_ppn(cost_idr)
            page_data["sum"] = dict(asked) | {"price_idr": rate.price_idr}
            page_data["sum"] |= {"cost_idr": cost_idr, "total_idr": total_idr}
    return page_data


@page("/planner", "public/planner", Audience.ANYONE)
def plan(ctx: PageContext, tx: Tx) -> PageData:
    page_data: dict[str, Any] = {
        "models": [n for n in KNOWN if not n.startswith("debug")],
        "plan": None,
    }
    page_data["gpu_types"] = list(GPUS)
    with _showing_errors_in_form(ctx):
        if "model" in ctx.query and ctx.session:
            [page_data["plan"]] = planner.plan(
                ctx.platform, _org_id(ctx), [ctx.parse_query(PlanRequest, task="finetune")]
            )
        elif "model" in ctx.query:
            page_data["plan"] = _plan_anonymously(ctx.parse_query(PlanRequest, task="finetune"), tx)
    return page_data


def _plan_anonymously(request: PlanRequest, tx: Tx) -> object:
    """One at a time, and never with a call to the hub."""
    if not _ANONYMOUS_PLANNING.acquire(timeout=1):
        raise TooMany(error_text("The planner is busy. Try again in a moment, or sign in."))
    try:
        return plans.plan(request, planner.market(tx, None))
    finally:
        _ANONYMOUS_PLANNING.release()


@page("/buy-or-rent", "public/buy_or_rent", Audience.ANYONE)
def buy_or_rent(ctx: PageContext, tx: Tx) -> PageData:
    market = planner.market(tx, _org_id(ctx))
    priced = [name for name in GPUS if name != CPU and market.price_idr(name, "on_demand", None)]
    defaults = {"gpu_type": priced[0]} if priced else {"gpu_type": INDICATIVE_TYPE}
    if not (priced or ctx.query):
        defaults["rent_idr_per_gpu_hour"] = str(INDICATIVE_IDR)
    page_data: dict[str, Any] = {
        "gpu_types": [name for name in GPUS if name != CPU],
        "answer": None,
    }
    with _showing_errors_in_form(ctx):
        answer = ownership.compare(ctx.parse_query(ownership.BuyOrRentRequest, **defaults), market)
        series = {
            gettext("Buy"): [(m.month, m.buying_idr) for m in answer.months],
            gettext("Rent"): [(m.month, m.renting_idr) for m in answer.months],
        }
        page_data["chart"] = charts.lines(
            series, lambda n: gettext("Month %(number)s", number=n), formats.short_rupiah
        )
        page_data["answer"] = answer
    return page_data
