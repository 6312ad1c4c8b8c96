"""What there is to rent, and at what price."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.planner import hardware
from gardu.planner.hardware import GPUS, Cluster, Gpu
from gardu.planner.request import PlanRequest

# What one Indonesian cloud was reported to ask in 2026. It stands in for a platform's.
INDICATIVE_TYPE, INDICATIVE_IDR = "h200", 74_000


class Stock(NamedTuple):
    """Like nodes that can work together."""

    gpu: Gpu
    region: str | None  # None where the platform has only one.
    gpus_per_node: int
    nodes: int
    free_gpus: int
    is_whole_nodes: bool = False
    infiniband_gbps: float | None = None  # One node's ports together. None if they have not said.


def _usual_ppn(price_idr: int) -> int:
    return (price_idr * 111 + 50) // 100


class Market(NamedTuple):
    """With no `stocks`, there is no platform."""

    stocks: Sequence[Stock] | None = None
    # By GPU type, tier and region, where None stands for all other regions.
    prices_idr: Mapping[tuple[str, str, str | None], int] = {}
    with_ppn: Callable[[int], int] = _usual_ppn
    quota_gpus: int | None = None
    power_idr_per_kwh: float | None = None

    def price_idr(self, gpu_type: str, tier: str, region: str | None) -> int | None:
        if self.is_indicative(gpu_type, tier):
            return INDICATIVE_IDR
        general_idr = self.prices_idr.get((gpu_type, tier, None))
        return self.prices_idr.get((gpu_type, tier, region), general_idr)

    def is_indicative(self, gpu_type: str, tier: str) -> bool:
        """The catalogue's price stands in, unless the platform has such GPUs or their price."""
        if (gpu_type, tier) != (INDICATIVE_TYPE, "on_demand"):
            return False
        is_here = any(stock.gpu.name == gpu_type for stock in self.stocks or ())
        return not is_here and (gpu_type, tier, None) not in self.prices_idr


class Offer(NamedTuple):
    cluster: Cluster
    price_idr: int | None
    stock: Stock | None
    market: Market

    def per_node(self, gpus: int) -> int:
        """A job has as many on each node, so twelve are two nodes of six."""
        most = min(gpus, self.cluster.gpus_per_node)
        return next(count for count in range(most, 0, -1) if gpus % count == 0)

    def cluster_of(self, gpus: int) -> Cluster:
        """A GPU that is left out takes its own port with it."""
        gpu, whole, link = self.cluster
        share = 1 if link.name == "Ethernet" else self.per_node(gpus) / whole
        return Cluster(gpu, self.per_node(gpus), link._replace(gb_per_s=link.gb_per_s * share))

    def availability(self, gpus: int) -> Literal["now", "queue", "over_quota", "never"] | None:
        stock, quota, each = self.stock, self.market.quota_gpus, self.per_node(gpus)
        if self.market.stocks is None:
            return None
        if stock is None or gpus // each > stock.nodes or each > stock.gpus_per_node:
            return "never"
        if stock.is_whole_nodes and each < stock.gpus_per_node:
            return "never"
        if quota is not None and gpus > quota:
            return "over_quota"
        return "now" if gpus <= stock.free_gpus else "queue"


def offers_for(request: PlanRequest, market: Market) -> list[Offer]:
    """The platform's, or else one from the catalogue."""
    stocks = [
        stock
        for stock in market.stocks or ()
        if request.gpu_type in (None, stock.gpu.name)
        and (request.gpu_type or stock.gpu.name != hardware.CPU)
    ]
    if request.region and (regions := {stock.region for stock in stocks} - {None}):
        stocks = [stock for stock in stocks if stock.region == request.region]
        if not stocks:
            problem = Message("planner.only_in_regions", regions=sorted(map(str, regions)))
            raise FieldError("region", problem)
    if request.precision == "fp8" and request.task != "serve":
        stocks = [stock for stock in stocks if stock.gpu.has_fp8]
        if not GPUS[request.gpu_type or INDICATIVE_TYPE].has_fp8:
            raise FieldError("precision", Message("planner.no_fp8", gpu_type=request.gpu_type))
    if request.precision == "fp8" and request.gpu_type == hardware.CPU:
        raise FieldError("precision", Message("planner.fp8_needs_gpus"))
    found = [_offer(request, market, stock.gpu, stock) for stock in stocks]
    # A type that has no price cannot be rented.
    found = [offer for offer in found if offer.price_idr is not None] or found
    return found or [_offer(request, market, GPUS[request.gpu_type or INDICATIVE_TYPE], None)]


def offer_of(stock: Stock, market: Market) -> Offer:
    return _offer(PlanRequest(model="debug"), market, stock.gpu, stock)


def _offer(request: PlanRequest, market: Market, gpu: Gpu, stock: Stock | None) -> Offer:
    per_node = request.gpus_per_node or (stock.gpus_per_node if stock else gpu.per_node)
    kind, gbps = request.network or hardware.usual_network(gpu), request.network_gbps
    if stock and stock.infiniband_gbps is not None and not request.network:
        kind = "infiniband" if stock.infiniband_gbps else "ethernet"
        gbps = gbps or stock.infiniband_gbps
    link = hardware.network(gpu, per_node, kind, gbps)
    price_idr = request.price_idr_per_gpu_hour
    if price_idr is None:
        price_idr = market.price_idr(gpu.name, request.tier, stock.region if stock else None)
    return Offer(Cluster(gpu, per_node, link), price_idr, stock, market)
