from typing import Annotated

from fastapi import Body
from pydantic import BeforeValidator, Field, TypeAdapter

from gardu.models import BuyOrRent, Plan
from gardu.planner.ownership import BuyOrRentRequest
from gardu.planner.request import PlanRequest
from gardu_server.http.routing import CurrentPlatform
from gardu_server.identity.auth import CurrentCaller, customer_router
from gardu_server.jobs import planner

router = customer_router("planner")
_Requests = Annotated[list[PlanRequest], Field(max_length=planner.MAX_REQUESTS)]
_REQUESTS = TypeAdapter[list[PlanRequest]](_Requests)


def _one_or_many(given: object) -> object:
    """By its form alone, so that a mistake is not reported once for each."""
    is_list = isinstance(given, list)
    return _REQUESTS.validate_python(given) if is_list else PlanRequest.model_validate(given)


@router.post("/plans")
def plan(
    asked: Annotated[PlanRequest | _Requests, Body(), BeforeValidator(_one_or_many)],
    platform: CurrentPlatform,
    caller: CurrentCaller,
) -> Plan | list[Plan]:
    """How many GPUs, which layout, how long and how many Rupiah. A list gives a list."""
    answers = planner.plan(platform, caller.org_id, asked if isinstance(asked, list) else [asked])
    return answers if isinstance(asked, list) else answers[0]


@router.post("/plans/buy-or-rent")
def buy_or_rent(
    asked: BuyOrRentRequest, platform: CurrentPlatform, caller: CurrentCaller
) -> BuyOrRent:
    with platform.read() as tx:
        return planner.buy_or_rent(tx, caller.org_id, asked)
