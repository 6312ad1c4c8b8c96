"""The prices of each GPU type."""

from sqlalchemy import select

from gardu.models import GpuType
from gardu.money import format_idr
from gardu_server.accounts.access import Caller
from gardu_server.audit import service as audit
from gardu_server.billing.models import Price
from gardu_server.core.errors import Invalid
from gardu_server.core.paging import Rows, Window, page_of
from gardu_server.core.platform import Tx


def price_of(tx: Tx, gpu_type: str, tier: str = "on_demand") -> int | None:
    price = tx.get(Price, gpu_type)
    if price is None:
        return None
    return _spot_idr(tx, price) if tier == "spot" else price.price_idr_per_gpu_hour


def list_prices(tx: Tx, window: Window) -> Rows[GpuType]:
    rows = page_of(tx, select(Price), Price.name, window)
    return Rows([_view(tx, price) for price in rows.items], rows.next_cursor)


def set_price(
    tx: Tx, caller: Caller, gpu_type: str, price_idr: int, spot_price_idr: int | None = None
) -> GpuType:
    """Both are for one GPU-hour."""
    caller.require_admin()
    if spot_price_idr is not None and spot_price_idr > price_idr:
        message = f"must not be above the on-demand price, {format_idr(price_idr)}"
        raise Invalid("spot_price_idr_per_gpu_hour", message)
    is_new = tx.insert_if_absent(Price, name=gpu_type, price_idr_per_gpu_hour=0)
    price = tx.get_one(Price, gpu_type, with_for_update=True)
    change = {
        "before_idr": None if is_new else price.price_idr_per_gpu_hour,
        "after_idr": price_idr,
    }
    if spot_price_idr != price.spot_price_idr_per_gpu_hour:
        change["spot_before_idr"] = price.spot_price_idr_per_gpu_hour
        change["spot_after_idr"] = spot_price_idr
    price.price_idr_per_gpu_hour, price.spot_price_idr_per_gpu_hour = price_idr, spot_price_idr
    audit.record(tx, caller.actor, "price.set", None, gpu_type, **change)
    return _view(tx, price)


def _spot_idr(tx: Tx, price: Price) -> int:
    if price.spot_price_idr_per_gpu_hour is not None:
        return price.spot_price_idr_per_gpu_hour
    return price.price_idr_per_gpu_hour * (100 - tx.settings.spot_discount_percent) // 100


def _view(tx: Tx, price: Price) -> GpuType:
    return GpuType(
        name=price.name,
        price_idr_per_gpu_hour=price.price_idr_per_gpu_hour,
        spot_price_idr_per_gpu_hour=_spot_idr(tx, price),
    )
