"""The price of each GPU type."""

from sqlalchemy import select

from gardu_server.accounts.access import Caller
from gardu_server.audit import service as audit
from gardu_server.billing.models import Price
from gardu_server.core.paging import Rows, Window, page_of
from gardu_server.core.platform import Tx


def price_of(tx: Tx, gpu_type: str) -> int | None:
    return tx.scalar(select(Price.price_idr_per_gpu_hour).filter_by(name=gpu_type))


def list_prices(tx: Tx, window: Window) -> Rows[Price]:
    return page_of(tx, select(Price), Price.name, window)


def set_price(tx: Tx, caller: Caller, gpu_type: str, price_idr_per_gpu_hour: int) -> Price:
    caller.require_admin()
    is_new = tx.insert_if_absent(Price, name=gpu_type, price_idr_per_gpu_hour=0)
    price = tx.get_one(Price, gpu_type, with_for_update=True)
    before_idr = None if is_new else price.price_idr_per_gpu_hour
    price.price_idr_per_gpu_hour = price_idr_per_gpu_hour
    audit.record(
        tx,
        caller.actor,
        "price.set",
        None,
        gpu_type,
        before_idr=before_idr,
        after_idr=price_idr_per_gpu_hour,
    )
    return price
