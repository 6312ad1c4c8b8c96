"""FOCUS 1.4's Cost and Usage dataset. `BilledCost` sums to what the month cost in paid money."""

import json
from collections.abc import Iterator
from datetime import datetime

from gardu_server.billing import ledger
from gardu_server.billing.chart import CHARGES, RETURNS, Kind
from gardu_server.billing.metering import usage
from gardu_server.core.months import Month, days
from gardu_server.core.paging import AnyRow
from gardu_server.core.platform import Platform
from gardu_server.finance.reports.csv_writer import Plain, Table, Value
from gardu_server.fleet.telemetry import service as telemetry
from gardu_server.identity import accounts

_COLUMNS = (
    *("BillingAccountId", "BillingAccountName", "BillingCurrency", "BillingPeriodStart"),
    *("BillingPeriodEnd", "ChargePeriodStart", "ChargePeriodEnd", "ChargeCategory", "ChargeClass"),
    *("ChargeFrequency", "ChargeDescription", "BilledCost", "EffectiveCost", "ContractedCost"),
    *("ListCost", "PricingQuantity", "PricingUnit", "ConsumedQuantity", "ConsumedUnit"),
    *("HostProviderName", "InvoiceIssuerName", "ServiceProviderName", "ServiceCategory"),
    *("ServiceName", "RegionId", "RegionName", "ResourceId", "ResourceName", "ResourceType"),
    *("SubAccountId", "SubAccountName", "Tags", "x_GpuType", "x_Tier", "x_MemberId", "x_EnergyKwh"),
)
_GPUS = "Compute", "GPU jobs"
_NO_GPU = "Compute", "Jobs with no GPU"
# The category, the sign, and the service.
_OF_KIND: dict[str, tuple[str, int, tuple[str, str]]] = {
    Kind.RESERVATION: ("Purchase", 1, ("Compute", "Reservations")),
    Kind.STORAGE: ("Usage", 1, ("Storage", "Storage")),
    Kind.TOKENS: ("Usage", 1, ("AI and Machine Learning", "Shared models")),
    Kind.REFUND: ("Credit", -1, _GPUS),
    Kind.WRITE_OFF: ("Credit", -1, _GPUS),
    Kind.RESERVATION_REFUND: ("Credit", -1, ("Compute", "Reservations")),
    Kind.PPN: ("Tax", 1, ("Other", "PPN")),
    Kind.PPN_RETURN: ("Tax", -1, ("Other", "PPN")),
    Kind.ALLOWANCE: ("Credit", -1, ("Other", "Credit notes")),
}
_Row = dict[str, Value]


def table(platform: Platform, org_id: str, month: Month) -> Table:
    with platform.read() as tx:
        org_name = accounts.org_name(tx, org_id)
    sellers = "HostProviderName", "InvoiceIssuerName", "ServiceProviderName"
    common: _Row = {
        "BillingAccountId": org_id,
        "BillingAccountName": org_name,
        "BillingCurrency": "IDR",
        "BillingPeriodStart": month.start,
        "BillingPeriodEnd": month.end,
        **dict.fromkeys(sellers, platform.settings.seller_name),
    }
    yield _COLUMNS
    for row in _rows(platform, org_id, month):
        yield list(map((common | row).get, _COLUMNS))


def _rows(platform: Platform, org_id: str, month: Month) -> Iterator[_Row]:
    is_empty = True
    for start, end in days(platform, month):
        for row in _day(platform, org_id, start, end):
            is_empty = False
            yield row | {"ChargePeriodStart": start, "ChargePeriodEnd": end}
    if is_empty:  # Validators refuse a dataset with no rows.
        nothing = _charge("Adjustment", 0, ("Other", "Account"), "No charges in this period")
        yield nothing | {"ChargePeriodStart": month.start, "ChargePeriodEnd": month.end}


def _day(platform: Platform, org_id: str, start: datetime, end: datetime) -> Iterator[_Row]:
    yield from map(_job_time, usage.by_attempt(platform, org_id, start, end, telemetry.joules_of))
    yield from map(_entry, ledger.lines(platform, org_id, start, end, list(_OF_KIND)))
    with platform.read() as tx:
        sums = ledger.sums(tx, org_id, start, end)
    if promo_idr := ledger.wallet_change(sums, (*CHARGES, *RETURNS)).promo_idr:
        service = "Other", "Promotional credit"
        yield _charge("Credit", promo_idr, service, "Promotional credit spent")


def _charge(category: str, cost_idr: int, service: tuple[str, str], description: str) -> _Row:
    return {
        "ChargeCategory": category,
        "ChargeFrequency": "Usage-Based" if category == "Usage" else "One-Time",
        "ChargeDescription": description,
        **dict.fromkeys(("BilledCost", "EffectiveCost", "ContractedCost", "ListCost"), cost_idr),
        "ServiceCategory": service[0],
        "ServiceName": service[1],
    }


def _job_time(used: AnyRow) -> _Row:
    meter, cost_idr = used.Meter, int(used.cost_idr)
    if meter.gpus:
        hours, unit = int(used.gpu_seconds) / 3600, "GPU-Hours"
        discount_idr = (meter.list_price_idr_per_gpu_hour - meter.price_idr_per_gpu_hour) * hours
        charge = _charge("Usage", cost_idr, _GPUS, f"{meter.gpu_type}, {meter.tier}")
    else:
        hours, unit = int(used.seconds) / 3600, "Hours"
        discount_idr = (meter.list_cpu_idr_per_hour - meter.cpu_idr_per_hour) * hours
        charge = _charge("Usage", cost_idr, _NO_GPU, "Processors and memory")
    return charge | {
        "ListCost": cost_idr + round(discount_idr),
        **dict.fromkeys(("PricingQuantity", "ConsumedQuantity"), hours),
        **dict.fromkeys(("PricingUnit", "ConsumedUnit"), unit),
        **dict.fromkeys(("RegionId", "RegionName"), meter.region),
        **dict.fromkeys(("SubAccountId", "SubAccountName"), meter.project),
        "ResourceId": meter.job_id,
        "ResourceName": meter.job_name,
        "ResourceType": "Job",
        "Tags": _tags(meter.labels),
        "x_GpuType": meter.gpu_type,
        "x_Tier": meter.tier,
        "x_MemberId": meter.member_id,
        "x_EnergyKwh": used.energy_kwh and float(used.energy_kwh),
    }


def _entry(line: AnyRow) -> _Row:
    category, sign, service = _OF_KIND[line.kind]
    row = _charge(category, sign * line.amount_idr, service, str(line.note) or line.kind)
    if category in ("Usage", "Purchase"):  # These must have a quantity, and an entry is one.
        row |= {"PricingQuantity": 1, "PricingUnit": "Units"}
    if category == "Usage":
        row |= {"ConsumedQuantity": 1, "ConsumedUnit": "Units"}
    return row | ({"ResourceId": line.job_id, "ResourceType": "Job"} if line.job_id else {})


def _tags(labels_json: str) -> Plain | None:
    """With JSON's own escapes for what could begin a formula, so that the values stay whole."""
    escaped = json.dumps(json.loads(labels_json)).translate(
        {ord(c): f"\\u{ord(c):04x}" for c in ";="}
    )
    return None if escaped == "{}" else Plain(escaped)
