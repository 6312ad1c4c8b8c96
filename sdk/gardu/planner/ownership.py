"""Buy or rent."""

from typing import Annotated

from pydantic import Field

from gardu.errors import FieldError
from gardu.messages import Language, Message
from gardu.models import Assumption, BuyOrRent, OwnershipMonth
from gardu.planner.hardware import GPUS
from gardu.planner.market import INDICATIVE_TYPE, Market
from gardu.planner.request import MAX_GPUS, GpuType, Question
from gardu.spec.fields import Percent, PositiveCount, Rupiah
from gardu.spec.recipes.base import Real

_MONTH_HOURS = 730
# PLN's tariffs of early 2026: B-2 up to 200 kVA, B-3 above it, and I-4 from 30,000 kVA.
_TARIFFS_IDR = ((30_000, 996.74), (200, 1114.74), (0, 1444.70))
_GPUS_PER_ENGINEER, _ENGINEER_IDR, _LEAST_ENGINEERS = 128, 25_000_000, 0.25
_Watts = Annotated[Real, Field(le=10**5)]


class BuyOrRentRequest(Question):
    """Every assumption. Money is before PPN, which a PKP gets back either way."""

    gpu_type: GpuType = INDICATIVE_TYPE
    gpus: Annotated[PositiveCount, Field(le=MAX_GPUS)] = Field(8, description="How many.")
    utilisation_percent: Annotated[Percent, Field(gt=0)] = Field(
        60, description="The share of all hours in which they work, and that you would rent."
    )
    rent_idr_per_gpu_hour: Rupiah | None = Field(
        None, description="The platform's price, or failing that an indicative one."
    )
    purchase_idr_per_gpu: Rupiah | None = Field(
        None, description="With its share of server and network. A rough guess; get a quote."
    )
    life_months: Annotated[PositiveCount, Field(le=240)] = Field(
        48, description="Over which it is depreciated, in a straight line."
    )
    resale_percent: Percent = Field(10, description="Of the purchase, at the end of that.")
    interest_percent: Percent = Field(10, description="A year, on the value that is tied up.")
    maintenance_percent: Percent = Field(5, description="Of the purchase, a year.")
    gpu_watts: _Watts | None = Field(None, description="One GPU's limit.")
    host_watts_per_gpu: _Watts | None = Field(
        None, description="Processors, fans and network. Half of what the GPU draws."
    )
    idle_power_percent: Percent = Field(25, description="Of both, drawn while nothing runs.")
    pue: Annotated[Real, Field(ge=1, le=5)] = Field(
        1.6, description="The building's power over the servers'. The rest is mostly cooling."
    )
    power_idr_per_kwh: Annotated[Real, Field(le=10**6)] | None = Field(
        None, description="PLN's tariff for a load of this size."
    )
    space_idr_per_kw_month: Rupiah = Field(1_500_000, description="Racks, backup power and lines.")
    staff_idr_per_month: Rupiah | None = Field(
        None, description="An engineer at Rp25.000.000 for 128 GPUs, and at least a quarter of one."
    )


def compare(
    request: BuyOrRentRequest, market: Market | None = None, language: Language = "en"
) -> BuyOrRent:
    given = _filled(request, market or Market())
    gpus, life, use = request.gpus, request.life_months, request.utilisation_percent / 100
    purchase_idr = gpus * given["purchase_idr_per_gpu"]
    resale_idr = purchase_idr * request.resale_percent / 100
    peak_kw = gpus * (given["gpu_watts"] + given["host_watts_per_gpu"]) / 1000
    idle_share = request.idle_power_percent / 100
    idle_kwh, full_kwh = peak_kw * _MONTH_HOURS * idle_share, peak_kw * _MONTH_HOURS
    kwh = idle_kwh + use * (full_kwh - idle_kwh)
    tariff_idr = given["power_idr_per_kwh"]
    costs_idr = {
        "depreciation": (purchase_idr - resale_idr) / life,
        "interest": (purchase_idr + resale_idr) / 2 * request.interest_percent / 100 / 12,
        "power": kwh * tariff_idr,
        "cooling": kwh * (request.pue - 1) * tariff_idr,
        "space": peak_kw * request.space_idr_per_kw_month,
        "maintenance": purchase_idr * request.maintenance_percent / 100 / 12,
        "staff": given["staff_idr_per_month"],
    }
    monthly_idr = {cause: round(amount_idr) for cause, amount_idr in costs_idr.items()}
    owning_idr = sum(monthly_idr.values())
    full_rent_idr = gpus * _MONTH_HOURS * given["rent_idr_per_gpu_hour"]
    renting_idr = round(full_rent_idr * use)

    # Both costs are straight lines in the utilisation.
    full_power_idr = (full_kwh - idle_kwh) * request.pue * tariff_idr
    fixed_idr, margin_idr = owning_idr - use * full_power_idr, full_rent_idr - full_power_idr
    running_idr = owning_idr - monthly_idr["depreciation"]
    months = [
        OwnershipMonth(
            month=month,
            buying_idr=round(purchase_idr) + month * running_idr,
            renting_idr=month * renting_idr,
        )
        for month in range(life + 1)
    ]
    return BuyOrRent(
        gpu_type=request.gpu_type,
        cheaper="buy" if owning_idr < renting_idr else "rent",
        purchase_idr=round(purchase_idr),
        monthly_idr=monthly_idr,
        owning_idr_per_month=owning_idr,
        renting_idr_per_month=renting_idr,
        owning_idr_per_gpu_hour=round(owning_idr / (gpus * _MONTH_HOURS * use)),
        kwh_per_month=kwh * request.pue,
        break_even_utilisation_percent=(
            100 * fixed_idr / margin_idr if 0 < margin_idr >= fixed_idr else None
        ),
        break_even_month=next((m.month for m in months if m.renting_idr > m.buying_idr), None),
        months=months,
        assumptions=[
            Assumption(
                name=name,
                value=value,
                is_given=name in request.model_fields_set,
                meaning=Message(f"planner.assumption_{name}").render(language),
            )
            for name, value in given.items()
        ],
    )


def _filled(request: BuyOrRentRequest, market: Market) -> dict[str, float]:
    gpu = GPUS[request.gpu_type]
    rent_idr = market.price_idr(gpu.name, "on_demand", None)
    if rent_idr is None and request.rent_idr_per_gpu_hour is None:
        problem = Message("planner.rent_required", gpu_type=gpu.name)
        raise FieldError("rent_idr_per_gpu_hour", problem)
    watts = gpu.watts if request.gpu_watts is None else request.gpu_watts
    host_watts = watts / 2 if request.host_watts_per_gpu is None else request.host_watts_per_gpu
    load_kva = request.gpus * (watts + host_watts) * request.pue / 1000
    tariff_idr = next(price_idr for least_kva, price_idr in _TARIFFS_IDR if load_kva >= least_kva)
    engineers = max(request.gpus / _GPUS_PER_ENGINEER, _LEAST_ENGINEERS)
    defaults = {
        "rent_idr_per_gpu_hour": rent_idr or 0,
        "purchase_idr_per_gpu": gpu.purchase_idr,
        "gpu_watts": watts,
        "host_watts_per_gpu": host_watts,
        "power_idr_per_kwh": market.power_idr_per_kwh or tariff_idr,
        "staff_idr_per_month": round(engineers * _ENGINEER_IDR),
    }
    values = request.model_dump(exclude={"gpu_type"})
    return {name: defaults[name] if value is None else value for name, value in values.items()}
