"""The price list: by GPU type, region and tier, with its history and its future."""

from collections import defaultdict
from typing import Annotated, NamedTuple

from pydantic import Field
from sqlalchemy import bindparam, func, select, tuple_
from sqlalchemy.orm import aliased

from gardu import models as answers
from gardu.messages import Message
from gardu.spec.fields import Input, Moment, Rupiah, Slug
from gardu_server.billing.models import Price, Wallet
from gardu_server.core import leases, months
from gardu_server.core.errors import Conflict, Invalid, NotFound
from gardu_server.core.ids import new_id
from gardu_server.core.paging import AnyRow, PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.identity import audit
from gardu_server.identity.permissions import Caller

_WHOLE_BASIS_POINTS = 10_000
_Later = aliased(Price)
_IN_FORCE = select(Price).where(
    Price.starts_at <= bindparam("at"),
    ~select(_Later.id)
    .where(
        _Later.gpu_type == Price.gpu_type,
        _Later.region.is_not_distinct_from(Price.region),
        _Later.starts_at <= bindparam("at"),
        tuple_(_Later.starts_at, _Later.id) > tuple_(Price.starts_at, Price.id),
    )
    .exists(),
)
_OF_TYPE = _IN_FORCE.where(Price.gpu_type == bindparam("gpu_type"))
_DISCOUNT = select(Wallet.discount_basis_points).filter_by(org_id=bindparam("org_id"))
_RATES = _OF_TYPE.with_only_columns(
    Price.region,
    Price.price_idr_per_gpu_hour,
    Price.spot_price_idr_per_gpu_hour,
    func.coalesce(_DISCOUNT.scalar_subquery(), 0).label("discount"),
).where(Price.price_idr_per_gpu_hour.is_not(None))
_HourlyPrice = Annotated[Rupiah, Field(le=10**10)]


class _SpotPriceIn(Input):
    spot_price_idr_per_gpu_hour: Rupiah | None = Field(
        None, description="By default, the price less the operator's spot discount."
    )


class PriceIn(_SpotPriceIn):
    price_idr_per_gpu_hour: _HourlyPrice


class PriceLineIn(_SpotPriceIn):
    gpu_type: Slug
    price_idr_per_gpu_hour: _HourlyPrice | None = Field(description="Null ends a region's own.")
    region: Slug | None = None
    starts_at: Moment | None = Field(None, description="By default, now.")


class Rate(NamedTuple):
    """For one GPU-hour."""

    price_idr: int
    list_price_idr: int


def rates(
    tx: Tx, gpu_type: str, tier: str = "on_demand", org_id: str | None = None
) -> dict[str | None, Rate]:
    """By region. None stands for those that have no price of their own."""
    rows = tx.rows(_RATES, {"at": tx.now, "gpu_type": gpu_type, "org_id": org_id})
    return {row.region: _rate(tx, row, tier, row.discount) for row in rows}


def all_idr(tx: Tx, org_id: str | None) -> dict[tuple[str, str, str | None], int]:
    """By GPU type, tier and region."""
    discount = discount_of(tx, org_id)
    return {
        (price.gpu_type, tier, price.region): _rate(tx, price, tier, discount).price_idr
        for price in tx.scalars(_IN_FORCE, {"at": tx.now})
        for tier in ("on_demand", "spot")
        if price.is_set
    }


def rate_in(by_region: dict[str | None, Rate], region: str | None) -> Rate | None:
    return by_region.get(region) or by_region.get(None)


def list_gpu_types(tx: Tx, org_id: str | None, paging: PageRequest) -> Rows[answers.GpuType]:
    general = _IN_FORCE.where(Price.region.is_(None)).params(at=tx.now)
    rows = paginate(tx, general, Price.gpu_type, paging)
    discount, regional = discount_of(tx, org_id), defaultdict(list)
    for price in tx.scalars(_IN_FORCE.where(Price.region.is_not(None)), {"at": tx.now}):
        regional[price.gpu_type].append(price)
    views = [_gpu_type(tx, price, regional[price.gpu_type], discount) for price in rows.items]
    return Rows(views, rows.next_cursor)


def list_history(tx: Tx, gpu_type: str | None, paging: PageRequest) -> Rows[answers.Price]:
    query = select(Price).filter_by(gpu_type=gpu_type) if gpu_type else select(Price)
    rows = paginate(tx, query, Price.id, paging, newest_first=True)
    current_ids = {price.id for price in tx.scalars(_IN_FORCE, {"at": tx.now})}
    return Rows(
        [_view(tx, price, price.id in current_ids) for price in rows.items], rows.next_cursor
    )


def set_price(
    tx: Tx, caller: Caller, gpu_type: str, price_idr: int, spot_price_idr: int | None = None
) -> answers.GpuType:
    """From now on, for every region that has no price of its own."""
    line = PriceLineIn(
        gpu_type=gpu_type,
        price_idr_per_gpu_hour=price_idr,
        spot_price_idr_per_gpu_hour=spot_price_idr,
    )
    added = schedule(tx, caller, line)
    found = tx.scalars(_OF_TYPE, {"at": added.starts_at, "gpu_type": gpu_type}).all()
    return _gpu_type(tx, tx.get_one(Price, added.id), [price for price in found if price.region], 0)


def schedule(tx: Tx, caller: Caller, line: PriceLineIn) -> answers.Price:
    caller.require_admin()
    gpu_type, region = line.gpu_type, line.region
    price_idr, spot_price_idr = line.price_idr_per_gpu_hour, line.spot_price_idr_per_gpu_hour
    if price_idr is None and (region is None or spot_price_idr is not None):
        raise Invalid("price_idr_per_gpu_hour", Message("billing.price_null"))
    if price_idr is not None and spot_price_idr is not None and spot_price_idr > price_idr:
        message = Message("billing.spot_above_price", price_idr=price_idr)
        raise Invalid("spot_price_idr_per_gpu_hour", message)
    leases.lock(tx, "prices")
    starts_at = months.future_time(tx, "starts_at", line.starts_at)
    in_force = {p.region: p for p in tx.scalars(_OF_TYPE, {"at": starts_at, "gpu_type": gpu_type})}
    if region and None not in in_force:
        raise Invalid("region", Message("billing.needs_general_price", gpu_type=gpu_type))
    before = in_force.get(region) or Price()
    before_idr, spot_before_idr = before.price_idr_per_gpu_hour, before.spot_price_idr_per_gpu_hour
    is_same = (before_idr, spot_before_idr) == (price_idr, spot_price_idr)
    if before.id and is_same and not line.starts_at:
        return _view(tx, before, True)
    price = Price(id=new_id("pri"), **dict(line) | {"starts_at": starts_at})
    tx.add(price)
    change: dict[str, object] = {"before_idr": before_idr, "after_idr": price_idr}
    if spot_price_idr != spot_before_idr:
        change |= {"spot_before_idr": spot_before_idr, "spot_after_idr": spot_price_idr}
    change |= {"region": region} if region else {}
    change |= {"starts_at": starts_at.isoformat()} if line.starts_at else {}
    audit.record(tx, caller.actor, "price.set", None, gpu_type, **change)
    return _view(tx, price, True)


def withdraw(tx: Tx, caller: Caller, price_id: str) -> answers.Price:
    caller.require_admin()
    leases.lock(tx, "prices")
    if (price := tx.get(Price, price_id)) is None:
        raise NotFound(Message("billing.noun_price"))
    if price.starts_at <= tx.now:
        raise Conflict(Message("billing.price_started"))
    tx.delete(price)
    facts = {"price_idr": price.price_idr_per_gpu_hour, "starts_at": price.starts_at.isoformat()}
    audit.record(tx, caller.actor, "price.withdrawn", None, price.gpu_type, **facts)
    return _view(tx, price, False)


def discount_of(tx: Tx, org_id: str | None) -> int:
    """In basis points."""
    return (tx.scalar(_DISCOUNT, {"org_id": org_id}) or 0) if org_id else 0


def _rate(tx: Tx, price: Price | AnyRow, tier: str, discount_basis_points: int) -> Rate:
    list_idr, spot_idr = price.price_idr_per_gpu_hour, price.spot_price_idr_per_gpu_hour
    if list_idr is None:
        raise ValueError(f"{price.id} only ends a region's own price")
    if tier == "spot":
        usual_idr = list_idr * (100 - tx.settings.spot_discount_percent) // 100
        list_idr = usual_idr if spot_idr is None else spot_idr
    return Rate(discounted_idr(list_idr, discount_basis_points), list_idr)


def discounted_idr(list_idr: int, basis_points: int) -> int:
    return list_idr * (_WHOLE_BASIS_POINTS - basis_points) // _WHOLE_BASIS_POINTS


def _gpu_type(tx: Tx, general: Price, regional: list[Price], discount: int) -> answers.GpuType:
    def both(price: Price) -> dict[str, int]:
        return {
            "price_idr_per_gpu_hour": _rate(tx, price, "on_demand", discount).price_idr,
            "spot_price_idr_per_gpu_hour": _rate(tx, price, "spot", discount).price_idr,
        }

    regions = {price.region: both(price) for price in regional if price.is_set}
    facts = {"name": general.gpu_type, "discount_percent": discount / 100, "regions": regions}
    return answers.GpuType.model_validate(both(general) | facts)


def _view(tx: Tx, price: Price, is_current: bool) -> answers.Price:
    state = "current" if is_current else "past"
    if price.starts_at > tx.now:
        state = "scheduled"
    return answers.Price.model_validate(vars(price) | {"state": state})
