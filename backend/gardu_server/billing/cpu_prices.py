"""The price of jobs with no GPU: one for processors and one for memory, in every region."""

from typing import Annotated

from pydantic import Field

from gardu import models as answers
from gardu.spec.fields import Input, Rupiah
from gardu_server.billing import prices
from gardu_server.billing.models import CpuPrice
from gardu_server.core import leases
from gardu_server.core.platform import Tx
from gardu_server.identity import audit
from gardu_server.identity.permissions import Caller

_ROW_ID = "current"
_HourlyPrice = Annotated[Rupiah, Field(le=10**7)]


class CpuPriceIn(Input):
    price_idr_per_cpu_hour: _HourlyPrice
    price_idr_per_gib_hour: _HourlyPrice = Field(description="Of memory.")


def current(tx: Tx, org_id: str | None = None) -> answers.CpuPrice:
    """With no organisation, the list price."""
    row = tx.get(CpuPrice, _ROW_ID)
    if row is None or row.is_withdrawn:
        return answers.CpuPrice(price_idr_per_cpu_hour=None, price_idr_per_gib_hour=None)
    discount = prices.discount_of(tx, org_id)
    return answers.CpuPrice(
        price_idr_per_cpu_hour=prices.discounted_idr(row.price_idr_per_cpu_hour, discount),
        price_idr_per_gib_hour=prices.discounted_idr(row.price_idr_per_gib_hour, discount),
    )


def was_ever_set(tx: Tx) -> bool:
    return tx.get(CpuPrice, _ROW_ID) is not None


def idr_per_hour(price: answers.CpuPrice, millicpus: int, memory_mib: int) -> int | None:
    """For so much on all of a job's nodes together, rounded down once. None with no price."""
    cpu_idr, gib_idr = price.price_idr_per_cpu_hour, price.price_idr_per_gib_hour
    if cpu_idr is None or gib_idr is None:
        return None
    return (millicpus * cpu_idr * 1024 + memory_mib * gib_idr * 1000) // (1000 * 1024)


def set_price(tx: Tx, caller: Caller, wanted: CpuPriceIn | None) -> answers.CpuPrice:
    """None withdraws it."""
    caller.require_admin()
    leases.lock(tx, "prices")
    before = current(tx)
    if wanted:
        tx.merge(CpuPrice(id=_ROW_ID, is_withdrawn=False, **dict(wanted)))
    elif row := tx.get(CpuPrice, _ROW_ID):
        row.is_withdrawn = True
    tx.flush()
    after = current(tx)
    if after != before:
        change = {"before": before.model_dump(), "after": after.model_dump()}
        audit.record(tx, caller.actor, "price.set", None, "processors", **change)
    return after
